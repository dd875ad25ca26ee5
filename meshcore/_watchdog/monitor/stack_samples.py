"""`StackSamples`: a rank's last known stacks, and for how long they have stood still.

A signal ends a rank before it can be asked. So a rank that makes no call for seconds is asked where
it is in good time, and then at longer intervals.
"""

import time

from meshcore._watchdog.messages import Stack, Thread
from meshcore._watchdog.settings import Settings


class StackSamples:
    """Its clock is the time for which the rank has been idle, which leaves out suspensions."""

    def __init__(self) -> None:
        self.reply: Stack | None = None
        #: When `reply` was read, as `time.monotonic_ns()`.
        self.read_at = 0
        self._changed_at = self._activity = 0
        self._idle = self._asked_at = self._moved_at = 0.0

    @property
    def threads(self) -> tuple[Thread, ...]:
        return self.reply.threads if self.reply else ()

    @property
    def still(self) -> float:
        return self._idle - self._moved_at

    def advance(self, changed_at: int, activity: int, idle: float) -> None:
        if changed_at != self._changed_at:
            self._changed_at, self._asked_at, self._moved_at = changed_at, 0, 0
        elif activity != self._activity:
            self._moved_at = idle
        self._activity, self._idle = activity, idle

    def is_due(self, settings: Settings) -> bool:
        """Whether to ask the rank now. The caller must then do so."""
        pause = min(self._asked_at, settings.warn_after) or settings.lingering
        if self._idle < self._asked_at + pause:
            return False
        self._asked_at = self._idle
        return True

    def add(self, reply: Stack) -> None:
        if _main_frames(reply.threads) != _main_frames(self.threads):
            self._moved_at = self._idle
        self.reply, self.read_at = reply, time.monotonic_ns()


def _main_frames(threads: tuple[Thread, ...]) -> object:
    return [thread.frames for thread in threads if thread.is_main]
