"""One group's collectives and messages, which behave the same on every backend.

`calls` checks a call, `lowering` rewrites it into an operation that the backend has, and `state`
counts it and hands it to a connection. `fast_path` skips the first two where it can.
"""
