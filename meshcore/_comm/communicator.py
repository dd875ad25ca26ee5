"""`Communicator`: the collectives, with one meaning on every backend."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torch import Tensor

from meshcore._comm.calls import ReduceOp
from meshcore._comm.work import Work
from meshcore.errors import MeshError

if TYPE_CHECKING:
    from meshcore._comm.group import Group


class Communicator:
    """The collectives of one group. Get it from `DeviceMesh.comm`, and use it from one thread.

    Every member must make the same collective calls in the same order. `src` and `dst` are ranks
    in the group. Tensors may be strided or empty, and only outputs are changed. With
    `async_op=True` a call returns a `Work`. Gradients do not flow through these calls.
    """

    __module__ = "meshcore"

    def __init__(self, group: "Group") -> None:
        self._group = group
        self._calls = group.calls
        self._rank = group.connection.spec.rank
        self._ranks = group.ranks
        self._fast = group.fast_path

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
        return self._group.backend.name

    @property
    def timeout(self) -> timedelta:
        return self._group.connection.timeout

    def __repr__(self) -> str:
        return f"<Communicator of {self._group.label} on {self.backend!r}>"

    def __deepcopy__(self, memo: object) -> "Communicator":
        return self

    def __reduce__(self) -> Any:
        raise MeshError("A communicator holds live connections. Pickle the mesh's layout instead.")

    def barrier(self, *, async_op: bool = False) -> Work | None:
        """Wait until every member has called it."""
        return self._calls.barrier(async_op=async_op)

    def all_reduce(self, t: Tensor, op: ReduceOp = "sum", *, async_op: bool = False) -> Work | None:
        """Reduce `t` in place. Every member gets the same bits."""
        fast = self._fast
        if (
            not async_op
            and type(op) is str
            and op in fast.reductions
            and fast.run(t, fast.reductions[op], 0, 0)
        ):
            return None
        return self._calls.all_reduce(t, op, async_op=async_op)

    def reduce(
        self, t: Tensor, dst: int, op: ReduceOp = "sum", *, async_op: bool = False
    ) -> Work | None:
        """Reduce into `t` on `dst`. The other members' `t` is unchanged."""
        return self._calls.reduce(t, dst, op, async_op=async_op)

    def broadcast(self, t: Tensor, src: int, *, async_op: bool = False) -> Work | None:
        """Copy `t` from `src` into every other member's `t`."""
        return self._calls.broadcast(t, src, async_op=async_op)

    def all_gather(self, out: Tensor, t: Tensor, *, async_op: bool = False) -> Work | None:
        """Put every member's `t` into `out`: stacked, or concatenated along dimension 0."""
        return self._calls.all_gather(out, t, async_op=async_op)

    def reduce_scatter(
        self, out: Tensor, t: Tensor, op: ReduceOp = "sum", *, async_op: bool = False
    ) -> Work | None:
        """Reduce `t`, and put this member's part in `out`. Shapes mirror `all_gather`."""
        return self._calls.reduce_scatter(out, t, op, async_op=async_op)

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
        return self._calls.all_to_all(out, t, out_splits, in_splits, async_op=async_op)

    def gather(
        self, out: Tensor | None, t: Tensor, dst: int, *, async_op: bool = False
    ) -> Work | None:
        """As `all_gather`, on `dst` alone. Elsewhere `out` is ignored, and may be None."""
        return self._calls.gather(out, t, dst, async_op=async_op)

    def scatter(
        self, out: Tensor, t: Tensor | None, src: int, *, async_op: bool = False
    ) -> Work | None:
        """Put this member's part of `src`'s `t` in `out`. Elsewhere `t` may be None."""
        return self._calls.scatter(out, t, src, async_op=async_op)

    def send(self, t: Tensor, dst: int, *, async_op: bool = False) -> Work | None:
        """Send to `dst`. It may wait until `dst` receives. Messages match in order."""
        return self._calls.send(t, dst, async_op=async_op)

    def recv(self, t: Tensor, src: int, *, async_op: bool = False) -> Work | None:
        """Fill `t` with the oldest message from `src`, which must have its size."""
        return self._calls.recv(t, src, async_op=async_op)

    def sendrecv(
        self, out: Tensor, t: Tensor, dst: int, src: int, *, async_op: bool = False
    ) -> Work | None:
        """Send `t` to `dst` while receiving `out` from `src`. It is safe in a ring."""
        return self._calls.sendrecv(out, t, dst, src, async_op=async_op)


def group_of(communicator: Communicator) -> "Group":
    return communicator._group
