"""meshcore's MPI backend, on mpi4py. Importing it does not start MPI."""

import meshcore
from meshcore_mpi._backend import MpiBackend
from meshcore_mpi._launcher import MasterByMpi

__all__ = ["MpiBackend"]


@meshcore.hookimpl
def meshcore_backends() -> list[meshcore.Backend]:
    return [MpiBackend()]


@meshcore.hookimpl
def meshcore_launchers() -> list[meshcore.Launcher]:
    return [MasterByMpi()]
