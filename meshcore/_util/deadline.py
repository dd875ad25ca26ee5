"""`Deadline`: the clock, the polling and the logging of one long wait."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from meshcore._util.threads import wait_for_future

_log = logging.getLogger("meshcore")

#: The number of ranks that log whom they wait for. If all did, they would overload the store.
MAX_RANKS_THAT_LOG = 8
_FIRST_LOG = 10.0
_LONGEST_BETWEEN_LOGS = 120.0
_LONGEST_BETWEEN_POLLS = 15.0


@dataclass(frozen=True)
class Clock:
    now: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep
    wait: Callable[[Future[Any], float, Callable[[], object]], bool] = wait_for_future


REAL_CLOCK = Clock()


class Deadline:
    def __init__(self, seconds: float, clock: Clock = REAL_CLOCK) -> None:
        self.seconds = seconds
        self.clock = clock
        self._began = clock.now()
        self._next_log = min(_FIRST_LOG, seconds / 2)

    @property
    def elapsed(self) -> float:
        return self.clock.now() - self._began

    @property
    def remaining(self) -> float:
        return max(self.seconds - self.elapsed, 0.0)

    def wait_for(
        self, job: Future[Any], at_least: float = 0, give_up: Callable[[], object] = bool
    ) -> bool:
        """Wait until the job is done, or until it is time to poll. Polls get rarer with time."""
        pause = min(max(1.0, self.elapsed / 8), _LONGEST_BETWEEN_POLLS)
        return self.clock.wait(job, min(max(pause, at_least), self.remaining), give_up)

    def back_off(self) -> None:
        self.clock.sleep(min(0.01 + self.elapsed / 10, 1.0, self.remaining))

    def log_waiting(self, awaited: Callable[[], str]) -> None:
        """Now and then, log what this is waiting for."""
        elapsed = self.elapsed
        if self.remaining and elapsed >= self._next_log:
            self._next_log = elapsed + min(max(elapsed, _FIRST_LOG), _LONGEST_BETWEEN_LOGS)
            _log.warning("Still waiting, after %.0f of %g s, %s.", elapsed, self.seconds, awaited())
