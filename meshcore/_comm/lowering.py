"""Rewrites each operation into a single one that the connection has, with local steps around it.

Using only one operation keeps asynchronous calls in order, and lets a backend that runs on a stream
do them without blocking the host. Tensors here are flat and contiguous.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from meshcore._comm import arithmetic
from meshcore._comm.connections.base import Connection
from meshcore._comm.staging import Staging, Step, as_bytes
from meshcore.errors import UnsupportedError

_SUBSTITUTES = {"gather": "all_gather", "scatter": "broadcast"}


class Lowering:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._supports = cache(connection.supports)
        self._rank = connection.spec.rank
        self._size = connection.spec.size

    def require_move(self, operation: str, dtype: torch.dtype) -> None:
        if not (self._moves(operation, dtype) or self._moves(_SUBSTITUTES.get(operation), dtype)):
            raise UnsupportedError(
                f"The backend {self._connection.backend.name!r} has no {operation} for {dtype}, "
                "and nothing to derive it from. Choose another backend for this dimension."
            )

    def move(
        self, staging: Staging, operation: str, out: Tensor | None, t: Tensor | None, *more: Any
    ) -> Step:
        """The step for an operation that only moves data. `out` may be `t`, or either None."""
        sample = t if out is None else out
        assert sample is not None
        if not self._supports(operation, sample.dtype, None):
            self.require_move(operation, torch.uint8)
            if operation == "all_to_all":
                more = tuple([count * sample.itemsize for count in counts] for counts in more)
            out, t = (None if x is None else as_bytes(x) for x in (out, t))
        if operation in self._connection.cpu_only and not sample.is_cpu:
            t = None if t is None else t.cpu()
            if out is not None:
                in_place = operation == "broadcast"
                out = staging.later(out.cpu() if in_place else _cpu_like(out), out.copy_)
        if operation in ("broadcast", "recv"):
            return (operation, out, *more)
        if operation == "send":
            return (operation, t, *more)
        return (operation, out, t, *more)

    def gather(self, staging: Staging, out: Tensor | None, t: Tensor, dst: int) -> Step:
        if self._moves("gather", t.dtype):
            return self.move(staging, "gather", out, t, dst)
        whole = t.new_empty(t.numel() * self._size) if out is None else out
        return self.move(staging, "all_gather", whole, t)

    def scatter(self, staging: Staging, out: Tensor, t: Tensor | None, src: int) -> Step:
        if self._moves("scatter", out.dtype):
            return self.move(staging, "scatter", out, t, src)
        whole = out.new_empty(out.numel() * self._size) if t is None else t.clone()
        staging.later(whole, lambda done: out.copy_(self._own_part(done)))
        return self.move(staging, "broadcast", whole, None, src)

    def all_reduce(self, staging: Staging, t: Tensor, op: str) -> Step:
        if self._supports("all_reduce", t.dtype, op):
            return ("all_reduce", t, op)
        if form := self._equivalent(t.dtype, op):
            encoded = staging.later(form.encode(t), lambda done: t.copy_(form.decode(done)))
            return self.all_reduce(staging, encoded, form.op)
        parts = t.new_empty(self._size, t.numel())
        staging.later(parts, lambda done: t.copy_(arithmetic.fold(done, op)))
        return self.move(staging, "all_gather", parts.view(-1), t)

    def reduce(self, staging: Staging, t: Tensor, dst: int, op: str) -> Step:
        """`t` is a copy on members other than `dst`."""
        if self._supports("reduce", t.dtype, op):
            return ("reduce", t, dst, op)
        return self.all_reduce(staging, t, op)

    def reduce_scatter(self, staging: Staging, out: Tensor, t: Tensor, op: str) -> Step:
        if self._supports("reduce_scatter", t.dtype, op):
            return ("reduce_scatter", out, t, op)
        if form := self._equivalent(t.dtype, op):
            encoded = form.encode(t)
            part = encoded.new_empty(encoded.numel() // self._size)
            staging.later(part, lambda done: out.copy_(form.decode(done)))
            return self.reduce_scatter(staging, part, encoded, form.op)
        whole = staging.later(t.clone(), lambda done: out.copy_(self._own_part(done)))
        return self.all_reduce(staging, whole, op)

    def _moves(self, operation: str | None, dtype: torch.dtype) -> bool:
        return operation is not None and (
            self._supports(operation, dtype, None) or self._supports(operation, torch.uint8, None)
        )

    def _equivalent(self, dtype: torch.dtype, op: str) -> arithmetic.EquivalentReduction | None:
        def would_help(other: torch.dtype) -> bool:
            return (
                self._connection.holds(other)
                and self._supports("all_reduce", other, op)
                and not self._supports("all_reduce", dtype, op)
            )

        form = arithmetic.equivalent_reduction(dtype, op, self._size, would_help)
        if form and not self._connection.holds(form.dtype):
            raise UnsupportedError(
                f"The backend {self._connection.backend.name!r} has no {op!r} for {dtype}, and "
                f"its devices have no {form.dtype} to derive it in. Convert the tensor."
            )
        return form

    def _own_part(self, whole: Tensor) -> Tensor:
        return whole.view(self._size, -1)[self._rank]


def _cpu_like(t: Tensor) -> Tensor:
    return torch.empty_like(t, device="cpu")
