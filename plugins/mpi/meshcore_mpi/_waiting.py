"""Waiting for a request with a timeout, which MPI does not have."""

import os
import threading
import time
from typing import Any

from meshcore_mpi import _runtime

_SPIN = 0.05  # Seconds. MPI makes progress only while it is polled, so short waits never sleep.
_LONGEST_SLEEP = 0.001
_AT_ONCE = range(64)  # Polls before the first look at the clock.


def complete(
    request: Any, timeout: float, closed: threading.Event, *buffers: object, status: Any = None
) -> float:
    """Poll a request, and say how long that took. Ctrl-C, the timeout and `closed` end the wait.

    Only a receive has a `status`.
    """
    try:
        for _ in _AT_ONCE:
            if request.Test(status):
                return 0.0
        began, waited = time.monotonic(), 0.0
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
        # A receive from any member leaves the others' streams being read until the group closes.
        if not (status is not None and closed.is_set() and _cancel(request)):
            _runtime.abandoned.append((request, buffers))
        raise
    return waited


def _cancel(receive: Any) -> bool:
    receive.Cancel()
    return any(receive.Test() for _ in _AT_ONCE)
