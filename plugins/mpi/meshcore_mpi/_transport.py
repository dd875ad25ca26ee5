"""MPI's own collectives, on tensors' own memory."""

import threading
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor

from meshcore import Transport
from meshcore_mpi._waiting import complete, deadlines

# Narrower types are widened by meshcore: Open MPI's vector code saturates where it should wrap.
_TYPES = {
    torch.int32: MPI.INT32_T,
    torch.int64: MPI.INT64_T,
    torch.float32: MPI.FLOAT,
    torch.float64: MPI.DOUBLE,
}
_OPS = {
    "sum": MPI.SUM,
    "prod": MPI.PROD,
    "min": MPI.MIN,
    "max": MPI.MAX,
    "band": MPI.BAND,
    "bor": MPI.BOR,
    "bxor": MPI.BXOR,
}
#: MPI 3 counts in 32 bits, so larger tensors go in pieces of this many bytes.
_PIECE = 2**30
#: From this many bytes on, a collective uses MPI's blocking form, whose algorithms are far better.
_BLOCKING_FROM = 2**15

_Span = tuple[int, int]  # An offset and a length, in bytes.


def _raw(t: Tensor | None) -> Any:
    if t is None or not t.nbytes:
        return [None, 0, MPI.BYTE]
    return [MPI.buffer.fromaddress(t.data_ptr(), t.nbytes), MPI.BYTE]


def _typed(t: Tensor) -> Any:
    return [MPI.buffer.fromaddress(t.data_ptr(), t.nbytes), _TYPES[t.dtype]]


def _pieces(t: Tensor) -> Sequence[Tensor]:
    return (t,) if t.nbytes <= _PIECE else t.split(_PIECE // t.itemsize)


def _spans(lengths: Sequence[int]) -> list[_Span]:
    return list(zip(accumulate(lengths, initial=0), lengths, strict=False))


def _as_datatype(span: _Span) -> Any:
    """A span as one element, so that neither its offset nor its length needs 32 bits."""
    offset, length = span
    starts = range(offset, offset + length, _PIECE)
    lengths = [min(_PIECE, offset + length - start) for start in starts]
    return MPI.BYTE.Create_hindexed(lengths, list(starts)).Commit()


class MpiTransport(Transport):
    def __init__(self, comm: Any) -> None:
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        self._comm = comm
        self._rank: int = comm.rank
        self._size: int = comm.size
        self._closed = threading.Event()

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        return op is None or (dtype in _TYPES and op in _OPS)

    def by_address(self, operation: str, dtype: torch.dtype, op: str | None) -> Any:
        """A large message empties the caches, and each line of Python then costs microseconds."""
        if op is None:
            return None
        comm, datatype, how = self._comm, _TYPES[dtype], _OPS[op]
        blocking, in_place, view = comm.Allreduce, MPI.IN_PLACE, MPI.buffer.fromaddress

        def all_reduce(address: int, _: int, nbytes: int, timeout: float) -> None:
            memory: Any = view(address, nbytes)
            if _BLOCKING_FROM <= nbytes <= _PIECE:
                self._blocking(blocking, (in_place, (memory, datatype), how), timeout)
            elif nbytes > _PIECE:
                self.all_reduce(torch.frombuffer(memory, dtype=dtype), op, timeout)
            else:
                copy = bytearray(memory)  # A request that is given up must outlive its tensor.
                request = comm.Iallreduce(in_place, (copy, datatype), how)
                complete(request, timeout, self._closed, copy)
                memory[:] = copy

        return all_reduce

    def send(self, t: Tensor, dst: int, timeout: float) -> None:
        for piece in _pieces(t):
            complete(self._comm.Isend(_raw(piece), dst), timeout, self._closed, t)

    def recv(self, t: Tensor, src: int, timeout: float) -> None:
        for piece in _pieces(t):
            status = MPI.Status()
            complete(self._comm.Irecv(_raw(piece), src), timeout, self._closed, t, status=status)
            if (sent := status.Get_count(MPI.BYTE)) != piece.nbytes:
                raise RuntimeError(f"member {src} sent {sent} bytes of {piece.nbytes} expected")

    def barrier(self, timeout: float) -> None:
        complete(self._comm.Ibarrier(), timeout, self._closed)

    def broadcast(self, t: Tensor, src: int, timeout: float) -> None:
        for piece in _pieces(t):
            self._collective("Bcast", (_raw(piece), src), timeout, piece)

    def all_reduce(self, t: Tensor, op: str, timeout: float) -> None:
        for piece in _pieces(t):
            self._collective("Allreduce", (MPI.IN_PLACE, _typed(piece), _OPS[op]), timeout, piece)

    def reduce(self, t: Tensor, dst: int, op: str, timeout: float) -> None:
        self._reduce_into(t, t, dst, op, timeout)

    def reduce_scatter(self, out: Tensor, t: Tensor, op: str, timeout: float) -> None:
        if t.nbytes <= _PIECE:
            arguments = (_typed(t), _typed(out), _OPS[op])
            self._collective("Reduce_scatter_block", arguments, timeout, out, t)
            return
        for member, part in enumerate(t.chunk(self._size)):
            self._reduce_into(out, part, member, op, timeout)

    def all_gather(self, out: Tensor, t: Tensor, timeout: float) -> None:
        if out.nbytes <= _PIECE:
            self._collective("Allgather", (_raw(t), _raw(out)), timeout, t, out)
        else:
            self._exchange(out, self._evenly(t), t, [(0, t.nbytes)] * self._size, timeout)

    def gather(self, out: Tensor | None, t: Tensor, dst: int, timeout: float) -> None:
        if t.nbytes * self._size <= _PIECE:
            self._collective("Gather", (_raw(t), _raw(out), dst), timeout, t, out)
        else:
            incoming = self._only(None, t) if out is None else self._evenly(t)
            self._exchange(out, incoming, t, self._only(dst, t), timeout)

    def scatter(self, out: Tensor, t: Tensor | None, src: int, timeout: float) -> None:
        if out.nbytes * self._size <= _PIECE:
            self._collective("Scatter", (_raw(t), _raw(out), src), timeout, out, t)
        else:
            outgoing = self._only(None, out) if t is None else self._evenly(out)
            self._exchange(out, self._only(src, out), t, outgoing, timeout)

    def all_to_all(
        self, out: Tensor, t: Tensor, out_counts: list[int], in_counts: list[int], timeout: float
    ) -> None:
        incoming, outgoing = ([n * t.itemsize for n in ns] for ns in (out_counts, in_counts))
        self._exchange(out, _spans(incoming), t, _spans(outgoing), timeout)

    def close(self) -> None:
        self._closed.set()
        if not MPI.Is_finalized():
            self._comm.Free()

    def abort(self) -> None:
        self._closed.set()  # Freeing is collective, so the communicator is left to MPI.

    def _collective(
        self, name: str, arguments: Any, timeout: float, alike: Tensor, other: Tensor | None = None
    ) -> None:
        """`alike` has the same size on all members, who must all choose the same form."""
        if alike.nbytes < _BLOCKING_FROM:
            request = getattr(self._comm, f"I{name.lower()}")(*arguments)
            complete(request, timeout, self._closed, alike, other)
        else:
            self._blocking(getattr(self._comm, name), arguments, timeout)

    def _blocking(self, call: Any, arguments: Any, timeout: float) -> None:
        # The barrier can time out, and after it no member is missing.
        complete(self._comm.Ibarrier(), timeout, self._closed)
        deadlines.due[self] = time.monotonic() + timeout
        try:
            call(*arguments)
        finally:
            del deadlines.due[self]

    def _reduce_into(self, out: Tensor, t: Tensor, dst: int, op: str, timeout: float) -> None:
        for total, piece in zip(_pieces(out), _pieces(t), strict=True):
            if self._rank != dst:
                buffers = (_typed(piece), None)
            elif out is t and dst == 0:
                buffers = (MPI.IN_PLACE, _typed(total))
            else:
                # MPICH 4.0 crashes on MPI_IN_PLACE at any other root.
                piece = piece.clone() if out is t else piece
                buffers = (_typed(piece), _typed(total))
            self._collective("Reduce", (*buffers, _OPS[op], dst), timeout, piece, total)

    def _evenly(self, part: Tensor) -> list[_Span]:
        return _spans([part.nbytes] * self._size)

    def _only(self, member: int | None, part: Tensor) -> list[_Span]:
        return [(0, part.nbytes * (peer == member)) for peer in range(self._size)]

    def _exchange(
        self,
        out: Tensor | None,
        incoming: list[_Span],
        t: Tensor | None,
        outgoing: list[_Span],
        timeout: float,
    ) -> None:
        """Any spans of `t` to any spans of `out`. No member knows how large the others' are."""
        made: list[Any] = []

        def side(tensor: Tensor | None, spans: list[_Span]) -> list[Any]:
            memory = _raw(tensor)[0] or MPI.BOTTOM
            offsets, lengths = map(list, zip(*spans, strict=True))
            if tensor is None or tensor.nbytes <= _PIECE:
                return [memory, lengths, offsets, [MPI.BYTE] * self._size]
            made.extend(types := list(map(_as_datatype, spans)))
            return [memory, [min(length, 1) for length in lengths], [0] * self._size, types]

        request = self._comm.Ialltoallw(side(t, outgoing), side(out, incoming))
        complete(request, timeout, self._closed, out, t)
        for datatype in made:
            datatype.Free()
