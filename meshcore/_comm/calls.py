"""`Calls`: how a group's collectives are checked, staged and started."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

from meshcore._comm import arguments
from meshcore._comm.fast_path import FastPath
from meshcore._comm.reductions import as_reduction
from meshcore._comm.staging import Staging, scaled
from meshcore._comm.state import GroupState
from meshcore._comm.work import Work
from meshcore.errors import MeshError

if TYPE_CHECKING:
    from meshcore._comm.lowering import Lowering
    from meshcore._comm.messages import Messages

#: "sum", "avg", "prod", "min", "max", "band", "bor", "bxor", or torch's `ReduceOp`.
ReduceOp = Any

_BARRIER = Staging()
_BARRIER.step = ("barrier",)


class Calls:
    """Implements the methods of `Communicator`, which documents them, in eager mode.

    Each tries the fast path first. The general path, and messages, are imported on first use.
    """

    def __init__(self, group: GroupState, fast_path: FastPath) -> None:
        self.group, self.fast_path = group, fast_path
        self.rank, self.size = group.connection.spec.rank, len(group.ranks)
        self._ranks = group.ranks

    @cached_property
    def _lower(self) -> "Lowering":
        from meshcore._comm.lowering import Lowering

        return Lowering(self.group.connection)

    @cached_property
    def _messages(self) -> "Messages":
        from meshcore._comm.messages import Messages

        return Messages(self.group, self.fast_path, self._lower)

    def barrier(self, *, async_op: bool = False) -> Work | None:
        return self._collective("barrier", _BARRIER, async_op)

    def all_reduce(self, t: Tensor, op: ReduceOp = "sum", *, async_op: bool = False) -> Work | None:
        fast = self.fast_path
        if not async_op and fast.all_reduce(t, op):
            return None
        if (staging := fast.stage("all_reduce", op, t, op)) is not None:
            return self._start("all_reduce", staging, async_op)
        self._check(t, "t", written=True)
        name, factor = as_reduction(op, t.dtype)
        staging = Staging()
        if t.numel():
            staging.step = self._lower.all_reduce(staging, staging.update(t, factor), name)
        return self._collective("all_reduce", staging, async_op, t, name)

    def reduce(
        self, t: Tensor, dst: int, op: ReduceOp = "sum", *, async_op: bool = False
    ) -> Work | None:
        dst = arguments.as_member(dst, "dst", self._ranks)
        if (staging := self.fast_path.stage("reduce", op, t, dst, op)) is not None:
            if dst != self.rank:
                staging.step = ("reduce", staging.step[1].clone(), dst, op)
            return self._start("reduce", staging, async_op)
        self._check(t, "t", written=dst == self.rank)
        name, factor = as_reduction(op, t.dtype)
        staging = Staging()
        if t.numel():
            if dst == self.rank:
                flat = staging.update(t, factor)
            else:
                flat = staging.read(scaled(t, factor)).clone()
            staging.step = self._lower.reduce(staging, flat, dst, name)
        return self._collective("reduce", staging, async_op, t, name, dst)

    def broadcast(self, t: Tensor, src: int, *, async_op: bool = False) -> Work | None:
        if not async_op and self.fast_path.broadcast(t, src):
            return None
        src = arguments.as_member(src, "src", self._ranks)
        if (staging := self.fast_path.stage("broadcast", None, t, src)) is not None:
            return self._start("broadcast", staging, async_op)
        self._check(t, "t", written=src != self.rank)
        staging = self._new_staging("broadcast", t)
        if t.numel():
            flat = staging.read(t) if src == self.rank else staging.write(t)
            staging.step = self._lower.move(staging, "broadcast", flat, None, src)
        return self._collective("broadcast", staging, async_op, t, None, src)

    def all_gather(self, out: Tensor, t: Tensor, *, async_op: bool = False) -> Work | None:
        if not async_op and self.fast_path.all_gather(out, t):
            return None
        if (staging := self.fast_path.stage_pair("all_gather", None, out, t)) is not None:
            return self._start("all_gather", staging, async_op)
        self._check_pair(out, t)
        arguments.check_whole(out, "out", t, "t", self.size)
        staging = self._new_staging("all_gather", t)
        if t.numel():
            staging.step = self._lower.move(staging, "all_gather", *staging.pair(out, t))
        return self._collective("all_gather", staging, async_op, t)

    def reduce_scatter(
        self, out: Tensor, t: Tensor, op: ReduceOp = "sum", *, async_op: bool = False
    ) -> Work | None:
        if not async_op and self.fast_path.reduce_scatter(out, t, op):
            return None
        if (staging := self.fast_path.stage_pair("reduce_scatter", op, out, t, op)) is not None:
            return self._start("reduce_scatter", staging, async_op)
        self._check_pair(out, t)
        arguments.check_whole(t, "t", out, "out", self.size)
        name, factor = as_reduction(op, t.dtype)
        staging = Staging()
        if t.numel():
            pair = staging.pair(out, scaled(t, factor))
            staging.step = self._lower.reduce_scatter(staging, *pair, name)
        return self._collective("reduce_scatter", staging, async_op, out, name)

    def all_to_all(
        self,
        out: Tensor,
        t: Tensor,
        out_splits: Sequence[int] | None = None,
        in_splits: Sequence[int] | None = None,
        *,
        async_op: bool = False,
    ) -> Work | None:
        staging = self.fast_path.stage_exchange("all_to_all", None, out, t)
        if staging is None:
            self._check_pair(out, t)
        incoming = arguments.element_counts(out, "out", out_splits, self.size)
        outgoing = arguments.element_counts(t, "t", in_splits, self.size)
        if staging is None:
            staging = self._new_staging("all_to_all", t)
            pair = staging.pair(out, t)
            staging.step = self._lower.move(staging, "all_to_all", *pair, incoming, outgoing)
        else:
            staging.step += (incoming, outgoing)
        if self.group.checked:
            fields = {"operation": "all_to_all", "dtype": str(t.dtype)}
            self.group.compare(fields, incoming, outgoing)
        if incoming[self.rank] != outgoing[self.rank]:
            raise MeshError(
                f"This rank sends itself {outgoing[self.rank]} elements of t, but out has room "
                f"for {incoming[self.rank]}. Check the shapes and the splits."
            )
        return self._start("all_to_all", staging, async_op)

    def gather(
        self, out: Tensor | None, t: Tensor, dst: int, *, async_op: bool = False
    ) -> Work | None:
        dst = arguments.as_member(dst, "dst", self._ranks)
        if dst == self.rank:
            staging = self.fast_path.stage_pair("gather", None, out, t, dst)
        elif (staging := self.fast_path.stage("gather", None, t)) is not None:
            staging.step = ("gather", None, staging.step[1], dst)
        if staging is not None:
            return self._start("gather", staging, async_op)
        if dst == self.rank:
            arguments.check_whole(self._check_pair(out, t), "out", t, "t", self.size)
        else:
            out = None
            self._check(t, "t", written=False)
        staging = self._new_staging("gather", t)
        if t.numel():
            whole, part = (None, staging.read(t)) if out is None else staging.pair(out, t)
            staging.step = self._lower.gather(staging, whole, part, dst)
        return self._collective("gather", staging, async_op, t, None, dst)

    def scatter(
        self, out: Tensor, t: Tensor | None, src: int, *, async_op: bool = False
    ) -> Work | None:
        src = arguments.as_member(src, "src", self._ranks)
        if src == self.rank:
            staging = self.fast_path.stage_pair("scatter", None, out, t, src)
        else:
            staging = self.fast_path.stage("scatter", None, out, None, src)
        if staging is not None:
            return self._start("scatter", staging, async_op)
        if src == self.rank:
            self._check_pair(out, t)
            assert t is not None
            arguments.check_whole(t, "t", out, "out", self.size)
        else:
            t = None
            self._check(out, "out", written=True)
        staging = self._new_staging("scatter", out)
        if out.numel():
            part, whole = (staging.write(out), None) if t is None else staging.pair(out, t)
            staging.step = self._lower.scatter(staging, part, whole, src)
        return self._collective("scatter", staging, async_op, out, None, src)

    def send(self, t: Tensor, dst: int, *, async_op: bool = False) -> Work | None:
        return self._messages.send(t, dst, async_op=async_op)

    def recv(self, t: Tensor, src: int, *, async_op: bool = False) -> Work | None:
        return self._messages.recv(t, src, async_op=async_op)

    def sendrecv(
        self, out: Tensor, t: Tensor, dst: int, src: int, *, async_op: bool = False
    ) -> Work | None:
        self._check_pair(out, t)
        return self._messages.sendrecv(out, t, dst, src, async_op=async_op)

    def _new_staging(self, operation: str, t: Tensor) -> Staging:
        """For an operation that only moves data. Raises if the backend cannot do it."""
        self._lower.require_move(operation, t.dtype)
        return Staging()

    def _collective(
        self,
        operation: str,
        staging: Staging,
        async_op: bool,
        part: Tensor | None = None,
        op: str | None = None,
        root: int | None = None,
    ) -> Work | None:
        """Start a collective. `part` is the tensor whose shape must be the same on all members."""
        group = self.group
        if group.checked:
            shape, dtype = (None, None) if part is None else (tuple(part.shape), part.dtype)
            fields = {
                "operation": operation,
                "shape": shape,
                "dtype": dtype,
                "op": op,
                "root": root,
            }
            group.compare({key: str(v) for key, v in fields.items() if v is not None})
        if not staging.step and group.connection.compares_calls:
            staging = _BARRIER
        return self._start(operation, staging, async_op)

    def _start(self, operation: str, staging: Staging, async_op: bool) -> Work | None:
        started = self.group.start(operation, staging, async_op, None, None)
        return Work(self.group, started) if async_op else None

    def _check(self, t: Any, name: str, *, written: bool) -> None:
        arguments.check_tensor(t, name, self.group.connection.devices)
        if written:
            arguments.check_writable(t, name)

    def _check_pair(self, out: Any, t: Any) -> Tensor:
        devices = self.group.connection.devices
        arguments.check_tensor(out, "out", devices)
        arguments.check_writable(out, "out")
        arguments.check_tensor(t, "t", devices)
        arguments.check_alike(out, t)
        return out  # type: ignore[no-any-return]
