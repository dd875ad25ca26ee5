"""Aborting several groups without hanging."""

import contextlib
import logging
from collections.abc import Callable, Iterable

from meshcore._util.deadline import Deadline
from meshcore._util.threads import ThreadPool, wait_for_future
from meshcore._util.timeouts import TIMEOUTS

_log = logging.getLogger("meshcore")


def abort_together(aborts: Iterable[Callable[[], object]]) -> None:
    """Run the aborts in parallel: one NCCL communicator's abort can wait for another's kernel."""
    with contextlib.closing(ThreadPool("abort")) as threads:
        started = [threads.submit(abort) for abort in aborts]
        deadline = Deadline(TIMEOUTS.backend_close)
        if not all(wait_for_future(abort, deadline.remaining) for abort in started):
            _log.warning(
                "A backend did not abort in %g s. Continuing without it.", deadline.seconds
            )
