"""Hands tensors' addresses to the C code."""

import os
from typing import Any, NoReturn

import torch
from torch import Tensor

from meshcore import GroupSpec, Transport
from meshcore_shm import _native
from meshcore_shm._codes import NONE, OPERATIONS, REDUCTIONS
from meshcore_shm._faults import Judge
from meshcore_shm._segment import Segment

_BARRIER, _BROADCAST, _ALL_REDUCE, _REDUCE, _ALL_GATHER, _GATHER, _REDUCE_SCATTER, _SCATTER, _ = (
    range(len(OPERATIONS))
)


class _Closed:
    def __getattr__(self, name: str) -> NoReturn:
        raise ConnectionAbortedError("the group was closed")


class ShmTransport(Transport):
    uses_pointers = True

    def __init__(self, spec: GroupSpec, segment: Segment) -> None:
        crowded = spec.size > (os.cpu_count() or 1)
        judge = Judge(segment, spec.ranks, spec.rank)
        self._segment: Segment | None = segment
        self._member: Any = _native.Member(segment.memory, spec.rank, spec.size, crowded, judge)
        self._alone = spec.size == 1

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        return op is None or dtype in REDUCTIONS

    def send(self, t: Tensor, dst: int, timeout: float) -> None:
        self._member.message(True, t.data_ptr(), t.nbytes, dst, timeout)

    def recv(self, t: Tensor, src: int, timeout: float) -> None:
        self._member.message(False, t.data_ptr(), t.nbytes, src, timeout)

    def barrier(self, timeout: float) -> None:
        self._member.collective(_BARRIER, 0, 0, 0, NONE, NONE, timeout)

    def broadcast(self, t: Tensor, src: int, timeout: float) -> None:
        self._member.collective(_BROADCAST, t.data_ptr(), 0, t.nbytes, src, NONE, timeout)

    def all_reduce(self, t: Tensor, op: str, timeout: float) -> None:
        how = REDUCTIONS[t.dtype][op]
        self._member.collective(_ALL_REDUCE, t.data_ptr(), 0, t.nbytes, NONE, how, timeout)

    def reduce(self, t: Tensor, dst: int, op: str, timeout: float) -> None:
        how = REDUCTIONS[t.dtype][op]
        self._member.collective(_REDUCE, t.data_ptr(), 0, t.nbytes, dst, how, timeout)

    def all_gather(self, out: Tensor, t: Tensor, timeout: float) -> None:
        whole, part = out.data_ptr(), t.data_ptr()
        self._member.collective(_ALL_GATHER, whole, part, t.nbytes, NONE, NONE, timeout)

    def gather(self, out: Tensor | None, t: Tensor, dst: int, timeout: float) -> None:
        whole = 0 if out is None else out.data_ptr()
        self._member.collective(_GATHER, whole, t.data_ptr(), t.nbytes, dst, NONE, timeout)

    def scatter(self, out: Tensor, t: Tensor | None, src: int, timeout: float) -> None:
        whole = 0 if t is None else t.data_ptr()
        self._member.collective(_SCATTER, out.data_ptr(), whole, out.nbytes, src, NONE, timeout)

    def reduce_scatter(self, out: Tensor, t: Tensor, op: str, timeout: float) -> None:
        if self._alone:
            self.all_gather(out, t, timeout)
            return
        part, whole, how = out.data_ptr(), t.data_ptr(), REDUCTIONS[t.dtype][op]
        self._member.collective(_REDUCE_SCATTER, part, whole, out.nbytes, NONE, how, timeout)

    def all_to_all(
        self, out: Tensor, t: Tensor, out_counts: list[int], in_counts: list[int], timeout: float
    ) -> None:
        addresses = out.data_ptr(), t.data_ptr()
        self._member.all_to_all(*addresses, out_counts, in_counts, t.itemsize, timeout)

    def close(self) -> None:
        """The memory goes with the last call that still uses it."""
        segment, self._segment, self._member = self._segment, None, _Closed()
        if segment is not None:
            segment.leave()
