"""A torch `ProcessGroup` whose operations run on a meshcore communicator.

Import this module only on a torch that has `torch.distributed`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshcore._torch.compat import RELEASE, c10d, read_reduce_op, uses_private_names
from meshcore._torch.native_group import Part, assemble
from meshcore._torch.python_work import HostWorks, StreamWorks
from meshcore.backend import GroupSpec
from meshcore.errors import UnsupportedError

_c10d = c10d()


@dataclass(frozen=True)
class Served:
    """The meshcore group behind a `ProcessGroup`."""

    comm: Any
    works: HostWorks | StreamWorks
    set_timeout: Callable[[timedelta], None]
    shutdown: Callable[[], None]
    abort: Callable[[], None]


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
    _work: Callable[..., Any]

    # Left out, each of these would ask C++, which would ask Python again, without end.
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_time_estimate = _supports_time_estimate = False
    supports_reconfigure = supports_window = supports_abort_hooks = False

    def barrier(self, opts: Any = None) -> Any:
        return self._work([self._comm.barrier(async_op=_in_background(opts))], [])

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Any:
        root = opts if isinstance(opts, int) else getattr(opts, "rootRank", 0)
        tensors, background = _as_list(tensors), _in_background(opts)
        works = [self._comm.broadcast(t, root, async_op=background) for t in tensors]
        return self._work(works, tensors)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        tensors, op, background = _as_list(tensors), _reduction(opts), _in_background(opts)
        works = [self._comm.all_reduce(t, op, async_op=background) for t in tensors]
        return self._work(works, tensors)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        op, background = _reduction(opts), _in_background(opts)
        works = [self._comm.reduce(t, opts.rootRank, op, async_op=background) for t in tensors]
        return self._work(works, tensors)

    def all_gather_single(self, out: Tensor, t: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([out], [t], opts)

    def all_gather_single_coalesced(
        self, outs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Any:
        works = [
            self._comm.all_gather(out, _flat_if_possible(t, out), async_op=_in_background(opts))
            for whole, t in zip(outs, tensors, strict=True)
            for out in [_flat_if_possible(whole, whole)]
        ]
        return self._work(works, outs)

    def allgather(self, outs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> Any:
        (parts,), (t,) = outs, tensors
        whole, deal = _receiver(parts)
        work = self._comm.all_gather(whole, t.reshape(-1), async_op=_in_background(opts))
        return self._work([work], parts, deal)

    def reduce_scatter_single(self, out: Tensor, t: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([out], [t], opts)

    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Any:
        op, background = _reduction(opts), _in_background(opts)
        works = [
            self._comm.reduce_scatter(out, t.reshape(-1), op, async_op=background)
            for out, t in zip(outs, tensors, strict=True)
        ]
        return self._work(works, outs)

    def reduce_scatter(
        self, outs: list[Tensor], tensors: list[list[Tensor]], opts: Any = None
    ) -> Any:
        return self.reduce_scatter_single_coalesced(outs, list(map(_joined, tensors)), opts)

    def all_to_all_single(
        self, out: Tensor, t: Tensor, out_splits: list[int], in_splits: list[int], opts: Any = None
    ) -> Any:
        work = self._comm.all_to_all(
            out, t, out_splits or None, in_splits or None, async_op=_in_background(opts)
        )
        return self._work([work], [out])

    def alltoall(self, outs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Any:
        whole, deal = _receiver(outs)
        splits = [[t.numel() for t in parts] for parts in (outs, tensors)]
        work = self._comm.all_to_all(
            whole, _joined(tensors), *splits, async_op=_in_background(opts)
        )
        return self._work([work], outs, deal)

    def gather(self, outs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Any:
        parts = outs[0] if self._comm.rank == opts.rootRank else []
        whole, deal = _receiver(parts) if parts else (None, None)
        work = self._comm.gather(
            whole, tensors[0].reshape(-1), opts.rootRank, async_op=_in_background(opts)
        )
        return self._work([work], parts, deal)

    def scatter(self, outs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Any:
        whole = _joined(tensors[0]) if self._comm.rank == opts.rootRank else None
        work = self._comm.scatter(outs[0], whole, opts.rootRank, async_op=_in_background(opts))
        return self._work([work], outs)

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> Any:
        self._refuse(tag)
        with self._served.works.message():
            return self._work([self._comm.send(t, dst, async_op=True) for t in tensors], tensors)

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> Any:
        self._refuse(tag)
        with self._served.works.message():
            return self._work([self._comm.recv(t, src, async_op=True) for t in tensors], tensors)

    def _refuse(self, tag: int) -> None:
        if tag:
            raise UnsupportedError(
                f"{self._comm.backend!r} has no tags, as messages match in order, got tag={tag}. "
                "Leave the tag out, or give this dimension backend='gloo'."
            )

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Any:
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


_TAKE_TENSORS = [
    name
    for name in vars(_Operations)
    if name.strip("_").startswith(
        ("all", "broadcast", "reduce", "gather", "scatter", "send", "recv")
    )
]


def _by_device(
    on_device: Callable[..., Any], on_cpu: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    first: Any = next(given for given in arguments if isinstance(given, Tensor) or given)
    while not isinstance(first, Tensor):
        first = first[0]
    return (on_cpu if first.is_cpu else on_device)(*arguments, **keywords)


class _Backend(_Operations, torch._C._distributed_c10d.Backend):  # type: ignore[misc,unused-ignore]
    """From 2.14, c10d's `Backend` can be subclassed, and sits in an ordinary `ProcessGroup`."""

    def __init__(self, served: Served) -> None:
        torch._C._distributed_c10d.Backend.__init__(self, served.comm.rank, served.comm.size)
        self._served, self._comm, self._work = served, served.comm, served.works.make


class _Group(_Operations, _c10d.ProcessGroup):  # type: ignore[name-defined,misc]
    """Before 2.14, only the whole group can be written in Python."""

    def __init__(self, served: Served, device_types: Sequence[str], spec: GroupSpec) -> None:
        _c10d.ProcessGroup.__init__(self, served.comm.rank, served.comm.size)
        self._served, self._comm, self._work = served, served.comm, served.works.make
        self._devices = list(map(torch.device, device_types))
        self._name = spec.name
        self._description = spec.description

    @property
    def _device_types(self) -> list[torch.device]:
        return self._devices

    def route_cpu_tensors(self, group: Any) -> None:
        """Do by hand what c10d's dispatcher does for a group with two backends."""
        self._devices.append(torch.device("cpu"))
        for name in _TAKE_TENSORS:
            if theirs := getattr(group, name, None):
                setattr(self, name, partial(_by_device, getattr(self, name), theirs))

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


def process_group(
    served: Served, device_types: Sequence[str], spec: GroupSpec, cpu: Part | None
) -> Any:
    made = for_c10d(served, device_types, spec)
    if not isinstance(made, _Group):
        return assemble(
            [Part("custom", device_types, made), *filter(None, [cpu])], spec, bind=False
        )
    if cpu:
        made.route_cpu_tensors(assemble([cpu], spec, bind=False))
    return made
