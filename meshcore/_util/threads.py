"""Threads for calls that block in C++, where neither Ctrl-C nor a deadline reaches them.

They are daemons, unlike those of `concurrent.futures`, whose exit hook would wait on a stuck call.
"""

import contextlib
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from meshcore._util.signals import reraise_from_signal_handler

T = TypeVar("T")
_Inbox = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]

NAME_PREFIX = "meshcore-"
_RESERVE_NAME = "meshcore reserve"
# Python runs signal handlers only between waits, if the kernel gave the signal to another thread.
WAIT_SLICE = 0.25
# Start-up has dozens of short jobs in a row, and starting a thread costs more than most of them.
_IDLE_LIFE = 0.1
#: Python 3.12.0 to 3.12.2 start no thread in an exit hook, so some are started ahead there.
RESERVED_FOR_EXIT = 16 if (3, 12) <= sys.version_info < (3, 12, 3) else 0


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
            reserve = _reserve(os.getpid()) if RESERVED_FOR_EXIT else None
            try:
                thread.start()
            except RuntimeError:
                if reserve is None:
                    raise
                reserve.put((future, job))
                return future
            self._threads -= {other for other in list(self._threads) if not other.is_alive()}
            self._threads.add(thread)
        inbox.put((future, job))
        return future

    def close(self, seconds: float = WAIT_SLICE) -> None:
        """Join the threads. One that is stuck for longer than this ends with its job."""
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
            return inbox.get(timeout=0 if self._closed else _IDLE_LIFE)
        with contextlib.suppress(ValueError):
            return self._idle.remove(inbox)
        return inbox.get()  # `submit` has just taken this thread.


@functools.cache
def _reserve(process: int) -> _Inbox:
    """The inbox of threads that idle until the process ends. Nothing waits for them."""
    inbox = _Inbox()

    def serve() -> None:
        for item in iter(inbox.get, None):
            settle(*item)

    with contextlib.suppress(RuntimeError):  # It is too late already, and the jobs time out.
        for _ in range(RESERVED_FOR_EXIT):
            threading.Thread(target=serve, name=_RESERVE_NAME, daemon=True).start()
    return inbox


def is_own_thread() -> bool:
    return threading.current_thread().name.startswith((NAME_PREFIX, _RESERVE_NAME))


def settle(future: Future[T], job: Callable[[], T]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)


def finishes(future: Future[Any], seconds: float, give_up: Callable[[], object] = bool) -> bool:
    """Wait at most `seconds`, and say whether the job has ended, well or badly."""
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
