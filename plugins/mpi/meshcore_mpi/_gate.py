"""A timeout for MPI's blocking collectives, whose algorithms are far better than the others'."""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from meshcore_mpi._waiting import complete

#: From this many bytes on, a collective blocks. Smaller ones are polled, which lets ranks that
#: share a core take turns.
BLOCKING_FROM = 2**15

MESSAGE_TAG, _ARRIVAL_TAG = 0, 1

# Not a WeakSet, which cannot be listed while another thread adds to it.
_gates: set[weakref.ref["Gate"]] = set()


class Gate:
    """Holds a collective back until all members have arrived, in a wait that can time out.

    It is a dissemination barrier on persistent requests, which costs less than `Ibarrier`.
    """

    __slots__ = ("__weakref__", "_closed", "_holding", "_rounds", "passed", "timeout")

    def __init__(self, comm: Any, closed: threading.Event) -> None:
        rank, size, nothing = comm.rank, comm.size, bytearray()
        self._closed = closed
        self._holding = False
        #: The arguments of the call that is inside MPI, a new object each time, and its timeout.
        self.passed: object = None
        self.timeout = 0.0
        self._rounds = [
            (
                comm.Recv_init(nothing, (rank - 2**step) % size, _ARRIVAL_TAG),
                comm.Send_init(nothing, (rank + 2**step) % size, _ARRIVAL_TAG),
            )
            for step in range((size - 1).bit_length())
        ]
        _gates.add(weakref.ref(self, _gates.discard))

    def run(self, collective: Callable[..., None], arguments: Any, timeout: float) -> None:
        self._holding, self.timeout = True, timeout
        for hear, tell in self._rounds:
            hear.Start()
            tell.Start()
            if not tell.Test():
                timeout -= complete(tell, timeout, self._closed)
            if not hear.Test():
                timeout -= complete(hear, timeout, self._closed)
        self._holding, self.passed = False, arguments
        try:
            collective(*arguments)
        finally:
            self.passed = None

    def free(self) -> None:
        """The requests would keep their communicator alive, and MPICH has only 2,048."""
        # To a thread that is waiting, a freed request would look complete.
        if self._holding or self.passed is not None:
            return
        for hear, tell in self._rounds:
            hear.free()
            tell.free()


def _enforce_deadlines() -> None:
    """End the job if a blocking call outlasts its timeout, since nothing can interrupt it.

    A call's time runs from when this first sees it, which spares the call a look at the clock.
    """
    seen: dict[Gate, tuple[object, float]] = {}
    while all(time.monotonic() < due for gate, (call, due) in seen.items() if gate.passed is call):
        time.sleep(0.5)
        before, seen = seen, {}
        for reference in list(_gates):
            if (gate := reference()) and (call := gate.passed) is not None:
                same = gate in before and before[gate][0] is call
                seen[gate] = before[gate] if same else (call, time.monotonic() + gate.timeout)
    logging.getLogger("meshcore").error(
        "MPI rank %d: a collective that all members had entered outlasted its timeout, so a "
        "member froze in it or the network failed. MPI cannot leave it: aborting the job.",
        MPI.COMM_WORLD.rank,
    )
    MPI.COMM_WORLD.Abort(1)


threading.Thread(target=_enforce_deadlines, name="mpi-deadlines", daemon=True).start()
