"""`Job`: the outcome of background work. It costs a tenth of what a `Future` does."""

import contextlib
import threading
import time
from collections.abc import Callable

from meshcore._util.threads import WAIT_SLICE


class Job:
    __slots__ = ("_callbacks", "ended", "error")

    def __init__(self) -> None:
        self.ended = False
        self.error: BaseException | None = None
        self._callbacks: list[Callable[[], object]] = []

    def done(self) -> bool:
        return self.ended

    def end(self, error: BaseException | None = None) -> None:
        self.error, self.ended = error, True
        if self._callbacks:
            self._call_back()

    def when_ended(self, callback: Callable[[], object]) -> None:
        """It is called once, on this thread or on the one that ends the job, and must not block."""
        self._callbacks.append(callback)
        if self.ended:
            self._call_back()

    def ends_within(self, seconds: float) -> bool:
        if not self.ended:
            deadline, running = time.monotonic() + seconds, threading.Lock()
            running.acquire()
            self.when_ended(running.release)
            while not self.ended and (left := deadline - time.monotonic()) > 0:
                running.acquire(timeout=min(left, WAIT_SLICE))
        return self.ended

    def wait(self, seconds: float) -> None:
        """Raise the job's error, or `TimeoutError` if it does not end in time."""
        if not (self.ended or self.ends_within(seconds)):
            raise TimeoutError
        if self.error:
            raise self.error

    def _call_back(self) -> None:
        with contextlib.suppress(IndexError):  # Two threads may be emptying the list.
            while True:
                self._callbacks.pop(0)()
