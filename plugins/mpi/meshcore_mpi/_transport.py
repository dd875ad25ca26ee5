"""`MpiTransport`: MPI's collectives, directly on the tensors' memory."""

import threading
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor

from meshcore import Transport
from meshcore_mpi import _by_address
from meshcore_mpi._gate import BLOCKING_FROM, MESSAGE_TAG, Gate
from meshcore_mpi._memory import (
    OPS,
    PIECE,
    TYPES,
    Parts,
    in_parts,
    pieces,
    raw,
    side_by_side,
    typed,
)
from meshcore_mpi._waiting import complete


class MpiTransport(Transport):
    operations_by_address = frozenset({"all_reduce", "broadcast", "all_gather"})

    def __init__(self, comm: Any) -> None:
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        self._comm = comm
        self._rank: int = comm.rank
        self._size: int = comm.size
        self._closed = threading.Event()
        self._gate = Gate(comm, self._closed)

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        # MPI does not specify how min and max treat NaN, so meshcore compares floats as integers.
        loses_nan = dtype.is_floating_point and op in ("min", "max")
        return op is None or (dtype in TYPES and op in OPS and not loses_nan)

    def by_address(
        self, operation: str, dtype: torch.dtype, op: str | None
    ) -> _by_address.Direct | None:
        comm, gate = self._comm, self._gate
        if operation == "all_reduce" and op is not None:
            return _by_address.all_reduce(comm, gate, self._closed, dtype, op)
        if operation == "broadcast":
            return _by_address.broadcast(comm, gate)
        return _by_address.all_gather(comm, gate) if operation == "all_gather" else None

    def send(self, t: Tensor, dst: int, timeout: float) -> None:
        for piece in pieces(t):
            complete(self._comm.Isend(raw(piece), dst, MESSAGE_TAG), timeout, self._closed, t)

    def recv(self, t: Tensor, src: int, timeout: float) -> None:
        for piece in pieces(t):
            request, status = self._comm.Irecv(raw(piece), src, MESSAGE_TAG), MPI.Status()
            complete(request, timeout, self._closed, t, status=status)
            sent = status.Get_count(MPI.BYTE)
            if sent != piece.nbytes:
                raise RuntimeError(f"member {src} sent {sent} bytes of {piece.nbytes} expected")

    def barrier(self, timeout: float) -> None:
        complete(self._comm.Ibarrier(), timeout, self._closed)

    def broadcast(self, t: Tensor, src: int, timeout: float) -> None:
        for piece in pieces(t):
            self._collective("Bcast", (raw(piece), src), timeout, piece)

    def all_reduce(self, t: Tensor, op: str, timeout: float) -> None:
        for piece in pieces(t):
            self._collective("Allreduce", (MPI.IN_PLACE, typed(piece), OPS[op]), timeout, piece)

    def reduce(self, t: Tensor, dst: int, op: str, timeout: float) -> None:
        self._reduce_into(t, t, dst, op, timeout)

    def reduce_scatter(self, out: Tensor, t: Tensor, op: str, timeout: float) -> None:
        if t.nbytes <= PIECE:
            arguments = (typed(t), typed(out), OPS[op])
            self._collective("Reduce_scatter_block", arguments, timeout, out, t)
            return
        for member, part in enumerate(t.chunk(self._size)):
            self._reduce_into(out, part, member, op, timeout)

    def all_gather(self, out: Tensor, t: Tensor, timeout: float) -> None:
        if out.nbytes <= PIECE:
            self._collective("Allgather", (raw(t), raw(out)), timeout, t, out)
        else:
            whole_to_all = ([t.nbytes] * self._size, [0] * self._size)
            self._exchange(out, self._evenly(t), t, whole_to_all, timeout)

    def gather(self, out: Tensor | None, t: Tensor, dst: int, timeout: float) -> None:
        if t.nbytes * self._size <= PIECE:
            self._collective("Gather", (raw(t), raw(out), dst), timeout, t, out)
        else:
            incoming = self._only(None, t) if out is None else self._evenly(t)
            self._exchange(out, incoming, t, self._only(dst, t), timeout)

    def scatter(self, out: Tensor, t: Tensor | None, src: int, timeout: float) -> None:
        if out.nbytes * self._size <= PIECE:
            self._collective("Scatter", (raw(t), raw(out), src), timeout, out, t)
        else:
            outgoing = self._only(None, out) if t is None else self._evenly(out)
            self._exchange(out, self._only(src, out), t, outgoing, timeout)

    def all_to_all(
        self, out: Tensor, t: Tensor, out_counts: list[int], in_counts: list[int], timeout: float
    ) -> None:
        itemsize = t.itemsize
        incoming = side_by_side([count * itemsize for count in out_counts])
        outgoing = side_by_side([count * itemsize for count in in_counts])
        self._exchange(out, incoming, t, outgoing, timeout)

    def close(self) -> None:
        self.abort()
        if not MPI.Is_finalized():
            self._gate.free()
            self._comm.Free()

    def abort(self) -> None:
        self._closed.set()  # Freeing the communicator is collective, so an abort skips it.
        self._gate.close()

    def _collective(
        self,
        name: str,
        arguments: Any,
        timeout: float,
        same_size: Tensor,
        other: Tensor | None = None,
    ) -> None:
        """The size of `same_size`, which is equal on all members, chooses polling or blocking."""
        if same_size.nbytes < BLOCKING_FROM:
            request = getattr(self._comm, f"I{name.lower()}")(*arguments)
            complete(request, timeout, self._closed, same_size, other)
        else:
            self._gate.run(getattr(self._comm, name), arguments, timeout)

    def _reduce_into(self, out: Tensor, t: Tensor, dst: int, op: str, timeout: float) -> None:
        for total, piece in zip(pieces(out), pieces(t), strict=True):
            if self._rank != dst:
                buffers = (typed(piece), None)
            elif out is t and dst == 0:
                buffers = (MPI.IN_PLACE, typed(total))
            else:
                # MPICH 4.0 crashes on MPI_IN_PLACE at any other root.
                piece = piece.clone() if out is t else piece
                buffers = (typed(piece), typed(total))
            self._collective("Reduce", (*buffers, OPS[op], dst), timeout, piece, total)

    def _evenly(self, part: Tensor) -> Parts:
        return side_by_side([part.nbytes] * self._size)

    def _only(self, member: int | None, part: Tensor) -> Parts:
        lengths = [part.nbytes if peer == member else 0 for peer in range(self._size)]
        return lengths, [0] * self._size

    def _exchange(
        self, out: Tensor | None, incoming: Parts, t: Tensor | None, outgoing: Parts, timeout: float
    ) -> None:
        """An all-to-all of any parts. It always polls, as no member knows the others' sizes."""
        made: list[Any] = []
        request = self._comm.Ialltoallw(in_parts(t, outgoing, made), in_parts(out, incoming, made))
        complete(request, timeout, self._closed, out, t)
        for datatype in made:
            datatype.Free()
