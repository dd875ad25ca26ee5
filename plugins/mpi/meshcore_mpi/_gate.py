"""A timeout for MPI's blocking collectives, whose algorithms are far better than the others'."""

import logging
import threading
from collections.abc import Callable
from time import monotonic, sleep
from typing import Any

from mpi4py import MPI

from meshcore_mpi._waiting import complete

#: From this many bytes on, a collective blocks. Smaller ones are polled, which lets ranks that
#: share a core take turns.
BLOCKING_FROM = 2**15

MESSAGE_TAG, _ARRIVAL_TAG = 0, 1

#: For each gate that has let a call through, when that call must end.
_due: dict["Gate", float] = {}


class Gate:
    """Holds a collective back until all members have arrived, in a wait that can time out.

    It is a dissemination barrier on persistent requests, which costs less than `Ibarrier`.
    """

    __slots__ = ("_closed", "_in_use", "_rounds")

    def __init__(self, comm: Any, closed: threading.Event) -> None:
        rank, size, nothing = comm.rank, comm.size, bytearray()
        self._closed = closed
        self._in_use = False
        self._rounds = [
            (
                comm.Recv_init(nothing, (rank - 2**step) % size, _ARRIVAL_TAG),
                comm.Send_init(nothing, (rank + 2**step) % size, _ARRIVAL_TAG),
            )
            for step in range((size - 1).bit_length())
        ]

    def run(self, collective: Callable[..., None], arguments: Any, timeout: float) -> None:
        self._in_use, patience = True, timeout
        for hear, tell in self._rounds:
            hear.Start()
            tell.Start()
            if not tell.Test():
                patience -= complete(tell, patience, self._closed)
            if not hear.Test():
                patience -= complete(hear, patience, self._closed)
        self._in_use = False
        _due[self] = monotonic() + timeout
        try:
            collective(*arguments)
        finally:
            del _due[self]

    def free(self) -> None:
        """The requests would keep their communicator alive, and MPICH has only 2,048."""
        if self._in_use:  # To a thread that is waiting, a freed request would look complete.
            return
        for hear, tell in self._rounds:
            hear.free()
            tell.free()


def _enforce_deadlines() -> None:
    """End the job if a blocking call outlasts its timeout, since nothing can interrupt it."""
    while all(monotonic() < deadline for deadline in list(_due.values())):
        sleep(1)
    logging.getLogger("meshcore").error(
        "MPI rank %d: a collective that all members had entered outlasted its timeout, so a "
        "member froze in it or the network failed. MPI cannot leave it: aborting the job.",
        MPI.COMM_WORLD.rank,
    )
    MPI.COMM_WORLD.Abort(1)


threading.Thread(target=_enforce_deadlines, name="mpi-deadlines", daemon=True).start()
