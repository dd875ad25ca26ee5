"""torch's side of a transport: a `ProcessGroup` and its `Work`s, in Python.

Import its modules only on a torch that has `torch.distributed`.
"""
