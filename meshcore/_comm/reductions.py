"""The names of the reductions, and which of them are defined for each dtype."""

from typing import Any

import torch

from meshcore._torch.compat import read_reduce_op
from meshcore._util.formatting import format_quoted
from meshcore.errors import MeshError, UnsupportedError

OPS = ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor")

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
#: For each narrow dtype, a wider one that can be reduced in its place.
WIDER = {
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.uint16), torch.int32),
    **dict.fromkeys((torch.float16, torch.bfloat16, *_FLOAT8), torch.float32),
    torch.uint32: torch.int64,
    torch.complex32: torch.complex64,
}
_WIDEST = (torch.int32, torch.int64, torch.float32, torch.float64)
#: The dtypes that torch can do every meaningful reduction in.
ARITHMETIC = frozenset(
    (
        *_WIDEST,
        *(torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16),
        *(torch.complex64, torch.complex128),
    )
)
_REDUCIBLE = ARITHMETIC | {*WIDER, torch.bool, torch.uint64}


def meaningful_ops(dtype: torch.dtype) -> tuple[str, ...]:
    if dtype not in _REDUCIBLE:
        return ()
    if dtype.is_complex:
        return ("sum", "avg", "prod")
    if dtype.is_floating_point:
        return ("sum", "avg", "prod", "min", "max")
    return tuple(op for op in OPS if op != "avg")


_MEANINGFUL = {(op, dtype) for dtype in _REDUCIBLE for op in meaningful_ops(dtype)}


def as_reduction(op: object, dtype: torch.dtype) -> tuple[str, Any]:
    """The reduction's name, and the factor that PREMUL_SUM applies first, if any."""
    if type(op) is str and (op, dtype) in _MEANINGFUL:
        return op, None
    if isinstance(op, str):
        given, factor = op, None
    else:
        given, factor = read_reduce_op(op) or ("", None)
    name = given.strip().lower().replace("product", "prod")
    if name == "premul_sum" and factor is not None:
        if "avg" not in meaningful_ops(dtype) or dtype in _FLOAT8:
            raise UnsupportedError(
                f"PREMUL_SUM needs a floating-point tensor of 16 bits or more, got {dtype}. "
                "Convert the tensor."
            )
        return "sum", factor
    if name not in OPS:
        raise MeshError(f"op must be one of {format_quoted(OPS)}, or a torch ReduceOp, got {op!r}.")
    if name not in meaningful_ops(dtype):
        others = meaningful_ops(dtype)
        choice = f", or use one of {format_quoted(others)}" if others else ""
        raise UnsupportedError(f"{name!r} has no meaning for {dtype}. Convert the tensor{choice}.")
    return name, None
