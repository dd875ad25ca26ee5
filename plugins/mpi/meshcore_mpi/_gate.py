"""A timeout for MPI's blocking collectives, whose algorithms are far better than the others'."""

import threading
from collections.abc import Callable
from typing import Any

from meshcore_mpi._deadlines import monitor
from meshcore_mpi._waiting import complete

#: From this many bytes on, a collective blocks. Smaller ones are polled, which lets ranks that
#: share a core take turns.
BLOCKING_FROM = 2**15

MESSAGE_TAG, _ARRIVAL_TAG = 0, 1


class Gate:
    """Holds a collective back until all members have arrived, in a wait that can time out.

    It is a dissemination barrier on persistent requests, which costs less than `Ibarrier`.
    """

    __slots__ = ("_closed", "_holding", "_rounds", "passed", "timeout")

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
        monitor.add(self)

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

    def close(self) -> None:
        """A call that is inside MPI still needs its deadline."""
        if self.passed is None:
            monitor.remove(self)

    def free(self) -> None:
        """The requests would keep their communicator alive, and MPICH has only 2,048."""
        # To a thread that is waiting, a freed request would look complete.
        if self._holding or self.passed is not None:
            return
        for hear, tell in self._rounds:
            hear.free()
            tell.free()
