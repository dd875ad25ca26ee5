"""What this rank is doing, from torch's records, meshcore's own counts and Python's stacks."""
