"""Inputs that any rank can compute for any other, and expected results made without meshcore."""

import functools
import math
import operator
import random
import zlib
from collections.abc import Callable, Sequence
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

# Operands repeat after this many elements. It is prime, so no chunk's size is a multiple of it.
_PERIOD = 257
_NOISE_BYTES = 2**25 + 2**20

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "min": lambda a, b: a if a != a or a < b else b,  # NaN wins.
    "max": lambda a, b: a if a != a or a > b else b,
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


@functools.cache
def _random_bytes() -> Tensor:
    words = torch.empty(_NOISE_BYTES // 8, dtype=torch.int64, device="cpu")
    words.random_(-(2**63), None, generator=torch.Generator().manual_seed(0))
    return words.view(torch.uint8)


def noise(shape: Sequence[int], dtype: torch.dtype, *about: object) -> Tensor:
    """Random bits that depend only on the arguments. Do not write to the result."""
    count = math.prod(shape) * dtype.itemsize
    start = _seed(*about) % ((_NOISE_BYTES - count) // 16) * 16
    data = _random_bytes()[start : start + count]
    return (data & 1 if dtype is torch.bool else data).view(dtype).view(shape)


def operand(shape: Sequence[int], dtype: torch.dtype, op: str, member: int, size: int) -> Tensor:
    """One member's values, whose reduction over `size` members does not depend on the order."""
    return _repeated(_table(dtype, op, size)[member], shape)


def reduced(shape: Sequence[int], dtype: torch.dtype, op: str, size: int) -> Tensor:
    return _repeated(_table(dtype, op, size)[size], shape)


def _repeated(period: Tensor, shape: Sequence[int]) -> Tensor:
    count = math.prod(shape)
    whole = period.view(torch.uint8).expand(count // _PERIOD + 1, -1).reshape(-1)
    return whole.view(period.dtype)[:count].view(shape)


@functools.cache
def _table(dtype: torch.dtype, op: str, size: int) -> Tensor:
    """One row for each member, and a last row with their reduction, computed in plain Python."""
    rng = random.Random(_seed(dtype, op, size))
    columns = [_column(dtype, op, size, index, rng) for index in range(_PERIOD)]
    for column in columns:
        total = functools.reduce(_COMBINE[op], column)
        if dtype in INTEGERS:
            low = torch.iinfo(dtype).min
            total = (total - low) % 256**dtype.itemsize + low
        column.append(total / size if op == "avg" else total)
    return torch.tensor(list(zip(*columns, strict=True)), dtype=dtype, device="cpu")


def _column(dtype: torch.dtype, op: str, size: int, index: int, rng: random.Random) -> list[Any]:
    if dtype is torch.bool:
        return [rng.random() < 0.5 for _ in range(size)]
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        return [rng.randint(limits.min, limits.max) for _ in range(size)]
    if dtype in COMPLEX and op == "prod":
        return rng.choices([1 + 1j, 1 - 1j, -1 + 0.5j], k=size)
    if dtype in COMPLEX:
        parts = (_floats(dtype.to_real(), op, size, rng) for _ in range(2))
        return list(map(complex, *parts))
    values = _floats(dtype, op, size, rng)
    # Each member in turn has a NaN, and an infinity if the dtype has them.
    if index % 5 == 3:
        values[index // 5 % size] = math.nan
    elif index % 25 == 4 and dtype.itemsize > 1:
        values[index // 25 % size] = rng.choice([math.inf, -math.inf])
    return values


def _floats(dtype: torch.dtype, op: str, size: int, rng: random.Random) -> list[float]:
    """Values whose reduction uses every bit of the dtype, and never needs rounding."""
    whole = round(2 / torch.finfo(dtype).eps)
    limit = whole // size if op in ("sum", "avg") else whole
    values = [
        rng.choice([1, 1, 1, -1]) * rng.randrange(limit // 2, limit) / whole for _ in range(size)
    ]
    if op == "prod":
        values[1:] = rng.choices([1, 2, -1, -2, 0.5], k=size - 1)
        rng.shuffle(values)
    return values
