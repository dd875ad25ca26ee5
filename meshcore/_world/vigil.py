"""`Vigil`: the clock of one long wait."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from meshcore._threads import finishes

_log = logging.getLogger("meshcore")

_FIRST_REPORT = 10.0
_LONGEST_QUIET = 120.0
_LONGEST_PAUSE = 15.0


class Vigil:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._began = time.monotonic()
        self._next_report = min(_FIRST_REPORT, seconds / 2)

    @property
    def waited(self) -> float:
        return time.monotonic() - self._began

    @property
    def left(self) -> float:
        return max(self.seconds - self.waited, 0.0)

    def sees_end_of(self, job: "Future[Any]") -> bool:
        """Wait until the job ends or it is time to look around, which gets rarer as it drags on."""
        pause = min(max(1.0, self.waited / 8), _LONGEST_PAUSE)
        return finishes(job, min(pause, self.left))

    def report(self, awaited: Callable[[], str]) -> None:
        """Now and then, log what this is waiting for."""
        waited = self.waited
        if self.left and waited >= self._next_report:
            self._next_report = waited + min(max(waited, _FIRST_REPORT), _LONGEST_QUIET)
            _log.warning("Still waiting, after %.0f of %g s, %s.", waited, self.seconds, awaited())
