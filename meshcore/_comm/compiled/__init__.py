"""A communicator's calls under `torch.compile`.

The compiler traces `traced`, which puts the `operators` into the graph. At run time they make the
eager call on the group that `handles` finds. A job that does not compile imports only `handles`.
"""
