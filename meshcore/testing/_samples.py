"""Inputs that every rank can make for every other, and results worked out without meshcore."""

import functools
import operator
import random
import zlib
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

INTEGERS = (
    *(torch.uint8, torch.int8, torch.int16, torch.uint16),
    *(torch.int32, torch.uint32, torch.int64, torch.uint64),
)
FLOATS = (
    *(torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
COMPLEX = (torch.complex64, torch.complex128)
DTYPES = (torch.bool, *INTEGERS, *FLOATS, *COMPLEX)

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "min": min,
    "max": max,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}


def reductions_of(dtype: torch.dtype) -> list[str]:
    if dtype in COMPLEX:
        return ["sum", "avg", "prod"]
    if dtype in FLOATS:
        return ["sum", "avg", "prod", "min", "max"]
    return [op for op in _COMBINE if op != "avg"]


def _seed(*about: object) -> int:
    return zlib.crc32(repr(about).encode())


def noise(shape: Sequence[int], dtype: torch.dtype, *about: object) -> Tensor:
    """Arbitrary bits, which depend only on the arguments."""
    generator = torch.Generator().manual_seed(_seed(*about))
    count = prod(shape) * dtype.itemsize
    if not count:
        return torch.empty(shape, dtype=dtype)
    words = torch.empty(count // 8 + 1, dtype=torch.int64).random_(
        -(2**63), None, generator=generator
    )
    data = words.view(torch.uint8)[:count]
    return (data & 1 if dtype is torch.bool else data).view(dtype).view(shape)


def operands(shape: Sequence[int], dtype: torch.dtype, *about: object) -> Tensor:
    """Values whose reduction over a few ranks does not depend on the order."""
    if dtype not in FLOATS + COMPLEX:
        return noise(shape, dtype, *about)
    choices: list[Any] = [1, -1] if dtype.itemsize == 1 else [1, 2, -1, -2, 0.5]
    if dtype in COMPLEX:
        choices = [1 + 1j, 2 - 1j, -1 + 0.5j]
    table = torch.tensor(random.Random(_seed(*about)).choices(choices, k=257)).to(dtype)
    return table.repeat(prod(shape) // 257 + 1)[: prod(shape)].view(shape).clone()


def reduced(parts: Sequence[Tensor], op: str) -> Tensor:
    """The reduction of `parts`, in Python's own numbers."""
    dtype, shape = parts[0].dtype, parts[0].shape
    if dtype is torch.float32 and op == "sum":
        return torch.stack(list(parts)).sum(0)  # Large cases are of this kind.
    columns = zip(*(part.reshape(-1).tolist() for part in parts), strict=True)
    values = [functools.reduce(_COMBINE[op], column) for column in columns]
    if op == "avg":
        values = [value / len(parts) for value in values]
    if dtype in INTEGERS:
        low, span = torch.iinfo(dtype).min, 256**dtype.itemsize
        values = [(value - low) % span + low for value in values]
    return torch.tensor(values, dtype=dtype).view(shape)
