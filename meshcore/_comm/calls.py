"""`Calls`: how a group's collectives and messages are checked, staged and started."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from meshcore._comm import arguments
from meshcore._comm.connections.transport import TransportConnection
from meshcore._comm.derived.lowering import Lowering
from meshcore._comm.derived.reductions import as_reduction
from meshcore._comm.staging import Staging, apart_from, scaled
from meshcore._comm.work import Work
from meshcore._diagnosis.check import Splits
from meshcore.errors import MeshError

if TYPE_CHECKING:
    from meshcore._comm.group import Group

#: "sum", "avg", "prod", "min", "max", "band", "bor", "bxor", or torch's `ReduceOp`.
ReduceOp = Any

_BARRIER = Staging()
_BARRIER.step = ("barrier",)


class Calls:
    """What `Communicator`'s methods do in eager mode. Their contracts are stated there."""

    def __init__(self, group: "Group") -> None:
        self._group = group
        self._lower = Lowering(group.connection)
        self._rank = group.connection.spec.rank
        self._ranks = group.ranks
        self._fast = group.fast_path

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return len(self._ranks)

    @property
    def backend(self) -> str:
        return self._group.backend.name

    def barrier(self, *, async_op: bool = False) -> Work | None:
        return self._collective("barrier", _BARRIER, async_op)

    def all_reduce(self, t: Tensor, op: ReduceOp = "sum", *, async_op: bool = False) -> Work | None:
        fast = self._fast
        if (
            not async_op
            and type(op) is str
            and op in fast.reductions
            and fast.run(t, fast.reductions[op], 0, 0)
        ):
            return None
        self._check(t, "t", written=True)
        (name, factor), staging = as_reduction(op, t.dtype), Staging()
        if t.numel():
            staging.step = self._lower.all_reduce(staging, staging.update(t, factor), name)
        return self._collective("all_reduce", staging, async_op, t, name)

    def reduce(
        self, t: Tensor, dst: int, op: ReduceOp = "sum", *, async_op: bool = False
    ) -> Work | None:
        dst = arguments.as_member(dst, "dst", self._ranks)
        self._check(t, "t", written=dst == self._rank)
        (name, factor), staging = as_reduction(op, t.dtype), Staging()
        if t.numel():
            own = dst == self._rank
            flat = staging.update(t, factor) if own else staging.read(scaled(t, factor)).clone()
            staging.step = self._lower.reduce(staging, flat, dst, name)
        return self._collective("reduce", staging, async_op, t, name, dst)

    def broadcast(self, t: Tensor, src: int, *, async_op: bool = False) -> Work | None:
        if not async_op and self._fast.broadcast(t, src):
            return None
        src = arguments.as_member(src, "src", self._ranks)
        self._check(t, "t", written=src != self._rank)
        staging = self._move("broadcast", t)
        if t.numel():
            flat = staging.read(t) if src == self._rank else staging.write(t)
            staging.step = self._lower.move(staging, "broadcast", flat, None, src)
        return self._collective("broadcast", staging, async_op, t, None, src)

    def all_gather(self, out: Tensor, t: Tensor, *, async_op: bool = False) -> Work | None:
        if not async_op and self._fast.all_gather(out, t):
            return None
        self._check_pair(out, t)
        arguments.check_whole(out, "out", t, "t", len(self._ranks))
        staging = self._move("all_gather", t)
        if t.numel():
            staging.step = self._lower.move(staging, "all_gather", *staging.pair(out, t))
        return self._collective("all_gather", staging, async_op, t)

    def reduce_scatter(
        self, out: Tensor, t: Tensor, op: ReduceOp = "sum", *, async_op: bool = False
    ) -> Work | None:
        self._check_pair(out, t)
        arguments.check_whole(t, "t", out, "out", len(self._ranks))
        (name, factor), staging = as_reduction(op, t.dtype), Staging()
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
        self._check_pair(out, t)
        incoming = arguments.element_counts(out, "out", out_splits, len(self._ranks))
        outgoing = arguments.element_counts(t, "t", in_splits, len(self._ranks))
        staging, group = self._move("all_to_all", t), self._group
        pair = staging.pair(out, t)
        staging.step = self._lower.move(staging, "all_to_all", *pair, incoming, outgoing)
        if group.checked:
            same = {"operation": "all_to_all", "dtype": str(t.dtype)}
            group.compare(same, Splits(incoming, outgoing))
        if incoming[self._rank] != outgoing[self._rank]:
            raise MeshError(
                f"This rank sends itself {outgoing[self._rank]} elements of t, but out has room "
                f"for {incoming[self._rank]}. Check the shapes and the splits."
            )
        started = group.start("all_to_all", staging, async_op, None, None)
        return Work(group, started) if async_op else None

    def gather(
        self, out: Tensor | None, t: Tensor, dst: int, *, async_op: bool = False
    ) -> Work | None:
        dst = arguments.as_member(dst, "dst", self._ranks)
        if dst == self._rank:
            arguments.check_whole(self._check_pair(out, t), "out", t, "t", len(self._ranks))
        else:
            out = None
            self._check(t, "t", written=False)
        staging = self._move("gather", t)
        if t.numel():
            whole, part = (None, staging.read(t)) if out is None else staging.pair(out, t)
            staging.step = self._lower.gather(staging, whole, part, dst)
        return self._collective("gather", staging, async_op, t, None, dst)

    def scatter(
        self, out: Tensor, t: Tensor | None, src: int, *, async_op: bool = False
    ) -> Work | None:
        src = arguments.as_member(src, "src", self._ranks)
        if src == self._rank:
            self._check_pair(out, t)
            assert t is not None
            arguments.check_whole(t, "t", out, "out", len(self._ranks))
        else:
            t = None
            self._check(out, "out", written=True)
        staging = self._move("scatter", out)
        if out.numel():
            part, whole = (staging.write(out), None) if t is None else staging.pair(out, t)
            staging.step = self._lower.scatter(staging, part, whole, src)
        return self._collective("scatter", staging, async_op, out, None, src)

    def send(self, t: Tensor, dst: int, *, async_op: bool = False) -> Work | None:
        dst = self._as_peer(dst, "dst")
        self._check(t, "t", written=False)
        staging = self._message("send", t, dst)
        return self._deliver(async_op, self._group.start("send", staging, async_op, dst, None))

    def recv(self, t: Tensor, src: int, *, async_op: bool = False) -> Work | None:
        src = self._as_peer(src, "src")
        self._check(t, "t", written=True)
        staging = self._message("recv", t, src)
        return self._deliver(async_op, self._group.start("recv", staging, async_op, None, src))

    def sendrecv(
        self, out: Tensor, t: Tensor, dst: int, src: int, *, async_op: bool = False
    ) -> Work | None:
        self._check_pair(out, t)
        staging, group = self._move("sendrecv", t), self._group
        if arguments.as_member(dst, "dst", self._ranks) == self._rank == src:
            group.require_sound()
            if out.numel() != t.numel():
                raise MeshError(f"out must have the {t.numel()} elements of t, got {out.numel()}.")
            target, source = staging.pair(out, t)
            staging.later(source, target.copy_)
            staging.finish()
            return self._deliver(async_op)
        dst, src = self._as_peer(dst, "dst"), self._as_peer(src, "src")
        if isinstance(group.connection, TransportConnection) or not (out.numel() and t.numel()):
            # A transport's two directions each have their own order, and so their own queue.
            sent = self._message("send", apart_from(out, t), dst)
            received = self._message("recv", out, src)
            sending = group.start("sendrecv", sent, True, dst, None)
            receiving = group.start("sendrecv", received, async_op, None, src)
            return self._deliver(async_op, receiving, sending)
        staging.step = self._lower.move(staging, "sendrecv", *staging.pair(out, t), dst, src)
        return self._deliver(async_op, group.start("sendrecv", staging, async_op, dst, src))

    def _move(self, operation: str, t: Tensor) -> Staging:
        self._lower.require_move(operation, t.dtype)
        return Staging()

    def _message(self, operation: str, t: Tensor, peer: int) -> Staging:
        staging = self._move(operation, t)
        if t.numel() or self._group.connection.compares_calls:
            pair = (None, staging.read(t)) if operation == "send" else (staging.write(t), None)
            staging.step = self._lower.move(staging, operation, *pair, peer)
        return staging

    def _deliver(self, async_op: bool, *started: Any) -> Work | None:
        """Wait for messages now, or leave that to the caller."""
        work = Work(self._group, *started)
        if async_op:
            self._group.unawaited.add(work)
            return work
        work.wait()
        return None

    def _collective(
        self,
        operation: str,
        staging: Staging,
        async_op: bool,
        part: Tensor | None = None,
        op: str | None = None,
        root: int | None = None,
    ) -> Work | None:
        """`part` is the tensor whose shape all members share."""
        group = self._group
        if group.checked:
            shape, dtype = (None, None) if part is None else (tuple(part.shape), part.dtype)
            same = {"operation": operation, "shape": shape, "dtype": dtype, "op": op, "root": root}
            group.compare({key: str(v) for key, v in same.items() if v is not None}, Splits())
        if not staging.step and group.connection.compares_calls:
            staging = _BARRIER
        started = group.start(operation, staging, async_op, None, None)
        return Work(group, started) if async_op else None

    def _check(self, t: Any, name: str, *, written: bool) -> None:
        arguments.check_tensor(t, name, self._group.connection.devices)
        if written:
            arguments.check_writable(t, name)

    def _check_pair(self, out: Any, t: Any) -> Tensor:
        arguments.check_tensor(out, "out", devices := self._group.connection.devices)
        arguments.check_writable(out, "out")
        arguments.check_tensor(t, "t", devices)
        arguments.check_alike(out, t)
        return out  # type: ignore[no-any-return]

    def _as_peer(self, rank: object, name: str) -> int:
        peer = arguments.as_member(rank, name, self._ranks)
        if peer == self._rank:
            raise MeshError(f"{name}={peer} is this rank itself. Copy the tensor instead.")
        return peer
