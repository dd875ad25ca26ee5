"""`TracedCalls`: what `torch.compile` traces in place of `Calls`."""

import warnings
from typing import Any, Protocol

import torch
from torch import Tensor

from meshcore._comm import arguments, gradients
from meshcore._comm.compiled import operators
from meshcore._comm.work import Work
from meshcore._layout.shapes import as_integer
from meshcore._torch.compiler import constant, constant_of_object, reduce_op_kinds, traced_line
from meshcore.errors import MeshError

#: Marks a tensor that this member does not pass. None cannot, since a user may pass it by mistake.
_ABSENT = ...
#: torch's reductions by `id`, which the compiler of every release can compute and guard on.
_KINDS = {id(kind): operators.name_op(kind) for kind in reduce_op_kinds()}


class TracedWork(Work):
    """A `Work` that may outlive its graph, and be awaited in another graph or in eager code."""

    def __init__(self, handle: Tensor, ticket: Tensor | None, out: Tensor | None) -> None:
        self._handle, self._ticket, self._out = handle, ticket, out

    def wait(self) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket is not None:
            _deliver(self._out, operators.wait(self._handle, ticket, _values(self._out)))


class _HasRank(Protocol):
    @property
    def rank(self) -> int: ...


class TracedCalls:
    """Each method says which tensor this member writes, and which it only reads."""

    def __init__(self, handle: Tensor, communicator: _HasRank) -> None:
        # Only calls with a root read the rank, so that other calls compile once for all groups.
        self._handle, self._communicator = handle, communicator

    def barrier(self, *, async_op: bool) -> Work | None:
        return self._emit("barrier", async_op)

    def all_reduce(self, t: Any, op: Any, *, async_op: bool) -> Work | None:
        return self._emit("all_reduce", async_op, out=t, op=op)

    def reduce(self, t: Any, dst: Any, op: Any, *, async_op: bool) -> Work | None:
        if self._is_own(dst):
            return self._emit("reduce", async_op, out=t, op=op, dst=dst)
        return self._emit("reduce", async_op, t=t, op=op, dst=dst)

    def broadcast(self, t: Any, src: Any, *, async_op: bool) -> Work | None:
        if self._is_own(src):
            return self._emit("broadcast", async_op, t=t, src=src)
        return self._emit("broadcast", async_op, out=t, src=src)

    def all_gather(self, out: Any, t: Any, *, async_op: bool) -> Work | None:
        return self._emit("all_gather", async_op, out, t)

    def reduce_scatter(self, out: Any, t: Any, op: Any, *, async_op: bool) -> Work | None:
        return self._emit("reduce_scatter", async_op, out, t, op=op)

    def all_to_all(
        self, out: Any, t: Any, out_splits: Any, in_splits: Any, *, async_op: bool
    ) -> Work | None:
        return self._emit("all_to_all", async_op, out, t, splits=(out_splits, in_splits))

    def gather(self, out: Any, t: Any, dst: Any, *, async_op: bool) -> Work | None:
        return self._emit("gather", async_op, out if self._is_own(dst) else _ABSENT, t, dst=dst)

    def scatter(self, out: Any, t: Any, src: Any, *, async_op: bool) -> Work | None:
        return self._emit("scatter", async_op, out, t if self._is_own(src) else _ABSENT, src=src)

    def send(self, t: Any, dst: Any, *, async_op: bool) -> Work | None:
        return self._emit("send", async_op, t=t, dst=dst)

    def recv(self, t: Any, src: Any, *, async_op: bool) -> Work | None:
        return self._emit("recv", async_op, out=t, src=src)

    def sendrecv(self, out: Any, t: Any, dst: Any, src: Any, *, async_op: bool) -> Work | None:
        return self._emit("sendrecv", async_op, out, t, dst=dst, src=src)

    def _is_own(self, member: Any) -> bool:
        return member == self._communicator.rank  # type: ignore[no-any-return]

    def _emit(
        self,
        operation: str,
        async_op: bool,
        out: Any = _ABSENT,
        t: Any = _ABSENT,
        op: Any = "",
        dst: Any = _ABSENT,
        src: Any = _ABSENT,
        splits: tuple[Any, Any] = (None, None),
    ) -> Work | None:
        # Check only what could not be passed to an operator. The eager call checks the rest.
        try:
            named = (("dst", dst), ("src", src))
            members = [_integer(member, name) for name, member in named if member is not _ABSENT]
            out_name = "t" if operation in operators.ONE_TENSOR else "out"
            out = _checked(out, out_name, operation)
            if out is not None:
                arguments.check_writable(out, out_name)
            t = _checked(t, "t", operation)
            counts = _counts(splits[0], "out_splits"), _counts(splits[1], "in_splits")
        except MeshError as error:
            operators.raise_error(self._handle, error.args[0])
            return TracedWork(self._handle, None, None) if async_op else None
        if not isinstance(op, str):
            op = _KINDS.get(id(op)) or _name_op(op)
        call = self._handle, operation, _values(out), _values(t), op, members, *counts
        if async_op:
            return TracedWork(self._handle, operators.start(*call), out)
        _deliver(out, operators.call(*call))
        return None


def _checked(t: Any, name: str, operation: str) -> Any:
    if t is _ABSENT:
        return None
    # The full check reads the tensor's layout, which a traced backward pass may not do.
    if not isinstance(t, Tensor) or hasattr(t, "to_local") or t.is_nested:
        arguments.check_tensor(t, name, None)
    if t.requires_grad and torch.is_grad_enabled() and not t.is_leaf:
        _warn(operation)
    return t


def _values(t: Tensor | None) -> Tensor | None:
    """An alias of the tensor whose reads and writes autograd does not see."""
    return None if t is None else t.data


def _deliver(out: Tensor | None, result: Tensor) -> None:
    if out is not None:
        with torch.no_grad():
            out.data.copy_(result)


def _integer(value: Any, name: str) -> int:
    return value if type(value) is int else as_integer(value, name)


def _counts(splits: Any, name: str) -> list[int] | None:
    if splits is None:
        return None
    rows = splits.tolist() if isinstance(splits, Tensor) else splits
    return [_integer(count, f"Each of {name}") for count in rows]


@constant_of_object
def _name_op(op: object) -> str:
    return operators.name_op(op)


@constant
def _warn(operation: str) -> bool:
    if message := gradients.take_warning(operation):
        warnings.warn_explicit(message, UserWarning, *traced_line())
    return True
