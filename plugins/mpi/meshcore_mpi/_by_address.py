"""The commonest collectives on raw memory, in as few steps as possible.

A large message empties the caches, and each line of Python then costs a microsecond. Each form
makes the same MPI calls as the transport's method, which another member may be using. A request
that is given up goes on writing, so small calls, which are polled, work on a copy.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from mpi4py import MPI

from meshcore import Transport
from meshcore_mpi._gate import BLOCKING_FROM, Gate
from meshcore_mpi._memory import OPS, PIECE, TYPES, view
from meshcore_mpi._waiting import complete

Direct = Callable[[int, int, int, float], None]


def _tensor(address: int, nbytes: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.frombuffer(view(address, nbytes), dtype=dtype)


def all_reduce(
    transport: Transport,
    comm: Any,
    gate: Gate,
    closed: threading.Event,
    dtype: torch.dtype,
    op: str,
) -> Direct:
    run, blocking, in_place = gate.run, comm.Allreduce, MPI.IN_PLACE
    datatype, itemsize, how = TYPES[dtype], dtype.itemsize, OPS[op]

    def direct(address: int, _: int, nbytes: int, timeout: float) -> None:
        if nbytes > PIECE:
            transport.all_reduce(_tensor(address, nbytes, dtype), op, timeout)
        elif nbytes >= BLOCKING_FROM:
            message = (view(address, nbytes), nbytes // itemsize, datatype)
            run(blocking, (in_place, message, how), timeout)
        else:
            copy = bytearray(memory := view(address, nbytes))
            complete(comm.Iallreduce(in_place, (copy, datatype), how), timeout, closed, copy)
            memory[:] = copy

    return direct


def broadcast(transport: Transport, comm: Any, gate: Gate, closed: threading.Event) -> Direct:
    run, blocking, byte, rank = gate.run, comm.Bcast, MPI.BYTE, comm.rank

    def direct(address: int, src: int, nbytes: int, timeout: float) -> None:
        if nbytes > PIECE:
            transport.broadcast(_tensor(address, nbytes), src, timeout)
        elif nbytes >= BLOCKING_FROM:
            run(blocking, ((view(address, nbytes), nbytes, byte), src), timeout)
        else:
            copy = bytearray(memory := view(address, nbytes))
            complete(comm.Ibcast((copy, byte), src), timeout, closed, copy)
            if rank != src:
                memory[:] = copy

    return direct


def all_gather(transport: Transport, comm: Any, gate: Gate, closed: threading.Event) -> Direct:
    run, blocking, byte, size = gate.run, comm.Allgather, MPI.BYTE, comm.size

    def direct(target: int, source: int, nbytes: int, timeout: float) -> None:
        total = nbytes * size
        if total > PIECE:
            transport.all_gather(_tensor(target, total), _tensor(source, nbytes), timeout)
        elif nbytes >= BLOCKING_FROM:
            part, whole = view(source, nbytes), view(target, total)
            run(blocking, ((part, nbytes, byte), (whole, nbytes, byte)), timeout)
        else:
            copies = bytearray(view(source, nbytes)), bytearray(total)
            complete(comm.Iallgather((copies[0], byte), (copies[1], byte)), timeout, closed, copies)
            view(target, total)[:] = copies[1]

    return direct
