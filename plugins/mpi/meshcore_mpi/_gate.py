"""A timeout for MPI's blocking collectives, which are much faster than the nonblocking ones."""

import threading
from collections.abc import Callable
from typing import Any

from meshcore_mpi._deadlines import monitor
from meshcore_mpi._waiting import complete

#: Collectives of this size or more block. Smaller ones are polled, which lets ranks that share a
#: core take turns.
BLOCKING_FROM = 2**15

MESSAGE_TAG, _ARRIVAL_TAG = 0, 1


class Gate:
    """Delays a collective until all members have arrived, in a wait that can time out.

    The wait is a dissemination barrier on persistent requests, which is cheaper than `Ibarrier`.
    """

    __slots__ = ("_closed", "_in_barrier", "_rounds", "current_call", "timeout")

    def __init__(self, comm: Any, closed: threading.Event) -> None:
        rank, size, nothing = comm.rank, comm.size, bytearray()
        self._closed = closed
        self._in_barrier = False
        #: The arguments of the call that is inside MPI, a new object each time, and its timeout.
        self.current_call: object = None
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
        self._in_barrier, self.timeout = True, timeout
        for receive, send in self._rounds:
            receive.Start()
            send.Start()
            if not send.Test():
                timeout -= complete(send, timeout, self._closed)
            if not receive.Test():
                timeout -= complete(receive, timeout, self._closed)
        self._in_barrier, self.current_call = False, arguments
        try:
            collective(*arguments)
        finally:
            self.current_call = None

    def close(self) -> None:
        """A call that is inside MPI still needs its deadline."""
        if self.current_call is None:
            monitor.remove(self)

    def free(self) -> None:
        """Free the requests, which keep their communicator alive. MPICH has only 2,048 of those."""
        # To a thread that is waiting, a freed request would look complete.
        if self._in_barrier or self.current_call is not None:
            return
        for receive, send in self._rounds:
            receive.free()
            send.free()
