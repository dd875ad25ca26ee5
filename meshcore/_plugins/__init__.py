"""Finding plugins, and choosing among their backends."""
