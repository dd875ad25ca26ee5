"""`Communicator`: the collectives, which behave the same on every backend."""

import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling as is_traced

from meshcore._comm.calls import Calls, ReduceOp
from meshcore._comm.compiled.handles import new_handle
from meshcore._comm.state import GroupState
from meshcore._comm.work import Work
from meshcore._torch.mesh_adapter import outside_graph
from meshcore.errors import MeshError

if TYPE_CHECKING:
    from meshcore._comm.compiled.traced import TracedCalls


class Communicator:
    """The collectives of one group. Get it from `DeviceMesh.comm`, and use it from one thread.

    Every member must make the same collective calls in the same order. `src` and `dst` are ranks
    in the group. Tensors may be strided or empty, and only outputs are changed. With
    `async_op=True` a call returns a `Work`. `torch.compile` traces the calls on tensors. Gradients
    do not flow through them, so the first call on a tensor that has a `grad_fn` gives a warning.
    """

    __module__ = "meshcore"

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._group = calls.group
        self._rank = calls.rank
        self._ranks = calls.group.ranks
        self._fast = calls.fast_path
        self._handle = new_handle(calls)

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
        """Wait until every member has called `barrier`."""
        calls = self._calls_for("barrier", None) if is_traced() else self._calls
        return calls.barrier(async_op=async_op)

    def all_reduce(self, t: Tensor, op: ReduceOp = "sum", *, async_op: bool = False) -> Work | None:
        """Reduce `t` in place. Every member gets the same bits."""
        try:  # This is faster than getattr, which matters in a call that takes a microsecond.
            special = is_traced() or t.requires_grad
        except AttributeError:
            special = True
        if special:
            return self._calls_for("all_reduce", t).all_reduce(t, op, async_op=async_op)
        if not async_op and self._fast.all_reduce(t, op):
            return None
        return self._calls.all_reduce(t, op, async_op=async_op)

    def reduce(
        self, t: Tensor, dst: int, op: ReduceOp = "sum", *, async_op: bool = False
    ) -> Work | None:
        """Reduce into `t` on `dst`. The other members' `t` is unchanged."""
        plain = not (is_traced() or getattr(t, "requires_grad", False))
        calls = self._calls if plain else self._calls_for("reduce", t)
        return calls.reduce(t, dst, op, async_op=async_op)

    def broadcast(self, t: Tensor, src: int, *, async_op: bool = False) -> Work | None:
        """Copy `t` from `src` into every other member's `t`."""
        plain = not (is_traced() or getattr(t, "requires_grad", False))
        calls = self._calls if plain else self._calls_for("broadcast", t)
        return calls.broadcast(t, src, async_op=async_op)

    def all_gather(self, out: Tensor, t: Tensor, *, async_op: bool = False) -> Work | None:
        """Put every member's `t` into `out`: stacked, or concatenated along dimension 0."""
        plain = not (is_traced() or getattr(t, "requires_grad", False))
        calls = self._calls if plain else self._calls_for("all_gather", t)
        return calls.all_gather(out, t, async_op=async_op)

    def reduce_scatter(
        self, out: Tensor, t: Tensor, op: ReduceOp = "sum", *, async_op: bool = False
    ) -> Work | None:
        """Reduce `t`, and put this member's part in `out`. Shapes mirror `all_gather`."""
        plain = not (is_traced() or getattr(t, "requires_grad", False))
        calls = self._calls if plain else self._calls_for("reduce_scatter", t)
        return calls.reduce_scatter(out, t, op, async_op=async_op)

    def all_to_all(
        self,
        out: Tensor,
        t: Tensor,
        out_splits: Sequence[int] | None = None,
        in_splits: Sequence[int] | None = None,
        *,
        async_op: bool = False,
    ) -> Work | None:
        """Send the i-th chunk of `t` to member i, and receive the i-th chunk of `out` from it.

        Chunks lie along dimension 0. The splits give their rows, and without splits they are equal.
        """
        plain = not (is_traced() or getattr(t, "requires_grad", False))
        calls = self._calls if plain else self._calls_for("all_to_all", t)
        return calls.all_to_all(out, t, out_splits, in_splits, async_op=async_op)

    def gather(
        self, out: Tensor | None, t: Tensor, dst: int, *, async_op: bool = False
    ) -> Work | None:
        """Like `all_gather`, but only to `dst`. Elsewhere `out` is ignored, and may be None."""
        plain = not (is_traced() or getattr(t, "requires_grad", False))
        calls = self._calls if plain else self._calls_for("gather", t)
        return calls.gather(out, t, dst, async_op=async_op)

    def scatter(
        self, out: Tensor, t: Tensor | None, src: int, *, async_op: bool = False
    ) -> Work | None:
        """Put this member's part of `src`'s `t` in `out`. Elsewhere `t` may be None."""
        plain = not (is_traced() or getattr(t, "requires_grad", False))
        calls = self._calls if plain else self._calls_for("scatter", t)
        return calls.scatter(out, t, src, async_op=async_op)

    def send(self, t: Tensor, dst: int, *, async_op: bool = False) -> Work | None:
        """Send to `dst`. The call may block until `dst` receives. Messages match in order."""
        plain = not (is_traced() or getattr(t, "requires_grad", False))
        calls = self._calls if plain else self._calls_for("send", t)
        return calls.send(t, dst, async_op=async_op)

    def recv(self, t: Tensor, src: int, *, async_op: bool = False) -> Work | None:
        """Fill `t` with the oldest message from `src`, which must have its size."""
        plain = not (is_traced() or getattr(t, "requires_grad", False))
        calls = self._calls if plain else self._calls_for("recv", t)
        return calls.recv(t, src, async_op=async_op)

    def sendrecv(
        self, out: Tensor, t: Tensor, dst: int, src: int, *, async_op: bool = False
    ) -> Work | None:
        """Send `t` to `dst` while receiving `out` from `src`. This cannot deadlock a ring."""
        plain = not (is_traced() or getattr(t, "requires_grad", False))
        calls = self._calls if plain else self._calls_for("sendrecv", t)
        return calls.sendrecv(out, t, dst, src, async_op=async_op)

    @outside_graph
    def all_gather_object(self, obj: object) -> list[Any]:
        """Return a copy of every member's `obj`, in group order. This unpickles what they send.

        If an object cannot be pickled, all members raise `MeshError`, and the group stays usable.
        """
        from meshcore._comm import objects

        return objects.all_gather(self._calls, obj)

    @outside_graph
    def broadcast_object(self, obj: object, src: int) -> Any:
        """Return the `obj` of `src`. Other members get a copy, and their own `obj` is ignored.

        This unpickles what `src` sends, and fails as `all_gather_object` does.
        """
        from meshcore._comm import objects

        return objects.broadcast(self._calls, obj, src)

    def _calls_for(self, operation: str, t: Any) -> "Calls | TracedCalls":
        """Choose the implementation for a call that is traced, or whose tensor requires grad."""
        if is_traced():
            from meshcore._comm.compiled.traced import TracedCalls  # It imports the compiler.

            return TracedCalls(self._handle, self)
        # A leaf, such as a parameter that is broadcast, has no autograd history to lose.
        if is_grad_enabled() and getattr(t, "grad_fn", None) is not None:
            from meshcore._comm.gradients import take_warning

            if message := take_warning(operation):
                warnings.warn(message, stacklevel=3)
        return self._calls


def group_of(communicator: Communicator) -> GroupState:
    return communicator._group
