"""Threads for calls that block in C++, where neither Ctrl-C nor a deadline reaches them.

They are daemons, unlike those of `concurrent.futures`, whose exit hook would wait on a stuck call.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from meshcore._util.signals import reraise_from_signal_handler

T = TypeVar("T")
_Inbox = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]

NAME_PREFIX = "meshcore-"
# If the kernel gives a signal to another thread, Python runs its handler only between two waits.
WAIT_SLICE = 0.25
# Start-up has dozens of short jobs in a row, and starting a thread costs more than most of them.
_IDLE_SECONDS = 0.1


class ThreadPool:
    """Starts each job at once, on a thread that does nothing else meanwhile."""

    def __init__(self, name: str) -> None:
        self._name = NAME_PREFIX + name
        self._idle: list[_Inbox] = []
        self._threads: set[threading.Thread] = set()
        self._closed = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = _Inbox()
            thread = threading.Thread(target=self._work, args=[inbox], name=self._name, daemon=True)
            thread.start()
            self._threads -= {other for other in list(self._threads) if not other.is_alive()}
            self._threads.add(thread)
        inbox.put((future, job))
        return future

    def close(self, seconds: float = WAIT_SLICE) -> None:
        """Join the threads. One that is stuck for longer than `seconds` ends when its job does."""
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().put(None)
        join_threads(list(self._threads), seconds)

    def _work(self, inbox: _Inbox) -> None:
        item = inbox.get()
        while item is not None:
            settle(*item)
            del item
            self._idle.append(inbox)
            item = self._next(inbox)

    def _next(self, inbox: _Inbox) -> Any:
        with contextlib.suppress(queue.Empty):
            return inbox.get(timeout=0 if self._closed else _IDLE_SECONDS)
        with contextlib.suppress(ValueError):
            return self._idle.remove(inbox)
        return inbox.get()  # `submit` has just taken this thread.


def is_own_thread() -> bool:
    return threading.current_thread().name.startswith(NAME_PREFIX)


def settle(future: Future[T], job: Callable[[], T]) -> None:
    """Run `job`, and put its result or its exception in `future`."""
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)


def wait_for_future(
    future: Future[Any], seconds: float, give_up: Callable[[], object] = bool
) -> bool:
    """Wait at most `seconds`, or until `give_up`. Returns whether the future is done."""
    deadline = time.monotonic() + seconds
    while not (future.done() or give_up()) and (remaining := deadline - time.monotonic()) > 0:
        try:
            future.exception(min(remaining, WAIT_SLICE))
        except TimeoutError as error:
            reraise_from_signal_handler(error)
    return future.done()


def join_threads(threads: Iterable[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
