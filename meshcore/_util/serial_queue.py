"""`SerialQueue`: jobs that run in order, in the background until somebody waits for them."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from meshcore._util.background import Background
from meshcore._util.job import Job


class SerialQueue:
    def __init__(self, name: str) -> None:
        #: The job that is running, if any, and those after it, each with a function and arguments.
        self.unfinished: deque[tuple[Job, Callable[..., object], tuple[Any, ...]]] = deque()
        self.background = Background(name, self._is_due, self._run_all)
        self._running = threading.Lock()

    def submit(self, function: Callable[..., object], *arguments: Any) -> Job:
        self.unfinished.append((job := Job(), function, arguments))
        self.background.request()
        return job

    def run_until(self, job: Job) -> None:
        """Run the jobs up to this one here, unless the queue's thread has begun them."""
        if not job.ended and self._running.acquire(False):
            self.background.caller_ran = True
            try:
                while not job.ended:
                    if error := self._run_next():
                        raise error  # The caller must see Ctrl-C, whichever job it hit.
            finally:
                self._running.release()
                if self.unfinished:
                    self.background.wake()

    def _is_due(self) -> bool:
        """A caller that is running jobs wakes the thread itself if it leaves any."""
        return bool(self.unfinished) and not self._running.locked()

    def _run_all(self) -> None:
        with self._running:
            while self.unfinished:
                self._run_next()

    def _run_next(self) -> BaseException | None:
        job, function, arguments = self.unfinished[0]
        failure = None
        try:
            function(*arguments)
        except BaseException as error:
            failure = error
        self.unfinished.popleft()
        job.end(failure)
        return failure
