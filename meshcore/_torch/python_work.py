"""c10d's `Work` for the calls of a meshcore communicator.

Import this module only on a torch that has `torch.distributed`.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshcore._torch.compat import c10d
from meshcore._util.threads import ThreadPool

_c10d = c10d()
_Job = Callable[[], object]
#: For a meshcore `Work`, what its calls wait for. Each of those has `done()`.
_PendingOf = Callable[[Any], list[Any]]


@dataclass(frozen=True)
class HostWorks:
    """For a transport whose calls block, and so run on threads."""

    pending_of: _PendingOf
    callbacks: ThreadPool
    #: Waits for the kernels that the calling thread has queued.
    synchronize: _Job

    def make(self, works: Sequence[Any], result: list[Tensor], finish: _Job | None = None) -> Any:
        return _HostWork(self, works, result, finish)

    def message(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()


@dataclass(frozen=True)
class StreamWorks:
    """For a transport whose calls are enqueued on a stream."""

    pending_of: _PendingOf
    device: torch.device
    #: Runs a job on the group's stream, after its calls so far, and returns a meshcore `Work`.
    follow: Callable[[_Job], Any]
    #: Holds messages back, to go in one group with the next.
    batching: Callable[[], AbstractContextManager[None]]

    def make(self, works: Sequence[Any], result: list[Tensor], finish: _Job | None = None) -> Any:
        return _StreamWork(self, works, result, finish)

    def message(self) -> AbstractContextManager[None]:
        return self.batching() if _batch_goes_on() else contextlib.nullcontext()


def _batch_goes_on() -> bool:
    """Whether `batch_isend_irecv` has more to start, which it tells no group in Python."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__package__") in (__package__, _c10d.__package__):
        if frame.f_code.co_name == "batch_isend_irecv":
            return frame.f_locals["p2p_op"] is not frame.f_locals["p2p_op_list"][-1]
        frame = frame.f_back
    return False


def _deliver(finish: _Job, result: list[Tensor]) -> None:
    with torch.inference_mode(any(map(Tensor.is_inference, result))), torch.no_grad():
        finish()


class _Work(_c10d.Work):  # type: ignore[name-defined,misc]
    def __init__(self, pending_of: _PendingOf, works: Sequence[Any], result: list[Tensor]) -> None:
        super().__init__()
        self._pending_of = pending_of
        self._works = [work for work in works if work is not None]
        self._result = result

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self._await_end(timeout.total_seconds())
        for work in self._works:
            work.wait()
        return True

    def _await_end(self, seconds: float) -> None:
        began = time.monotonic()
        while self._running():
            if (waited := time.monotonic() - began) >= seconds:
                raise RuntimeError(f"The operation did not end within the {seconds:g} s given.")
            time.sleep(min(waited / 8, 0.01))

    def is_completed(self) -> bool:
        return not self._running() and self.wait()

    def _running(self) -> list[Any]:
        return [p for work in self._works for p in self._pending_of(work) if not p.done()]

    def result(self) -> list[Tensor]:
        return self._result


class _HostWork(_Work):
    def __init__(
        self, maker: HostWorks, works: Sequence[Any], result: list[Tensor], finish: _Job | None
    ) -> None:
        super().__init__(maker.pending_of, works, result)
        self._maker, self._finish = maker, finish
        if not self._works:
            self.wait()

    def wait(self, timeout: timedelta | None = None) -> bool:
        super().wait(timeout)
        if self._finish is not None:
            _deliver(self._finish, self._result)
            self._maker.synchronize()
            self._finish = None
        return True

    def get_future(self) -> Any:
        ended: torch.futures.Future[None] = torch.futures.Future()
        # Raising in a callback is the only way to give C++ callers, such as DDP, a failed future.
        future = ended.then(lambda _: self.wait() and self._result)
        if running := self._running():
            # Not on the queue's thread: a callback may await another collective, as PowerSGD's do.
            submit = self._maker.callbacks.submit
            running[-1].add_done_callback(lambda _: submit(lambda: ended.set_result(None)))
        else:
            ended.set_result(None)
        return future


class _StreamWork(_Work):
    def __init__(
        self, maker: StreamWorks, works: Sequence[Any], result: list[Tensor], finish: _Job | None
    ) -> None:
        super().__init__(maker.pending_of, works, result)
        self._maker = maker
        if finish and self._works:
            self._works.append(maker.follow(partial(_deliver, finish, result)))
        elif finish:
            _deliver(finish, result)

    def get_future(self) -> Any:
        """Like NCCL's, it is complete at once, and makes its users' streams wait."""
        future: Any = torch.futures.Future(devices=[self._maker.device])
        self._maker.follow(partial(future.set_result, self._result))
        return future
