"""Reads the rank, world size and master address from the launcher's environment variables."""
