"""Threads for calls that block in C++, where neither Ctrl-C nor a deadline reaches them.

They are daemons, unlike those of `concurrent.futures`, whose exit hook would wait on a stuck call.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

NAME_PREFIX = "meshcore-"
# Python runs signal handlers only between waits, if the kernel gave the signal to another thread.
WAIT_SLICE = 0.25
# Start-up has dozens of short jobs in a row, and starting a thread costs more than most of them.
_IDLE_LIFE = 0.1

_idle: "list[queue.SimpleQueue[Any]]" = []
os.register_at_fork(after_in_child=_idle.clear)


def settle(future: "Future[T]", job: Callable[[], T]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)


def run_aside(name: str, job: Callable[[], T]) -> "Future[T]":
    """Start `job` at once, on a thread that does nothing else meanwhile."""
    future: Future[T] = Future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=[inbox], name=NAME_PREFIX + name, daemon=True).start()
    inbox.put((name, future, job))
    return future


def _work(inbox: "queue.SimpleQueue[Any]") -> None:
    while True:
        try:
            item = inbox.get(timeout=_IDLE_LIFE)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # Then a job is on its way.
                _idle.remove(inbox)
                return
            continue
        threading.current_thread().name = NAME_PREFIX + item[0]
        settle(*item[1:])
        del item
        _idle.append(inbox)


def finishes(future: "Future[Any]", seconds: float) -> bool:
    """Wait at most `seconds`, and say whether the job has ended, well or badly."""
    deadline = time.monotonic() + seconds
    while not future.done() and (remaining := deadline - time.monotonic()) > 0:
        with contextlib.suppress(TimeoutError):
            future.exception(min(remaining, WAIT_SLICE))
    return future.done()


def await_stragglers(seconds: float) -> None:
    """Let our threads end. One that leaves C++ while Python finalises aborts the process."""
    deadline = time.monotonic() + seconds
    for thread in threading.enumerate():
        if thread.name.startswith(NAME_PREFIX):
            thread.join(max(deadline - time.monotonic(), 0))
