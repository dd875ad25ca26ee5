"""Threads for calls that block in C++, where neither Ctrl-C nor a deadline reaches them.

They are daemons, unlike those of `concurrent.futures`, whose exit hook would wait on a stuck call.
"""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_NAME_PREFIX = "meshcore-"
# Python runs signal handlers only between waits, if the kernel gave the signal to another thread.
WAIT_SLICE = 0.25


def _settle(future: "Future[T]", job: Callable[[], T]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)


def run_aside(name: str, job: Callable[[], T]) -> "Future[T]":
    """Start `job` on a thread of its own."""
    future: Future[T] = Future()
    threading.Thread(
        target=_settle, args=(future, job), name=_NAME_PREFIX + name, daemon=True
    ).start()
    return future


def finishes(future: "Future[Any]", seconds: float) -> bool:
    """Wait at most `seconds`, and say whether the job has ended, well or badly."""
    deadline = time.monotonic() + seconds
    while not future.done() and (remaining := deadline - time.monotonic()) > 0:
        with contextlib.suppress(TimeoutError):
            future.exception(min(remaining, WAIT_SLICE))
    return future.done()


class Lane:
    """Runs jobs one at a time, in the order given, on a thread that starts with the first job."""

    def __init__(self, name: str) -> None:
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._calls: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=_NAME_PREFIX + name, daemon=True)
        self._lock = threading.Lock()
        self._turn = threading.Lock()
        self.unfinished = 0

    def submit(self, job: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            if self._thread.ident is None:
                self._thread.start()
            self.unfinished += 1
            self._jobs.append((future, job))
        self._calls.put(True)
        return future

    def hasten(self, future: "Future[Any]") -> None:
        """Run the jobs up to this one on the calling thread, unless the lane's own has begun.

        That saves two switches of thread when a call is awaited as soon as it is made.
        """
        while not future.done() and self._turn.acquire(blocking=False):
            try:
                ran = self._run_next()
            finally:
                self._turn.release()
            if ran is None:
                return
            ran.result()  # Ctrl-C is for the caller, whichever job it cut short.

    def stop(self) -> None:
        """End the thread once the jobs given so far are done."""
        self._calls.put(False)

    def _serve(self) -> None:
        while self._calls.get():
            if self._jobs:
                with self._turn:
                    self._run_next()

    def _run_next(self) -> "Future[Any] | None":
        if not self._jobs:
            return None
        future, job = self._jobs.popleft()
        try:
            _settle(future, job)
        finally:
            with self._lock:
                self.unfinished -= 1
        return future


def await_stragglers(seconds: float) -> None:
    """Let our threads end. One that leaves C++ while Python finalises aborts the process."""
    deadline = time.monotonic() + seconds
    for thread in threading.enumerate():
        if thread.name.startswith(_NAME_PREFIX):
            thread.join(max(deadline - time.monotonic(), 0))
