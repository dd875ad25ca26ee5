"""The interface between a group and its backend, and its forms for c10d backends."""
