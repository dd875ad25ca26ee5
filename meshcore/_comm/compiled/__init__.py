"""A communicator's calls under `torch.compile`.

`traced` is what the compiler follows. It puts `operators` into the graph, which make the eager call
on the group that `handles` finds. Only `handles` is imported in a job that does not compile.
"""
