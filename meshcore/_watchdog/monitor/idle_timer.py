"""`IdleTimer`: how long a rank's call log has not changed, less any time spent suspended."""

from collections.abc import Callable

from meshcore._watchdog.timeouts import TIMEOUTS


class IdleTimer:
    """The caller passes in the time, as `time.monotonic()`."""

    def __init__(self, now: float) -> None:
        self.seconds = 0.0
        #: When the log last changed, as `time.monotonic_ns()`.
        self.changed_at = 0
        self._sampled_at = now

    def sample(self, changed_at: int, now: float, is_stopped: Callable[[], bool]) -> None:
        """A long gap between samples means that the monitor was suspended too."""
        longest = TIMEOUTS.longest_sample
        if changed_at != self.changed_at:
            self.seconds = min(now - changed_at / 1e9, longest)
        elif self.seconds < longest or not is_stopped():
            self.seconds += min(now - self._sampled_at, longest)
        self._sampled_at, self.changed_at = now, changed_at
