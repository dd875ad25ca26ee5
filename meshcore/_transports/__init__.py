"""Backends that are written in Python. This package is imported only when one is chosen.

It adds what a c10d backend has and a transport lacks: asynchronous calls, tags, the collectives
that the transport does not implement, and a `ProcessGroup` for torch.
"""
