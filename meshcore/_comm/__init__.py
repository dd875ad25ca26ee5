"""One group's calls, with one meaning on every backend.

`calls` checks a call, `derived.lowering` rewrites it into a step that the backend has, and
`group` counts it and hands it to a `connection`. `fast_path` skips the middle where it can.
"""
