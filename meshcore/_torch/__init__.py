"""The only place in the core that touches torch's private names or tests its version."""
