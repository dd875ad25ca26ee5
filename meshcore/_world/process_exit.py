"""Closing the worlds that are still open at exit."""

import atexit
import os
import threading
from collections.abc import Callable

from meshcore._plugins import catalog
from meshcore._util.exit_code import cause_of_exit
from meshcore._util.threads import NAME_PREFIX, join_threads
from meshcore._watchdog import watch

_PATIENCE = 2.0
_PROCESS = os.getpid()

#: Each open world's way to close itself, after a crash or after none.
open_worlds: dict[object, Callable[[BaseException | None], None]] = {}


@atexit.register
def _at_exit() -> None:
    watch.at_exit()
    cause = cause_of_exit()
    if isinstance(cause, SystemExit) and os.getpid() == _PROCESS:  # A fork has no runtime to end.
        for backend in catalog.installed_backends():
            backend.exit_failing(cause.code if isinstance(cause.code, int) else 1)
    for close in reversed(list(open_worlds.values())):
        close(cause)
    # A thread that comes back from C++ while Python finalises would abort the process.
    join_threads([t for t in threading.enumerate() if t.name.startswith(NAME_PREFIX)], _PATIENCE)
