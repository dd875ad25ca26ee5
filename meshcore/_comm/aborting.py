"""Aborting several groups without hanging."""

import contextlib
import logging
from collections.abc import Callable, Iterable

from meshcore._util.deadline import Deadline
from meshcore._util.threads import ThreadPool, finishes

_log = logging.getLogger("meshcore")

#: How long a backend gets to abort or to close, in seconds.
BACKEND_PATIENCE = 10.0


def abort_together(aborts: Iterable[Callable[[], object]]) -> None:
    """All at once, since one NCCL communicator's abort can wait for another's kernel."""
    with contextlib.closing(ThreadPool("abort")) as threads:
        started, deadline = list(map(threads.submit, aborts)), Deadline(BACKEND_PATIENCE)
        if not all(finishes(abort, deadline.remaining) for abort in started):
            _log.warning("A backend did not abort in %g s, and is left behind.", deadline.seconds)
