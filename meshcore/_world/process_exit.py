"""Closing the worlds that are still open at exit."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

from meshcore._plugins import catalog
from meshcore._util.exits import uncaught_exception
from meshcore._util.threads import NAME_PREFIX, join_threads
from meshcore._util.timeouts import TIMEOUTS

_PID = os.getpid()
#: For each open world, a function that closes it. It is given the exception that ends the process.
open_worlds: dict[object, Callable[..., None]] = {}


@atexit.register
def _at_exit() -> None:
    """Python tells an exit hook of an uncaught exception, but not of the exit code."""
    crash = sys.exception() or uncaught_exception()
    if crash and os.getpid() == _PID:  # A forked child has no runtime of its own to end.
        for backend in catalog.installed_backends():
            backend.exit_failing(1)
    for close in reversed(list(open_worlds.values())):
        close(crash, at_exit=True)
    # A thread that returns from C++ while Python is finalizing would abort the process.
    ours = [thread for thread in threading.enumerate() if thread.name.startswith(NAME_PREFIX)]
    join_threads(ours, TIMEOUTS.threads_at_exit)
