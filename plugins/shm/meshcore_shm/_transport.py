"""`ShmTransport`: passes tensors' addresses to the C code."""

import os
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from meshcore import GroupSpec, Transport
from meshcore_shm._codes import NONE, OPERATIONS, OPS, REDUCTIONS
from meshcore_shm._faults import ErrorFactory
from meshcore_shm._native import Member, use_torch
from meshcore_shm._segment import Segment

BARRIER, BROADCAST, ALL_REDUCE, REDUCE, ALL_GATHER, GATHER, REDUCE_SCATTER, SCATTER, _ = range(
    len(OPERATIONS)
)


class _Closed:
    def __getattr__(self, name: str) -> NoReturn:
        raise ConnectionAbortedError("the group was closed")


class ShmTransport(Transport):
    compares_calls = True
    operations_by_address = frozenset({"all_reduce", "broadcast", "all_gather", "reduce_scatter"})

    def __init__(self, spec: GroupSpec, segment: Segment) -> None:
        oversubscribed = spec.size > (os.cpu_count() or 1)
        errors = ErrorFactory(segment, spec.ranks, spec.rank)
        self._segment: Segment | None = segment
        self._member: Any = Member(segment.memory, spec.rank, spec.size, oversubscribed, errors)
        if use_torch(Tensor, torch.UntypedStorage, OPS):
            self.unchecked_all_reduce = self._member.try_all_reduce

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        return op is None or dtype in REDUCTIONS

    def send(self, t: Tensor, dst: int, timeout: float) -> None:
        self._member.message(True, t.data_ptr(), t.nbytes, dst, timeout)

    def recv(self, t: Tensor, src: int, timeout: float) -> None:
        self._member.message(False, t.data_ptr(), t.nbytes, src, timeout)

    def by_address(self, operation: str, dtype: torch.dtype, op: str | None) -> Any:
        how = NONE if op is None else REDUCTIONS[dtype][op]
        return partial(self._member.collective, OPERATIONS.index(operation), NONE, how)

    def barrier(self, timeout: float) -> None:
        self._member.collective(BARRIER, NONE, NONE, 0, 0, 0, timeout)

    def broadcast(self, t: Tensor, src: int, timeout: float) -> None:
        self._member.collective(BROADCAST, NONE, NONE, t.data_ptr(), src, t.nbytes, timeout)

    def all_reduce(self, t: Tensor, op: str, timeout: float) -> None:
        how = REDUCTIONS[t.dtype][op]
        self._member.collective(ALL_REDUCE, NONE, how, t.data_ptr(), 0, t.nbytes, timeout)

    def reduce(self, t: Tensor, dst: int, op: str, timeout: float) -> None:
        how = REDUCTIONS[t.dtype][op]
        self._member.collective(REDUCE, dst, how, t.data_ptr(), 0, t.nbytes, timeout)

    def all_gather(self, out: Tensor, t: Tensor, timeout: float) -> None:
        whole = out.data_ptr()
        self._member.collective(ALL_GATHER, NONE, NONE, whole, t.data_ptr(), t.nbytes, timeout)

    def gather(self, out: Tensor | None, t: Tensor, dst: int, timeout: float) -> None:
        whole = 0 if out is None else out.data_ptr()
        self._member.collective(GATHER, dst, NONE, whole, t.data_ptr(), t.nbytes, timeout)

    def scatter(self, out: Tensor, t: Tensor | None, src: int, timeout: float) -> None:
        whole = 0 if t is None else t.data_ptr()
        self._member.collective(SCATTER, src, NONE, out.data_ptr(), whole, out.nbytes, timeout)

    def reduce_scatter(self, out: Tensor, t: Tensor, op: str, timeout: float) -> None:
        how, part, whole = REDUCTIONS[t.dtype][op], out.data_ptr(), t.data_ptr()
        self._member.collective(REDUCE_SCATTER, NONE, how, part, whole, out.nbytes, timeout)

    def all_to_all(
        self, out: Tensor, t: Tensor, out_counts: list[int], in_counts: list[int], timeout: float
    ) -> None:
        addresses = out.data_ptr(), t.data_ptr()
        self._member.all_to_all(*addresses, out_counts, in_counts, t.itemsize, timeout)

    def close(self) -> None:
        """The memory is unmapped when the last call that uses it returns."""
        segment, self._segment, self._member = self._segment, None, _Closed()
        self.unchecked_all_reduce = None
        if segment is not None:
            segment.leave()
