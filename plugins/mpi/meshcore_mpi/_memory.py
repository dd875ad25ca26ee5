"""Describes tensors' memory to MPI, whose counts have only 32 bits."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor

# meshcore widens narrower types, because Open MPI's vector code saturates where it should wrap.
TYPES = {
    torch.int32: MPI.INT32_T,
    torch.int64: MPI.INT64_T,
    torch.float32: MPI.FLOAT,
    torch.float64: MPI.DOUBLE,
}
OPS = {
    "sum": MPI.SUM,
    "prod": MPI.PROD,
    "min": MPI.MIN,
    "max": MPI.MAX,
    "band": MPI.BAND,
    "bor": MPI.BOR,
    "bxor": MPI.BXOR,
}
#: Larger tensors are sent in pieces of this many bytes.
PIECE = 2**30

#: Where each member's part of a tensor lies: their lengths, and their offsets, in bytes.
Parts = tuple[list[int], list[int]]

view: Callable[[int, int], Any] = MPI.buffer.fromaddress


def raw(t: Tensor | None) -> Any:
    if t is None or not t.nbytes:
        return [None, 0, MPI.BYTE]
    return [view(t.data_ptr(), t.nbytes), MPI.BYTE]


def typed(t: Tensor) -> Any:
    return [view(t.data_ptr(), t.nbytes), TYPES[t.dtype]]


def pieces(t: Tensor) -> Sequence[Tensor]:
    return (t,) if t.nbytes <= PIECE else t.split(PIECE // t.itemsize)


def side_by_side(lengths: list[int]) -> Parts:
    return lengths, list(accumulate(lengths[:-1], initial=0))


def in_parts(t: Tensor | None, parts: Parts, made: list[Any]) -> Any:
    """One side of an `Alltoallw`. The caller frees the datatypes that this adds to `made`."""
    lengths, offsets = parts
    memory = raw(t)[0] or MPI.BOTTOM
    if t is None or t.nbytes <= PIECE:
        return [memory, lengths, offsets, [MPI.BYTE] * len(lengths)]
    types = list(map(_as_datatype, lengths, offsets))
    made.extend(types)
    return [memory, [min(length, 1) for length in lengths], [0] * len(lengths), types]


def _as_datatype(length: int, offset: int) -> Any:
    """Describe a part as a single element, so that its offset and length may exceed 32 bits."""
    starts = range(offset, offset + length, PIECE)
    lengths = [min(PIECE, offset + length - start) for start in starts]
    return MPI.BYTE.Create_hindexed(lengths, list(starts)).Commit()
