"""c10d's `Work` for the calls of a meshcore group."""

import contextlib
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from meshcore._torch.compat import RELEASE, c10d
from meshcore._torch.intercept import recording
from meshcore._torch.python import callers
from meshcore._util.threads import ThreadPool
from meshcore.errors import CommError, MismatchError

_c10d = c10d()

FAILURES = (CommError, MismatchError)


def add_runtime_error(failure: Exception) -> None:
    """Scripts catch `RuntimeError` around torch's calls, so make the failure one of those too."""
    if not isinstance(failure, RuntimeError):
        failure.__class__ = _with_runtime_error(type(failure))  # type: ignore[arg-type]


@cache
def _with_runtime_error(kind: type[Exception]) -> type[Exception]:
    def __reduce__(self: Exception) -> Any:  # noqa: N807
        return kind, self.args, vars(self)

    members = {"__module__": kind.__module__, "__reduce__": __reduce__}
    return type(kind.__name__, (kind, RuntimeError), members)


@dataclass(frozen=True)
class Works:
    #: For a meshcore `Work`, the handles of its pending calls. Each has `done()`.
    pending_of: Callable[[Any], list[Any]]
    #: Runs a job after the group's collectives so far, and returns a meshcore `Work`.
    follow: Callable[[Callable[[], object]], Any]


@dataclass(frozen=True)
class HostWorks(Works):
    """For a transport whose calls block, and so run on threads."""

    #: Starts the queued collectives now, since their caller will not wait for them.
    start_queued: Callable[[], None]
    callbacks: ThreadPool

    def make(self, works: Sequence[Any], result: list[Tensor]) -> Any:
        work = _HostWork()
        work.factory, work.works, work.tensors = self, works, result
        return work

    def message(self, coalescing: bool) -> AbstractContextManager[None]:
        return _NOTHING


@dataclass(frozen=True)
class StreamWorks(Works):
    """For a transport whose calls are enqueued on a stream."""

    device: torch.device
    #: Holds messages back, to enqueue them in one group with the next message.
    batching: Callable[[], AbstractContextManager[None]]

    def make(self, works: Sequence[Any], result: list[Tensor]) -> Any:
        work = _StreamWork()
        work.factory, work.works, work.tensors = self, works, result
        return work

    def message(self, coalescing: bool) -> AbstractContextManager[None]:
        more_follow = coalescing or (RELEASE < (2, 14) and callers.batch_continues())
        return self.batching() if more_follow else _NOTHING


_NOTHING = contextlib.nullcontext()


class _Work(_c10d.Work):  # type: ignore[name-defined,misc]
    """This class has no `__init__`, which would double the cost of creating an instance."""

    factory: Works
    #: meshcore's `Work`s, with None for a call that has already finished.
    works: Sequence[Any]
    tensors: list[Tensor]
    #: Converts `tensors` to what `result` returns.
    present: Callable[[list[Tensor]], list[Any]] = list
    #: For a receive, the object whose `src` is the sender.
    receive: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self._await_end(timeout.total_seconds())
        for work in self.works:
            if work is not None:
                try:
                    work.wait()
                except FAILURES as failure:
                    add_runtime_error(failure)
                    raise
        return True

    def _await_end(self, seconds: float) -> None:
        began = time.monotonic()
        while self._running():
            waited = time.monotonic() - began
            if waited >= seconds:
                raise RuntimeError(f"The operation timed out: it had {seconds:g} s to end.")
            time.sleep(min(waited / 8, 0.01))

    def is_completed(self) -> bool:
        return not self._running() and self.wait()

    def _running(self) -> list[Any]:
        pending_of = self.factory.pending_of
        return [p for work in self.works if work for p in pending_of(work) if not p.done()]

    def _assume_wait(self) -> None:
        """Record a wait now, because the watchdog cannot see a wait on a future."""
        if recorder := recording.recorder:
            for work in filter(None, self.works):
                for pending in self.factory.pending_of(work):
                    recorder.assume_wait(pending)

    def result(self) -> list[Tensor]:
        return self.present(self.tensors)

    def _source_rank(self) -> int:
        return int(super()._source_rank() if self.receive is None else self.receive.src)

    source_rank = _source_rank


class _HostWork(_Work):
    factory: HostWorks

    def get_future(self) -> Any:
        self._assume_wait()
        ended: torch.futures.Future[None] = torch.futures.Future()
        # Raising in a callback is the only way to give C++ callers, such as DDP, a failed future.
        future = ended.then(lambda _: self.wait() and self.result())
        if running := self._running():
            # Use another thread, since a callback may await a collective, as PowerSGD's do.
            running[-1].when_ended(
                partial(self.factory.callbacks.submit, lambda: ended.set_result(None))
            )
            self.factory.start_queued()
        else:
            ended.set_result(None)
        return future


class _StreamWork(_Work):
    factory: StreamWorks

    def get_future(self) -> Any:
        """As on NCCL, the future is complete at once, and makes its users' streams wait."""
        self._assume_wait()
        future = _StreamFuture(self.factory)
        future.complete(self.result())
        return future


class _StreamFuture(torch.futures.Future[Any]):
    """Keeps a callback, and so the tensors that it refers to, until the device has run its kernels.

    torch runs those on another stream, but drops the callback when it returns. The allocator could
    then reuse memory that they have yet to read, such as PowerSGD's copy of a bucket.
    """

    def __init__(self, works: StreamWorks) -> None:
        super().__init__(devices=[works.device])
        self._works = works

    def complete(self, result: Any, kept: object = None) -> None:
        """The connection holds the job, and `kept` with it, until the device has passed it."""
        self._works.follow(partial(lambda kept: self.set_result(result), kept))

    def then(self, callback: Callable[[Any], Any]) -> Any:
        following = _StreamFuture(self._works)
        # This future is complete, so the callback runs now. If it raises, torch's has the error.
        torchs = super().then(lambda done: following.complete(callback(done), callback))
        return following if following.done() else torchs
