"""Timeouts, which MPI does not have."""

import logging
import os
import threading
import time
from typing import Any

from mpi4py import MPI

from meshcore_mpi import _runtime

_SPIN = 0.05  # Seconds. MPI makes progress only while it is polled, so short waits never sleep.
_LONGEST_SLEEP = 0.001
_AT_ONCE = range(64)  # Polls before the first look at the clock.


def complete(
    request: Any, timeout: float, closed: threading.Event, *buffers: object, status: Any = None
) -> None:
    """Poll a request. Ctrl-C, the timeout and `closed` all end the wait."""
    for _ in _AT_ONCE:
        if request.Test(status):
            return
    began = time.monotonic()
    try:
        while not request.Test(status):
            waited = time.monotonic() - began
            if waited < _SPIN:
                os.sched_yield()
                continue
            if closed.is_set():
                raise ConnectionAbortedError("the communicator was closed")
            if waited > timeout:
                raise TimeoutError
            time.sleep(min(waited / 1000, _LONGEST_SLEEP))
    except BaseException:
        _runtime.abandoned.append((request, buffers))
        raise


class Deadlines:
    """Ends the job if a blocking call outlasts its timeout, since nothing can interrupt it."""

    def __init__(self) -> None:
        #: For each transport that is in a blocking call, when that must end.
        self.due: dict[object, float] = {}
        threading.Thread(target=self._watch, name="mpi-deadlines", daemon=True).start()

    def _watch(self) -> None:
        while all(time.monotonic() < deadline for deadline in list(self.due.values())):
            time.sleep(1)
        logging.getLogger("meshcore").error(
            "MPI rank %d: a collective that all members had entered outlasted its timeout, so a "
            "member froze in it or the network failed. MPI cannot leave it: aborting the job.",
            MPI.COMM_WORLD.rank,
        )
        MPI.COMM_WORLD.Abort(1)


deadlines = Deadlines()
