"""A torch `ProcessGroup` whose operations run on a meshcore communicator.

Import this module only on a torch that has `torch.distributed`.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from meshcore._torch.compat import RELEASE, c10d, read_reduce_op, uses_private_names
from meshcore._torch.native_group import assemble
from meshcore._util.threads import ThreadPool
from meshcore.backend import GroupSpec
from meshcore.errors import UnsupportedError

_c10d = c10d()


@dataclass(frozen=True)
class Served:
    """The meshcore group behind a `ProcessGroup`."""

    comm: Any
    #: The futures of a meshcore `Work` that has not been awaited.
    futures_of: Callable[[Any], list[Future[None]]]
    callbacks: ThreadPool
    set_timeout: Callable[[timedelta], None]
    shutdown: Callable[[], None]
    abort: Callable[[], None]


class _Work(_c10d.Work):  # type: ignore[name-defined,misc]
    """Some meshcore `Work`s, and what remains to do once all have ended."""

    def __init__(
        self,
        served: Served,
        works: Sequence[Any],
        result: list[Tensor],
        finish: Callable[[], object] | None = None,
    ) -> None:
        super().__init__()
        self._served = served
        self._works = [work for work in works if work is not None]
        self._result = result
        self._finish = finish
        if not self._works:
            self.wait()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self._await_end(timeout.total_seconds())
        for work in self._works:
            work.wait()
        if self._finish is not None:
            with torch.inference_mode(any(map(Tensor.is_inference, self._result))), torch.no_grad():
                self._finish()
            self._finish = None
        return True

    def _await_end(self, seconds: float) -> None:
        began = time.monotonic()
        while self._running():
            if (waited := time.monotonic() - began) >= seconds:
                raise RuntimeError(f"The operation did not end within the {seconds:g} s given.")
            time.sleep(min(waited / 8, 0.01))

    def is_completed(self) -> bool:
        return not self._running() and self.wait()

    def _running(self) -> list[Future[None]]:
        return [f for work in self._works for f in self._served.futures_of(work) if not f.done()]

    def result(self) -> list[Tensor]:
        return self._result

    def get_future(self) -> Any:
        ended: torch.futures.Future[None] = torch.futures.Future()
        # Raising in a callback is the only way to give C++ callers, such as DDP, a failed future.
        future = ended.then(lambda _: self.wait() and self._result)
        if running := self._running():
            # Not on the queue's thread: a callback may await another collective, as PowerSGD's do.
            submit = self._served.callbacks.submit
            running[-1].add_done_callback(lambda _: submit(lambda: ended.set_result(None)))
        else:
            ended.set_result(None)
        return future


def _as_list(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    """`ProcessGroup` also has forms that take a bare tensor."""
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _in_background(options: Any) -> bool:
    return bool(getattr(options, "asyncOp", True))


def _reduction(options: Any) -> Any:
    """A name where one will do, since `comm()` is quickest with that."""
    op = getattr(options, "reduceOp", "sum" if options is None else options)
    name, factor = read_reduce_op(op) or (op, None)
    return name if factor is None else op


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.detach().reshape(-1) for part in parts])


def _receiver(parts: Sequence[Tensor]) -> tuple[Tensor, Callable[[], None]]:
    """A flat buffer for `parts`, and the step that deals it out to them."""
    sizes = [part.numel() for part in parts]
    whole = parts[0].new_empty(sum(sizes))

    def deal() -> None:
        for part, piece in zip(parts, whole.split(sizes), strict=True):
            part.copy_(piece.view(part.shape))

    return whole, deal


class _Operations:
    """c10d's operations, under the names of every supported release."""

    _served: Served
    _comm: Any

    # Left out, each of these would ask C++, which would ask Python again, without end.
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_time_estimate = _supports_time_estimate = False
    supports_reconfigure = supports_window = supports_abort_hooks = False

    def barrier(self, opts: Any = None) -> _Work:
        return _Work(self._served, [self._comm.barrier(async_op=_in_background(opts))], [])

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> _Work:
        root = opts if isinstance(opts, int) else getattr(opts, "rootRank", 0)
        tensors, background = _as_list(tensors), _in_background(opts)
        works = [self._comm.broadcast(t, root, async_op=background) for t in tensors]
        return _Work(self._served, works, tensors)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> _Work:
        tensors, op, background = _as_list(tensors), _reduction(opts), _in_background(opts)
        works = [self._comm.all_reduce(t, op, async_op=background) for t in tensors]
        return _Work(self._served, works, tensors)

    def reduce(self, tensors: list[Tensor], opts: Any) -> _Work:
        op, background = _reduction(opts), _in_background(opts)
        works = [self._comm.reduce(t, opts.rootRank, op, async_op=background) for t in tensors]
        return _Work(self._served, works, tensors)

    def all_gather_single(self, out: Tensor, t: Tensor, opts: Any = None) -> _Work:
        return self.all_gather_single_coalesced([out], [t], opts)

    def all_gather_single_coalesced(
        self, outs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> _Work:
        works = [
            self._comm.all_gather(out, _flat_if_possible(t, out), async_op=_in_background(opts))
            for whole, t in zip(outs, tensors, strict=True)
            for out in [_flat_if_possible(whole, whole)]
        ]
        return _Work(self._served, works, outs)

    def allgather(self, outs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> _Work:
        (parts,), (t,) = outs, tensors
        whole, deal = _receiver(parts)
        work = self._comm.all_gather(whole, t.reshape(-1), async_op=_in_background(opts))
        return _Work(self._served, [work], parts, deal)

    def reduce_scatter_single(self, out: Tensor, t: Tensor, opts: Any = None) -> _Work:
        return self.reduce_scatter_single_coalesced([out], [t], opts)

    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> _Work:
        op, background = _reduction(opts), _in_background(opts)
        works = [
            self._comm.reduce_scatter(out, t.reshape(-1), op, async_op=background)
            for out, t in zip(outs, tensors, strict=True)
        ]
        return _Work(self._served, works, outs)

    def reduce_scatter(
        self, outs: list[Tensor], tensors: list[list[Tensor]], opts: Any = None
    ) -> _Work:
        return self.reduce_scatter_single_coalesced(outs, list(map(_joined, tensors)), opts)

    def all_to_all_single(
        self, out: Tensor, t: Tensor, out_splits: list[int], in_splits: list[int], opts: Any = None
    ) -> _Work:
        work = self._comm.all_to_all(
            out, t, out_splits or None, in_splits or None, async_op=_in_background(opts)
        )
        return _Work(self._served, [work], [out])

    def alltoall(self, outs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> _Work:
        whole, deal = _receiver(outs)
        splits = [[t.numel() for t in parts] for parts in (outs, tensors)]
        work = self._comm.all_to_all(
            whole, _joined(tensors), *splits, async_op=_in_background(opts)
        )
        return _Work(self._served, [work], outs, deal)

    def gather(self, outs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> _Work:
        parts = outs[0] if self._comm.rank == opts.rootRank else []
        whole, deal = _receiver(parts) if parts else (None, None)
        work = self._comm.gather(
            whole, tensors[0].reshape(-1), opts.rootRank, async_op=_in_background(opts)
        )
        return _Work(self._served, [work], parts, deal)

    def scatter(self, outs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> _Work:
        whole = _joined(tensors[0]) if self._comm.rank == opts.rootRank else None
        work = self._comm.scatter(outs[0], whole, opts.rootRank, async_op=_in_background(opts))
        return _Work(self._served, [work], outs)

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> _Work:
        self._refuse(tag)
        return _Work(
            self._served, [self._comm.send(t, dst, async_op=True) for t in tensors], tensors
        )

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> _Work:
        self._refuse(tag)
        return _Work(
            self._served, [self._comm.recv(t, src, async_op=True) for t in tensors], tensors
        )

    def _refuse(self, tag: int) -> None:
        if tag:
            raise UnsupportedError(
                f"{self._comm.backend!r} has no tags, as messages match in order, got tag={tag}. "
                "Leave the tag out, or give this dimension backend='gloo'."
            )

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> _Work:
        raise UnsupportedError(f"{self._comm.backend!r} cannot receive from any rank. Pass src.")

    def set_timeout(self, timeout: timedelta) -> None:
        self._served.set_timeout(timeout)

    def shutdown(self) -> None:
        self._served.shutdown()

    def abort(self) -> None:
        self._served.abort()

    def getBackendName(self) -> str:  # noqa: N802
        return str(self._comm.backend)

    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _flat_if_possible(t: Tensor, out: Tensor) -> Tensor:
    """torch asks only that sizes add up, where `comm()` also checks shapes."""
    return t.reshape(-1) if out.is_contiguous() else t


class _Backend(_Operations, torch._C._distributed_c10d.Backend):  # type: ignore[misc,unused-ignore]
    """From 2.14, c10d's `Backend` can be subclassed, and sits in an ordinary `ProcessGroup`."""

    def __init__(self, served: Served) -> None:
        torch._C._distributed_c10d.Backend.__init__(self, served.comm.rank, served.comm.size)
        self._served, self._comm = served, served.comm


class _Group(_Operations, _c10d.ProcessGroup):  # type: ignore[name-defined,misc]
    """Before 2.14, only the whole group can be written in Python."""

    def __init__(self, served: Served, device_types: Sequence[str], spec: GroupSpec) -> None:
        _c10d.ProcessGroup.__init__(self, served.comm.rank, served.comm.size)
        self._served, self._comm = served, served.comm
        self._devices = list(map(torch.device, device_types))
        self._name = spec.name
        self._description = spec.description

    @property
    def _device_types(self) -> list[torch.device]:
        return self._devices

    def _get_backend(self, device: torch.device) -> "_Group":
        return self

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description


@uses_private_names
def for_c10d(served: Served, device_types: Sequence[str], spec: GroupSpec) -> Any:
    """What a creator function given to `Backend.register_backend` must return."""
    return _Backend(served) if RELEASE >= (2, 14) else _Group(served, device_types, spec)


def process_group(served: Served, device_types: Sequence[str], spec: GroupSpec) -> Any:
    made = for_c10d(served, device_types, spec)
    if isinstance(made, _Group):
        return made
    return assemble(made, "custom", device_types, spec, bind=False)
