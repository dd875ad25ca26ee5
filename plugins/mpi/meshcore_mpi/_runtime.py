"""Starts MPI once, and keeps its finalization from turning a crash into a hang."""

import atexit
import functools
import os
from typing import Any

from meshcore import BackendUnavailableError

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


#: Requests that timed out, with their buffers. MPI cannot cancel a collective, and may still write.
abandoned: list[object] = []


@functools.cache
def start() -> Any:
    """The `MPI` module. The first call is collective over all ranks of the MPI job."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise BackendUnavailableError(
            f"mpi4py cannot load an MPI library ({error}). Install one, or set MPI4PY_LIBMPI."
        ) from error
    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    launched = next((os.environ[name] for name in _SIZE_VARIABLES if name in os.environ), None)
    if launched is not None and int(launched) != MPI.COMM_WORLD.size:
        raise BackendUnavailableError(
            f"The launcher started {launched} ranks, but {MPI.get_vendor()[0]}, which mpi4py "
            f"loaded, sees {MPI.COMM_WORLD.size}. Use that library's own mpiexec, or set "
            "MPI4PY_LIBMPI to the launcher's library."
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise BackendUnavailableError(
            "MPI runs without MPI_THREAD_MULTIPLE, which asynchronous operations need. "
            "Leave mpi4py.rc.thread_level at 'multiple', or use a build that has it."
        )
    atexit.register(_abort_if_requests_are_pending)
    return MPI


def abort_at_exit(code: int) -> None:
    """Call MPI_Abort at exit. MPI_Finalize would wait for ranks that may never call it."""
    from mpi4py.run import set_abort_status

    set_abort_status(code)


def _abort_if_requests_are_pending() -> None:
    if abandoned:
        abort_at_exit(1)
