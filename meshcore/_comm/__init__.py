"""`Communicator`: one contract for collectives, on every backend.

A call goes from `communicator` (checks) through `lowering` (rewrites it into what the backend
has) to a `connection`, native or over a transport. Its `channel` tracks progress and failure.
"""
