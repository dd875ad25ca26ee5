"""`Communicator`: the collectives, with one meaning on every backend."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from meshcore._comm import arguments
from meshcore._comm.channel import Channel, Work
from meshcore._comm.connection import Job
from meshcore._comm.lowering import Lowering
from meshcore._comm.reductions import as_reduction
from meshcore._comm.shortcuts import Shortcuts
from meshcore._comm.staging import Staging, apart_from
from meshcore._comm.transport import TransportConnection
from meshcore.errors import MeshError

#: "sum", "avg", "prod", "min", "max", "band", "bor", "bxor", or torch's `ReduceOp`.
ReduceOp = Any


def _nothing(staging: Staging) -> None:
    """The job for empty tensors."""


class Communicator:
    """The collectives of one group. Get it from `DeviceMesh.comm`, and use it from one thread.

    Every member must make the same collective calls in the same order. `src` and `dst` are ranks
    in the group. Tensors may be strided or empty, and only outputs are changed. With
    `async_op=True` a call returns a `Work`. Gradients do not flow through these calls.
    """

    __module__ = "meshcore"

    def __init__(self, channel: Channel, *, checked: bool = False) -> None:
        backend, spec = channel.connection.backend, channel.connection.spec
        self._channel = channel
        self._lower = Lowering(channel.connection)
        self._checked = checked and spec.size > 1
        self._rank = spec.rank
        self._ranks = spec.ranks
        self._devices: set[torch.device] | None = None
        if "meta" not in backend.device_types:
            on_cpu = [torch.device("cpu")] if "cpu" in backend.device_types else []
            self._devices = {spec.device, *on_cpu}
        self._shortcuts = Shortcuts(channel, self._devices)
        self._quick_all_reduce = self._shortcuts.all_reduce

    @property
    def rank(self) -> int:
        """This process's rank in the group, which is its coordinate in the mesh."""
        return self._rank

    @property
    def size(self) -> int:
        return len(self._ranks)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' global ranks, in group order."""
        return self._ranks

    @property
    def backend(self) -> str:
        return self._channel.connection.backend.name

    @property
    def timeout(self) -> timedelta:
        return self._channel.connection.timeout

    def __repr__(self) -> str:
        return f"<Communicator of {self._channel.ledger.describe()} on {self.backend!r}>"

    def __deepcopy__(self, memo: object) -> "Communicator":
        return self

    def __reduce__(self) -> Any:
        raise MeshError("A communicator holds live connections. Pickle the mesh's layout instead.")

    def barrier(self, *, async_op: bool = False) -> Work | None:
        """Wait until every member has called it."""
        return self._collective("barrier", self._barrier, async_op)

    def all_reduce(self, t: Tensor, op: ReduceOp = "sum", *, async_op: bool = False) -> Work | None:
        """Reduce `t` in place. Every member gets the same bits."""
        if not (async_op or self._checked) and self._quick_all_reduce(t, op):
            return None
        self._check(t, "t", written=True)
        name, factor = as_reduction(op, t.dtype)

        def job(staging: Staging) -> Any:
            flat = staging.update(t)
            scaled = flat if factor is None else flat.mul_(factor)
            return self._lower.all_reduce(staging, scaled, name)

        return self._collective("all_reduce", job, async_op, t, name)

    def reduce(
        self, t: Tensor, dst: int, op: ReduceOp = "sum", *, async_op: bool = False
    ) -> Work | None:
        """Reduce into `t` on `dst`. The other members' `t` is unchanged."""
        dst = arguments.as_member(dst, "dst", self._ranks)
        self._check(t, "t", written=dst == self._rank)
        name, factor = as_reduction(op, t.dtype)

        def job(staging: Staging) -> Any:
            flat = staging.update(t) if dst == self._rank else staging.read(t).clone()
            scaled = flat if factor is None else flat.mul_(factor)
            return self._lower.reduce(staging, scaled, dst, name)

        return self._collective("reduce", job, async_op, t, name, dst)

    def broadcast(self, t: Tensor, src: int, *, async_op: bool = False) -> Work | None:
        """Copy `t` from `src` into every other member's `t`."""
        if not (async_op or self._checked) and self._shortcuts.broadcast(t, src):
            return None
        src = arguments.as_member(src, "src", self._ranks)
        self._check(t, "t", written=src != self._rank)
        self._lower.require_move("broadcast", t.dtype)

        def job(staging: Staging) -> Any:
            flat = staging.read(t) if src == self._rank else staging.write(t)
            return self._lower.move(staging, "broadcast", flat, None, src)

        return self._collective("broadcast", job, async_op, t, None, src)

    def all_gather(self, out: Tensor, t: Tensor, *, async_op: bool = False) -> Work | None:
        """Put every member's `t` into `out`: stacked, or concatenated along dimension 0."""
        if not (async_op or self._checked) and self._shortcuts.all_gather(out, t):
            return None
        self._check_pair(out, t)
        arguments.check_whole(out, "out", t, "t", len(self._ranks))
        self._lower.require_move("all_gather", t.dtype)

        def job(staging: Staging) -> Any:
            return self._lower.move(staging, "all_gather", *staging.pair(out, t))

        return self._collective("all_gather", job, async_op, t)

    def reduce_scatter(
        self, out: Tensor, t: Tensor, op: ReduceOp = "sum", *, async_op: bool = False
    ) -> Work | None:
        """Reduce `t`, and put this member's part in `out`. Shapes mirror `all_gather`."""
        self._check_pair(out, t)
        arguments.check_whole(t, "t", out, "out", len(self._ranks))
        name, factor = as_reduction(op, t.dtype)

        def job(staging: Staging) -> Any:
            scaled = t if factor is None else t.detach() * factor
            return self._lower.reduce_scatter(staging, *staging.pair(out, scaled), name)

        return self._collective("reduce_scatter", job, async_op, out, name)

    def all_to_all(
        self,
        out: Tensor,
        t: Tensor,
        out_splits: Sequence[int] | None = None,
        in_splits: Sequence[int] | None = None,
        *,
        async_op: bool = False,
    ) -> Work | None:
        """Send member i the i-th run of rows of `t`, and put what it sends in that run of `out`.

        The splits count rows; without them the runs are equal.
        """
        self._check_pair(out, t)
        incoming = arguments.element_counts(out, "out", out_splits, len(self._ranks))
        outgoing = arguments.element_counts(t, "t", in_splits, len(self._ranks))
        self._lower.require_move("all_to_all", t.dtype)
        if self._checked:
            self._compare({"operation": "all_to_all", "dtype": t.dtype}, [incoming, outgoing])
        if incoming[self._rank] != outgoing[self._rank]:
            raise MeshError(
                f"This rank sends itself {outgoing[self._rank]} elements of t, but out has room "
                f"for {incoming[self._rank]}. Check the shapes and the splits."
            )

        def job(staging: Staging) -> Any:
            pair = staging.pair(out, t)
            return self._lower.move(staging, "all_to_all", *pair, incoming, outgoing)

        return self._channel.collective("all_to_all", job, async_op)

    def gather(
        self, out: Tensor | None, t: Tensor, dst: int, *, async_op: bool = False
    ) -> Work | None:
        """As `all_gather`, on `dst` alone. Elsewhere `out` is ignored, and may be None."""
        dst = arguments.as_member(dst, "dst", self._ranks)
        if dst == self._rank:
            arguments.check_whole(self._check_pair(out, t), "out", t, "t", len(self._ranks))
        else:
            out = None
            self._check(t, "t", written=False)
        self._lower.require_move("gather", t.dtype)

        def job(staging: Staging) -> Any:
            whole, part = (None, staging.read(t)) if out is None else staging.pair(out, t)
            return self._lower.gather(staging, whole, part, dst)

        return self._collective("gather", job, async_op, t, None, dst)

    def scatter(
        self, out: Tensor, t: Tensor | None, src: int, *, async_op: bool = False
    ) -> Work | None:
        """Put this member's part of `src`'s `t` in `out`. Elsewhere `t` may be None."""
        src = arguments.as_member(src, "src", self._ranks)
        if src == self._rank:
            self._check_pair(out, t)
            assert t is not None
            arguments.check_whole(t, "t", out, "out", len(self._ranks))
        else:
            t = None
            self._check(out, "out", written=True)
        self._lower.require_move("scatter", out.dtype)

        def job(staging: Staging) -> Any:
            part, whole = (staging.write(out), None) if t is None else staging.pair(out, t)
            return self._lower.scatter(staging, part, whole, src)

        return self._collective("scatter", job, async_op, out, None, src)

    def send(self, t: Tensor, dst: int, *, async_op: bool = False) -> Work | None:
        """Send to `dst`. It may wait until `dst` receives. Messages match in order."""
        dst = self._as_peer(dst, "dst")
        self._check(t, "t", written=False)
        self._lower.require_move("send", t.dtype)
        return self._channel.conclude(async_op, self._send("send", t, dst, async_op))

    def recv(self, t: Tensor, src: int, *, async_op: bool = False) -> Work | None:
        """Fill `t` with the oldest message from `src`, which must have its size."""
        src = self._as_peer(src, "src")
        self._check(t, "t", written=True)
        self._lower.require_move("recv", t.dtype)
        return self._channel.conclude(async_op, self._recv("recv", t, src, async_op))

    def sendrecv(
        self, out: Tensor, t: Tensor, dst: int, src: int, *, async_op: bool = False
    ) -> Work | None:
        """Send `t` to `dst` while receiving `out` from `src`. It is safe in a ring."""
        self._check_pair(out, t)
        self._lower.require_move("sendrecv", t.dtype)
        channel = self._channel
        if arguments.as_member(dst, "dst", self._ranks) == self._rank == src:
            return self._keep(out, t, async_op)
        dst, src = self._as_peer(dst, "dst"), self._as_peer(src, "src")
        if isinstance(channel.connection, TransportConnection) or not (out.numel() and t.numel()):
            # A transport's two directions each have their own order, and so their own lane.
            sending = self._send("sendrecv", apart_from(out, t), dst, True)
            return channel.conclude(async_op, self._recv("sendrecv", out, src, async_op), sending)

        def job(staging: Staging) -> Any:
            return self._lower.move(staging, "sendrecv", *staging.pair(out, t), dst, src)

        return channel.conclude(async_op, channel.message("sendrecv", job, dst, src, async_op))

    def _send(self, operation: str, t: Tensor, dst: int, async_op: bool) -> Any:
        def job(staging: Staging) -> Any:
            return self._lower.move(staging, "send", None, staging.read(t), dst)

        return self._channel.message(operation, self._unless_empty(t, job), dst, None, async_op)

    def _recv(self, operation: str, t: Tensor, src: int, async_op: bool) -> Any:
        def job(staging: Staging) -> Any:
            return self._lower.move(staging, "recv", staging.write(t), None, src)

        return self._channel.message(operation, self._unless_empty(t, job), None, src, async_op)

    def _unless_empty(self, t: Tensor, job: Job) -> Job:
        return job if t.numel() or self._channel.connection.compares_calls else _nothing

    def _barrier(self, staging: Staging) -> Any:
        return self._channel.connection.issue("barrier")

    def _keep(self, out: Tensor, t: Tensor, async_op: bool) -> Work | None:
        """`sendrecv` in a ring of one."""
        if self._channel.ending is not None:
            self._channel.refuse()
        if out.numel() != t.numel():
            raise MeshError(f"out must have the {t.numel()} elements of t, got {out.numel()}.")
        out.detach().copy_(t.detach().clone().reshape(out.shape))
        return self._channel.conclude(async_op)

    def _collective(
        self,
        operation: str,
        job: Job,
        async_op: bool,
        part: Tensor | None = None,
        op: str | None = None,
        root: int | None = None,
    ) -> Work | None:
        """`part` is the tensor whose shape all members share."""
        if self._checked:
            shape, dtype = (None, None) if part is None else (tuple(part.shape), part.dtype)
            self._compare(
                {"operation": operation, "shape": shape, "dtype": dtype, "op": op, "root": root}
            )
        if part is not None and not part.numel():
            job = self._barrier if self._channel.connection.compares_calls else _nothing
        return self._channel.collective(operation, job, async_op)

    def _compare(self, claim: dict[str, Any], counts: list[list[int]] | None = None) -> None:
        channel = self._channel
        if channel.ending is not None:
            channel.refuse()
        if channel.witness is not None:
            stated = {topic: str(value) for topic, value in claim.items() if value is not None}
            channel.witness.compare(channel, {"same": stated, "counts": counts})

    def _check(self, t: Any, name: str, *, written: bool) -> None:
        arguments.check_tensor(t, name, self._devices)
        if written:
            arguments.check_writable(t, name)

    def _check_pair(self, out: Any, t: Any) -> Tensor:
        self._check(out, "out", written=True)
        self._check(t, "t", written=False)
        arguments.check_alike(out, t)
        return out  # type: ignore[no-any-return]

    def _as_peer(self, rank: object, name: str) -> int:
        peer = arguments.as_member(rank, name, self._ranks)
        if peer == self._rank:
            raise MeshError(f"{name}={peer} is this rank itself. Copy the tensor instead.")
        return peer
