"""What each reduction means for each dtype, and how to say it in terms of another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshcore._torch.compat import read_reduce_op
from meshcore._util.wording import quoted
from meshcore.errors import MeshError, UnsupportedError

OPS = ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor")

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

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_WIDER = {
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.uint16), torch.int32),
    **dict.fromkeys((torch.float16, torch.bfloat16, *_FLOAT8), torch.float32),
    torch.uint32: torch.int64,
    torch.complex32: torch.complex64,
}
_INTEGER_OF = {torch.float32: torch.int32, torch.float64: torch.int64}
_WIDEST = (torch.int32, torch.int64, torch.float32, torch.float64)
#: The dtypes that torch can do every meaningful reduction in.
ARITHMETIC = frozenset(
    (
        *_WIDEST,
        *(torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16),
        *(torch.complex64, torch.complex128),
    )
)
_REDUCIBLE = ARITHMETIC | {*_WIDER, torch.bool, torch.uint64}


def meaningful_ops(dtype: torch.dtype) -> tuple[str, ...]:
    if dtype not in _REDUCIBLE:
        return ()
    if dtype.is_complex:
        return OPS[:3]
    return OPS[:5] if dtype.is_floating_point else tuple(op for op in OPS if op != "avg")


_MEANINGFUL = {(op, dtype) for dtype in _REDUCIBLE for op in meaningful_ops(dtype)}


def as_reduction(op: object, dtype: torch.dtype) -> tuple[str, Any]:
    """The reduction's name, and the factor that PREMUL_SUM applies first, if any."""
    if type(op) is str and (op, dtype) in _MEANINGFUL:
        return op, None
    given, factor = (op, None) if isinstance(op, str) else read_reduce_op(op) or ("", None)
    name = given.strip().lower().replace("product", "prod")
    if name == "premul_sum" and factor is not None:
        if "avg" not in meaningful_ops(dtype) or dtype in _FLOAT8:
            raise UnsupportedError(
                f"PREMUL_SUM needs a floating-point tensor of 16 bits or more, got {dtype}. "
                "Convert the tensor."
            )
        return "sum", factor
    if name not in OPS:
        raise MeshError(f"op must be one of {quoted(OPS)}, or a torch ReduceOp, got {op!r}.")
    if name not in meaningful_ops(dtype):
        others = meaningful_ops(dtype)
        raise UnsupportedError(
            f"{name!r} has no meaning for {dtype}. Convert the tensor"
            + (f", or use one of {quoted(others)}." if others else ".")
        )
    return name, None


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
    name, total = as_reduction(op, parts[0].dtype)[0], parts[0].detach().clone()
    for part in parts[1:]:
        combine(total, part.detach(), "sum" if name == "avg" else name)
    return total.div_(len(parts)) if name == "avg" else total


@dataclass(frozen=True)
class EquivalentReduction:
    """A reduction put as another: `decode(reduce(encode(t), op))`. `encode` never writes."""

    op: str
    #: That of the encoded tensor.
    dtype: torch.dtype
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]


def equivalent_reduction(
    dtype: torch.dtype, op: str, size: int, would_help: Callable[[torch.dtype], bool]
) -> EquivalentReduction | None:
    """One step towards a reduction that a backend has. None if the dtype is as plain as it gets."""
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
    wider = _WIDER.get(dtype)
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
    """Floats' bits, turned so that they sort as the floats do, with NaN at the end that wins."""
    integers = _INTEGER_OF[floats]
    limits = torch.iinfo(integers)

    def turn(bits: Tensor) -> Tensor:
        """Negative floats sort in reverse. Turning twice gives the bits back."""
        return (bits >> limits.bits - 1).bitwise_and_(limits.max).bitwise_xor_(bits)

    def encode(t: Tensor) -> Tensor:
        winner = limits.max if op == "max" else limits.min
        return turn(t.to(floats).view(integers)).masked_fill_(t.isnan(), winner)

    return EquivalentReduction(op, integers, encode, lambda t: turn(t).view(floats))
