"""`Calls`: how a group's collectives are checked, staged and started."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from meshcore._comm import arguments
from meshcore._comm.derived.lowering import Lowering
from meshcore._comm.derived.reductions import as_reduction
from meshcore._comm.derived.sparse import SparseSum
from meshcore._comm.messages import Messages
from meshcore._comm.staging import Staging, scaled
from meshcore._comm.work import Work
from meshcore._diagnosis.check import Splits
from meshcore.errors import MeshError, UnsupportedError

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
        self._ranks = group.ranks
        self._fast = group.fast_path
        self.rank, self.size = group.connection.spec.rank, len(group.ranks)
        self.backend = group.backend.name
        messages = Messages(group, self._lower, self._check_pair)
        self.send, self.recv, self.sendrecv = messages.send, messages.recv, messages.sendrecv
        self.monitored_barrier = messages.monitored_barrier

    @property
    def collectives(self) -> int:
        return self._group.collectives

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
        if (staging := fast.stage("all_reduce", op, t, op)) is not None:
            return self._start("all_reduce", staging, async_op)
        self._check(t, "t", written=True)
        (name, factor), staging = as_reduction(op, t.dtype), Staging()
        if t.numel():
            staging.step = self._lower.all_reduce(staging, staging.update(t, factor), name)
        return self._collective("all_reduce", staging, async_op, t, name)

    def all_reduce_sparse(self, t: Tensor, op: ReduceOp, *, async_op: bool = False) -> Work | None:
        """Only torch's calls come here."""
        if as_reduction(op, t.dtype) != ("sum", None):
            raise UnsupportedError(f"Sparse tensors can only be summed, got {op!r}.")
        arguments.check_tensor(t._values(), "t", self._group.connection.devices)
        return self._collective("all_reduce", SparseSum(t, self.size), async_op)

    def reduce(
        self, t: Tensor, dst: int, op: ReduceOp = "sum", *, async_op: bool = False
    ) -> Work | None:
        dst = arguments.as_member(dst, "dst", self._ranks)
        if (staging := self._fast.stage("reduce", op, t, dst, op)) is not None:
            if dst != self.rank:
                staging.step = ("reduce", staging.step[1].clone(), dst, op)
            return self._start("reduce", staging, async_op)
        self._check(t, "t", written=dst == self.rank)
        (name, factor), staging = as_reduction(op, t.dtype), Staging()
        if t.numel():
            own = dst == self.rank
            flat = staging.update(t, factor) if own else staging.read(scaled(t, factor)).clone()
            staging.step = self._lower.reduce(staging, flat, dst, name)
        return self._collective("reduce", staging, async_op, t, name, dst)

    def broadcast(self, t: Tensor, src: int, *, async_op: bool = False) -> Work | None:
        if not async_op and self._fast.broadcast(t, src):
            return None
        src = arguments.as_member(src, "src", self._ranks)
        if (staging := self._fast.stage("broadcast", None, t, src)) is not None:
            return self._start("broadcast", staging, async_op)
        self._check(t, "t", written=src != self.rank)
        staging = self._move("broadcast", t)
        if t.numel():
            flat = staging.read(t) if src == self.rank else staging.write(t)
            staging.step = self._lower.move(staging, "broadcast", flat, None, src)
        return self._collective("broadcast", staging, async_op, t, None, src)

    def all_gather(self, out: Tensor, t: Tensor, *, async_op: bool = False) -> Work | None:
        if not async_op and self._fast.all_gather(out, t):
            return None
        if (staging := self._fast.stage_pair("all_gather", None, out, t)) is not None:
            return self._start("all_gather", staging, async_op)
        self._check_pair(out, t)
        arguments.check_whole(out, "out", t, "t", self.size)
        staging = self._move("all_gather", t)
        if t.numel():
            staging.step = self._lower.move(staging, "all_gather", *staging.pair(out, t))
        return self._collective("all_gather", staging, async_op, t)

    def reduce_scatter(
        self, out: Tensor, t: Tensor, op: ReduceOp = "sum", *, async_op: bool = False
    ) -> Work | None:
        if not async_op and self._fast.reduce_scatter(out, t, op):
            return None
        if (staging := self._fast.stage_pair("reduce_scatter", op, out, t, op)) is not None:
            return self._start("reduce_scatter", staging, async_op)
        self._check_pair(out, t)
        arguments.check_whole(t, "t", out, "out", self.size)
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
        plain = self._fast.stage_exchange("all_to_all", None, out, t)
        if plain is None:
            self._check_pair(out, t)
        incoming = arguments.element_counts(out, "out", out_splits, self.size)
        outgoing = arguments.element_counts(t, "t", in_splits, self.size)
        if (staging := plain) is None:
            staging = self._move("all_to_all", t)
            pair = staging.pair(out, t)
            staging.step = self._lower.move(staging, "all_to_all", *pair, incoming, outgoing)
        else:
            staging.step += (incoming, outgoing)
        if self._group.checked:
            same = {"operation": "all_to_all", "dtype": str(t.dtype)}
            self._group.compare(same, Splits(incoming, outgoing))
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
            staging = self._fast.stage_pair("gather", None, out, t, dst)
        elif (staging := self._fast.stage("gather", None, t)) is not None:
            staging.step = ("gather", None, staging.step[1], dst)
        if staging is not None:
            return self._start("gather", staging, async_op)
        if dst == self.rank:
            arguments.check_whole(self._check_pair(out, t), "out", t, "t", self.size)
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
        if src == self.rank:
            staging = self._fast.stage_pair("scatter", None, out, t, src)
        else:
            staging = self._fast.stage("scatter", None, out, None, src)
        if staging is not None:
            return self._start("scatter", staging, async_op)
        if src == self.rank:
            self._check_pair(out, t)
            assert t is not None
            arguments.check_whole(t, "t", out, "out", self.size)
        else:
            t = None
            self._check(out, "out", written=True)
        staging = self._move("scatter", out)
        if out.numel():
            part, whole = (staging.write(out), None) if t is None else staging.pair(out, t)
            staging.step = self._lower.scatter(staging, part, whole, src)
        return self._collective("scatter", staging, async_op, out, None, src)

    def _move(self, operation: str, t: Tensor) -> Staging:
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
        """`part` is the tensor whose shape all members share."""
        group = self._group
        if group.checked:
            shape, dtype = (None, None) if part is None else (tuple(part.shape), part.dtype)
            same = {"operation": operation, "shape": shape, "dtype": dtype, "op": op, "root": root}
            group.compare({key: str(v) for key, v in same.items() if v is not None}, Splits())
        if not staging.step and group.connection.compares_calls:
            staging = _BARRIER
        return self._start(operation, staging, async_op)

    def _start(self, operation: str, staging: Staging, async_op: bool) -> Work | None:
        started = self._group.start(operation, staging, async_op, None, None)
        return Work(self._group, started) if async_op else None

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
