"""Reducing tensors locally, and expressing a reduction as another that a backend has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from meshcore._comm.reductions import ARITHMETIC, WIDER, as_reduction

_COMBINE: dict[str, Callable[[Tensor, Tensor], object]] = {
    "sum": Tensor.add_,
    "prod": Tensor.mul_,
    "min": lambda total, part: torch.minimum(total, part, out=total),
    "max": lambda total, part: torch.maximum(total, part, out=total),
    "band": Tensor.bitwise_and_,
    "bor": Tensor.bitwise_or_,
    "bxor": Tensor.bitwise_xor_,
}

_LOGICAL = {"sum": "max", "bor": "max", "prod": "min", "band": "min"}
_SIGN_BIT = -(2**63)
_INTEGER_OF = {torch.float32: torch.int32, torch.float64: torch.int64}


def combine(total: Tensor, part: Tensor, op: str) -> None:
    _COMBINE[op](total, part)


def fold(parts: Tensor, op: str) -> Tensor:
    """Reduce the rows in order, into the first."""
    total, *others = parts.unbind()
    for part in others:
        combine(total, part, op)
    return total


def fold_apart(parts: Sequence[Tensor], op: object) -> Tensor:
    """Reduce tensors into a new one."""
    name, _ = as_reduction(op, parts[0].dtype)
    total = parts[0].detach().clone()
    for part in parts[1:]:
        combine(total, part.detach(), "sum" if name == "avg" else name)
    return total.div_(len(parts)) if name == "avg" else total


@dataclass(frozen=True)
class EquivalentReduction:
    """A reduction written as `decode(reduce(encode(t), op))`. `encode` does not change `t`."""

    op: str
    #: The dtype of the encoded tensor.
    dtype: torch.dtype
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]


def equivalent_reduction(
    dtype: torch.dtype, op: str, size: int, would_help: Callable[[torch.dtype], bool]
) -> EquivalentReduction | None:
    """One step towards a reduction that the backend has, or None if no step would help."""
    if dtype is torch.bool:
        return _converted(torch.uint8, _LOGICAL.get(op, op))
    if dtype is torch.uint64:
        # Flipping the sign bit makes signed order agree with unsigned order.
        flip = _SIGN_BIT if op in ("min", "max") else 0
        return EquivalentReduction(
            op, torch.int64, lambda t: t.view(torch.int64) ^ flip, lambda t: (t ^ flip).view(dtype)
        )
    if dtype.is_complex and op != "prod":
        real = dtype.to_real()
        return EquivalentReduction(op, real, lambda t: t.view(real), lambda t: t.view(dtype))
    wider = WIDER.get(dtype)
    # A float16 sum can overflow where the mean would not.
    if wider and (dtype not in ARITHMETIC or (dtype is torch.float16 and op == "avg")):
        return _converted(wider, op)
    if op == "avg":
        return EquivalentReduction("sum", dtype, lambda t: t, lambda t: t.div_(size))
    if wider and would_help(wider):
        return _converted(wider, op)
    floats = wider or dtype
    if op in ("min", "max") and floats in _INTEGER_OF and would_help(_INTEGER_OF[floats]):
        return _as_ordered_integers(floats, op)
    return None


def _converted(dtype: torch.dtype, op: str) -> EquivalentReduction:
    return EquivalentReduction(op, dtype, lambda t: t.to(dtype), lambda t: t)


def _as_ordered_integers(floats: torch.dtype, op: str) -> EquivalentReduction:
    """Map floats to integers that sort in the same order, and NaN to the value that wins."""
    integers = _INTEGER_OF[floats]
    limits = torch.iinfo(integers)

    def reorder(bits: Tensor) -> Tensor:
        """The bits of negative floats sort in reverse. This function is its own inverse."""
        return (bits >> (limits.bits - 1)).bitwise_and_(limits.max).bitwise_xor_(bits)

    def encode(t: Tensor) -> Tensor:
        winner = limits.max if op == "max" else limits.min
        return reorder(t.to(floats).view(integers)).masked_fill_(t.isnan(), winner)

    return EquivalentReduction(op, integers, encode, lambda t: reorder(t).view(floats))
