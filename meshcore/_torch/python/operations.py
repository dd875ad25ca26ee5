"""Implements c10d's operations with the calls of a meshcore group."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshcore._torch.compat import RELEASE, c10d, read_reduce_op
from meshcore._torch.python import callers
from meshcore._torch.python.lists import check_list, copy_to_all, joined, only, split_into, widest
from meshcore._torch.python.overloads import Method, collective
from meshcore._torch.python.work import FAILURES, HostWorks, StreamWorks, add_runtime_error
from meshcore.backend import GroupSpec
from meshcore.errors import MeshError

_KINDS = c10d().ReduceOp.RedOpType.__members__
_PLAIN_OPS = [
    c10d().ReduceOp(_KINDS[name]) for name in _KINDS if name not in ("PREMUL_SUM", "UNUSED")
]
#: Reductions' names by hash. Calls are fastest with a name, and hashing is torch's fastest lookup.
_NAMES = {hash(op): read_reduce_op(op)[0] for op in _PLAIN_OPS}  # type: ignore[index]
#: DDP hands the `Work` of its `Join` context to C++, which does not keep it alive.
_join_works: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Served:
    """The meshcore group behind a `ProcessGroup`."""

    calls: Any
    works: HostWorks | StreamWorks
    set_timeout: Callable[[timedelta], None]
    with_timeout: Callable[[timedelta], AbstractContextManager[None]]
    #: Reduces tensors of this rank into a new one.
    fold: Callable[[list[Tensor], Any], Tensor]
    shutdown: Callable[[], None]
    abort: Callable[[], None]


def _reduction(opts: Any) -> Any:
    op = opts.reduceOp
    return _NAMES.get(hash(op), op)


def _flat(t: Tensor) -> Tensor:
    """torch checks only the number of elements, while meshcore also checks the shape."""
    return t if t.ndim == 1 else t.reshape(-1)


class Operations:
    """The methods of a `ProcessGroup`, under the names that each supported release uses."""

    # Without these attributes, C++ and Python would ask each other for them endlessly.
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_time_estimate = _supports_time_estimate = False
    supports_reconfigure = supports_window = supports_abort_hooks = False
    #: The meshcore group records the calls for the watchdog, so they are not recorded in c10d.
    is_transport = True

    @property
    def is_on_stream(self) -> bool:
        return isinstance(self._served.works, StreamWorks)

    def serve(self, served: Served, spec: GroupSpec) -> None:
        # On an accelerator torch would treat the group like NCCL's, and split every new group.
        self.supports_splitting = spec.device.type == "cpu"
        self._served, self._calls, self._work = served, served.calls, served.works.make
        # With this set, `batch_isend_irecv` marks the start and the end of its batch.
        self.supports_coalescing = RELEASE >= (2, 14) and self.is_on_stream
        self.with_timeout = served.with_timeout
        self._coalesced: list[Any] | None = None

    def _then(self, works: list[Any], result: list[Any], finish: Callable[[], None]) -> Any:
        """Run `finish` after the calls, whether or not a caller waits for them."""
        if any(works):
            works.append(self._served.works.follow(finish))
        else:
            finish()
        return self._work(works, result)

    @collective("Barrier")
    def barrier(self, opts: Any) -> Any:
        return self._work([self._calls.barrier(async_op=opts.asyncOp)], [])

    @collective("Broadcast", 1, short="root")
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:
        several = len(tensors) > 1
        t = tensors[opts.rootTensor if several else 0]
        works = [self._calls.broadcast(t, opts.rootRank, async_op=opts.asyncOp)]
        if several:
            return self._then(works, tensors, partial(copy_to_all, t, tensors))
        return self._work(works, tensors)

    @collective("Allreduce", 1, short="op")
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Any:
        t, op, async_op = tensors[0], _reduction(opts), opts.asyncOp
        if len(tensors) > 1:
            return self._allreduce_several(tensors, op, async_op)
        if not async_op and self._calls.fast_path.all_reduce(t, op):
            return self._work((), tensors)
        if t.is_sparse:
            return self._work([self._calls.all_reduce_sparse(t, op, async_op=async_op)], tensors)
        work = self._work([self._calls.all_reduce(t, op, async_op=async_op)], tensors)
        if async_op and t.numel() == 1 and (model := callers.joinable()) is not None:
            _join_works[model] = work
        return work

    def _allreduce_several(self, tensors: list[Tensor], op: Any, async_op: bool) -> Any:
        """As on Gloo, each tensor counts as if it came from a separate member."""
        total = self._served.fold(tensors, op)
        reduce = self._calls.all_reduce_sparse if total.is_sparse else self._calls.all_reduce
        works = [reduce(total, op, async_op=async_op)]
        return self._then(works, tensors, partial(copy_to_all, total, tensors))

    @collective("AllreduceCoalesced", 1)
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Any:
        op, async_op = _reduction(opts), opts.asyncOp
        return self._work(
            [self._calls.all_reduce(t, op, async_op=async_op) for t in tensors], tensors
        )

    @collective("Reduce", 1, short="root op")
    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        work = self._calls.reduce(
            only(tensors), opts.rootRank, _reduction(opts), async_op=opts.asyncOp
        )
        return self._work([work], tensors)

    @collective("Allgather", 0, 0)
    def all_gather_single(self, out: Tensor, t: Tensor, opts: Any) -> Any:
        work = self._work([self._all_gather(out, t, opts.asyncOp)], [out])
        work.present = self._by_member
        return work

    @collective("Allgather", 1, 1)
    def all_gather_single_coalesced(
        self, outs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Any:
        pairs = zip(outs, tensors, strict=True)
        work = self._work([self._all_gather(*pair, opts.asyncOp) for pair in pairs], outs)
        work.present = partial(self._by_member, nested=True)
        return work

    def _by_member(self, outs: list[Tensor], nested: bool = False) -> list[Any]:
        """Gloo returns a gather's result as one part for each member, and NCCL as one tensor."""
        if not outs[0].is_cpu:
            return outs
        rows = zip(*(out.detach().tensor_split(self._calls.size) for out in outs), strict=True)
        return [list(row) if nested else row[0] for row in rows]

    def _all_gather(self, out: Tensor, t: Tensor, async_op: bool) -> Any:
        if out.ndim != 1 and out.shape[1:] != t.shape[1:] and out.is_contiguous():
            out = out.view(-1)
        return self._calls.all_gather(out, t, async_op=async_op)

    @collective("Allgather", 2, 1)
    def allgather(self, outs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Any:
        """Parts may differ in size, as on NCCL."""
        size, rank, width = self._calls.size, self._calls.rank, widest(outs[0])
        for parts in outs:
            check_list(parts, size * len(tensors), tensors[0], rank * len(tensors))
        own = joined(tensors, width)
        whole = own.new_empty(size * len(own))
        works = [self._calls.all_gather(whole, own, async_op=opts.asyncOp)]

        def finish() -> None:
            for parts in outs:
                split_into(whole, parts, width)

        return self._then(works, [part for parts in outs for part in parts], finish)

    @collective("Allgather", 2, 1)
    def allgather_coalesced(
        self, outs: list[list[Tensor]], tensors: list[Tensor], opts: Any
    ) -> Any:
        """`outs` has a list for each member."""
        for copies, t in zip(zip(*outs, strict=True), tensors, strict=True):
            check_list(copies, self._calls.size, t)
        own, parts = joined(tensors), [part for parts in outs for part in parts]
        whole = own.new_empty(self._calls.size * len(own))
        works = [self._calls.all_gather(whole, own, async_op=opts.asyncOp)]
        return self._then(works, outs, partial(split_into, whole, parts))

    @collective("ReduceScatter", 0, 0)
    def reduce_scatter_single(self, out: Tensor, t: Tensor, opts: Any) -> Any:
        work = self._calls.reduce_scatter(out, _flat(t), _reduction(opts), async_op=opts.asyncOp)
        return self._work([work], [out])

    @collective("ReduceScatter", 1, 1)
    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Any:
        op, async_op = _reduction(opts), opts.asyncOp
        works = [
            self._calls.reduce_scatter(out, _flat(t), op, async_op=async_op)
            for out, t in zip(outs, tensors, strict=True)
        ]
        return self._work(works, outs)

    @collective("ReduceScatter", 1, 2, short="op")
    def reduce_scatter(self, outs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Any:
        """Parts may differ in size, as on NCCL."""
        out, parts = only(outs), only(tensors)
        check_list(parts, self._calls.size, out, self._calls.rank)
        width = widest(parts)
        own = out if out.numel() == width else out.new_empty(width)
        whole, op = joined(parts, width), _reduction(opts)
        works = [self._calls.reduce_scatter(own, whole, op, async_op=opts.asyncOp)]
        if own is out:
            return self._work(works, outs)
        return self._then(works, outs, partial(split_into, own, outs))

    @collective("AllToAll", 0, 0, 0, 0)
    def all_to_all_single(
        self, out: Tensor, t: Tensor, out_splits: list[int], in_splits: list[int], opts: Any
    ) -> Any:
        splits = out_splits or None, in_splits or None
        return self._work([self._calls.all_to_all(out, t, *splits, async_op=opts.asyncOp)], [out])

    @collective("AllToAll", 1, 1)
    def alltoall(self, outs: list[Tensor], tensors: list[Tensor], opts: Any) -> Any:
        splits = [[t.numel() for t in parts] for parts in (outs, tensors)]
        whole = outs[0].new_empty(sum(splits[0]))
        works = [self._calls.all_to_all(whole, joined(tensors), *splits, async_op=opts.asyncOp)]
        return self._then(works, outs, partial(split_into, whole, outs))

    @collective("Gather", 2, 1, short="root")
    def gather(self, outs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Any:
        t, root, size = only(tensors), opts.rootRank, self._calls.size
        if self._calls.rank != root:
            return self._work([self._calls.gather(None, t, root, async_op=opts.asyncOp)], [])
        parts = only(outs)
        check_list(parts, size, t)
        whole = t.new_empty(size * t.numel())
        works = [self._calls.gather(whole, t, root, async_op=opts.asyncOp)]
        return self._then(works, parts, partial(split_into, whole, parts))

    @collective("Gather", 0, 0)
    def gather_single(self, out: Tensor, t: Tensor, opts: Any) -> Any:
        whole = out.view(-1) if out.is_contiguous() else out
        return self._work(
            [self._calls.gather(whole, t, opts.rootRank, async_op=opts.asyncOp)], [out]
        )

    @collective("Scatter", 1, 2, short="root")
    def scatter(self, outs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Any:
        out, root, whole = only(outs), opts.rootRank, None
        if self._calls.rank == root:
            check_list(only(tensors), self._calls.size, out)
            whole = joined(tensors[0])
        return self._work([self._calls.scatter(out, whole, root, async_op=opts.asyncOp)], outs)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Any:  # noqa: N803
        return self._message(self._calls.messages.send, tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int = 0) -> Any:  # noqa: N803
        messages = self._calls.messages
        start = messages.recv_from_any if srcRank is None else messages.recv
        work = self._message(start, tensors, srcRank, tag)
        pending = self._served.works.pending_of(work.works[0])
        work.receive = pending[0] if pending else None
        return work

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Any:
        return Operations.recv(self, tensors, None, tag)

    def _message(self, start: Method, tensors: list[Tensor], peer: int | None, tag: int) -> Any:
        if not 0 <= tag < 2**31:
            raise MeshError(f"tag must be from 0 to {2**31 - 1}, got {tag}.")
        try:
            with self._served.works.message(self._coalesced is not None):
                return self._work([start(only(tensors), peer, async_op=True, tag=tag)], tensors)
        except FAILURES as failure:
            add_runtime_error(failure)
            raise

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """From C++, the timeout comes inside `BarrierOptions`, where a negative one is unset."""
        timeout = getattr(timeout, "timeout", timeout)
        is_set = timeout is not None and timeout >= timedelta(0)
        seconds = timeout.total_seconds() if is_set else None
        try:
            self._calls.messages.monitored_barrier(seconds)
        except FAILURES as failure:
            add_runtime_error(failure)
            raise

    def _start_coalescing(self, device: torch.device | None = None) -> None:
        coalesced = self._coalesced = []

        def make(works: Sequence[Any], result: list[Tensor]) -> Any:
            coalesced.extend(works)
            return self._served.works.make(works, result)

        self._work = make

    def _end_coalescing(self, device: torch.device | None = None) -> Any:
        works = self._coalesced or []
        self._coalesced, self._work = None, self._served.works.make
        return self._then(works, [], lambda: None)  # On a stream, this starts the messages.

    def _get_sequence_number_for_group(self) -> int:
        return int(self._calls.collectives)

    def set_timeout(self, timeout: timedelta) -> None:
        self._served.set_timeout(timeout)

    def shutdown(self) -> None:
        self._served.shutdown()

    def abort(self) -> None:
        self._served.abort()

    def getBackendName(self) -> str:  # noqa: N802
        return str(self._calls.backend)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
    allreduce_sparse = allreduce
    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing
