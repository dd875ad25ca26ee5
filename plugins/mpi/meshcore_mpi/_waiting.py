"""Waits for a request with a timeout, which MPI does not offer."""

import os
import threading
import time
from typing import Any

from meshcore_mpi import _runtime

_SPIN = 0.05  # Seconds. MPI makes progress only while it is polled, so short waits never sleep.
_LONGEST_SLEEP = 0.001
_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))  # Windows has no sched_yield.
_FAST_POLLS = range(64)  # Polls that are made before the clock is first read.


def complete(
    request: Any, timeout: float, closed: threading.Event, *buffers: object, status: Any = None
) -> float:
    """Poll a request, and return the seconds that took. Ctrl-C, `timeout` and `closed` end it.

    Only a receive has a `status`.
    """
    try:
        for _ in _FAST_POLLS:
            if request.Test(status):
                return 0.0
        began, waited = time.monotonic(), 0.0
        while not request.Test(status):
            waited = time.monotonic() - began
            if waited < _SPIN:
                _yield_core()
                continue
            if closed.is_set():
                raise ConnectionAbortedError("the communicator was closed")
            if waited > timeout:
                raise TimeoutError
            time.sleep(min(waited / 1000, _LONGEST_SLEEP))
    except BaseException:
        # After a receive from any member, receives from the other members are still posted when the
        # group closes. Cancelling those is no failure.
        if not (status is not None and closed.is_set() and _cancel(request)):
            _runtime.abandoned.append((request, buffers))
        raise
    return waited


def _cancel(receive: Any) -> bool:
    receive.Cancel()
    return any(receive.Test() for _ in _FAST_POLLS)
