"""`SerialQueue`: jobs that run in order, in the background until somebody waits for them."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from meshcore._util.threads import NAME_PREFIX, join_threads, settle

T = TypeVar("T")

#: The longest that a job waits to begin, if its caller had been running the jobs itself. It may
#: wait as long for the GIL anyway.
_POLL_INTERVAL = 0.005
_POLLS = 4


class SerialQueue:
    """Runs jobs one at a time. Its thread starts with the first.

    Many calls are awaited as soon as they are made, and waking a thread would cost more than they
    do. So the caller runs such a job itself, and while it does so the thread only polls.
    """

    def __init__(self, name: str) -> None:
        #: The job that is running, if any, and those after it.
        self.unfinished: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._calls: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=NAME_PREFIX + name, daemon=True)
        self._starting = threading.Lock()
        self._turn = threading.Lock()
        #: While this is above 0, the thread needs no waking.
        self._polls_left = 0
        self._caller_ran = False

    def submit(self, job: Callable[[], T]) -> "Future[T]":
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        future: Future[T] = Future()
        self.unfinished.append((future, job))
        if not self._polls_left:
            self._calls.put(True)
        return future

    def run_until(self, future: "Future[Any]") -> None:
        """Run the jobs up to this one on the calling thread, unless the queue's own has begun."""
        if not future.done() and self._turn.acquire(blocking=False):
            self._caller_ran = True
            try:
                while not future.done():
                    self._run_next().result()  # Ctrl-C is for the caller, whichever job it hit.
            finally:
                self._turn.release()
                if self.unfinished:
                    self._calls.put(True)

    def stop(self) -> None:
        """End the thread once the jobs given so far are done."""
        self._calls.put(False)

    def join(self, seconds: float) -> None:
        join_threads([self._thread], seconds)

    def _serve(self) -> None:
        going_on = True
        while going_on:
            try:
                going_on = self._calls.get(timeout=_POLL_INTERVAL if self._polls_left else None)
            except queue.Empty:
                going_on = True
            self._polls_left = _POLLS if self._caller_ran else max(self._polls_left - 1, 0)
            self._caller_ran = False
            # A caller that has the turn calls again if it leaves jobs behind.
            if self.unfinished and self._turn.acquire(blocking=not going_on):
                self._polls_left = 0
                try:
                    while self.unfinished:
                        self._run_next()
                finally:
                    self._turn.release()

    def _run_next(self) -> "Future[Any]":
        future, job = self.unfinished[0]
        try:
            settle(future, job)
        finally:
            self.unfinished.popleft()
        return future
