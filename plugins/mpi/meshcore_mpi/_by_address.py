"""The most common collectives on raw addresses, in as few Python steps as possible.

A large message evicts the caches, and each line of Python then costs a microsecond. Each function
makes the same MPI calls as the transport's method, which another member may be using. Polled calls
are left to that method: MPI keeps writing after one times out, so its tensor must be kept alive.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from mpi4py import MPI

from meshcore_mpi._gate import BLOCKING_FROM, Gate
from meshcore_mpi._memory import OPS, PIECE, TYPES, view
from meshcore_mpi._waiting import complete

Direct = Callable[[int, int, int, float], None]


def all_reduce(
    comm: Any, gate: Gate, closed: threading.Event, dtype: torch.dtype, op: str
) -> Direct:
    run, blocking, in_place = gate.run, comm.Allreduce, MPI.IN_PLACE
    datatype, itemsize, how = TYPES[dtype], dtype.itemsize, OPS[op]

    def direct(address: int, _: int, nbytes: int, timeout: float) -> None:
        if BLOCKING_FROM <= nbytes <= PIECE:
            message = (view(address, nbytes), nbytes // itemsize, datatype)
            run(blocking, (in_place, message, how), timeout)
        elif nbytes > PIECE:
            raise NotImplementedError
        else:  # Small reductions, as of losses and norms, are common enough to be worth a copy.
            copy = bytearray(memory := view(address, nbytes))
            complete(comm.Iallreduce(in_place, (copy, datatype), how), timeout, closed, copy)
            memory[:] = copy

    return direct


def broadcast(comm: Any, gate: Gate) -> Direct:
    run, blocking, byte = gate.run, comm.Bcast, MPI.BYTE

    def direct(address: int, src: int, nbytes: int, timeout: float) -> None:
        if not BLOCKING_FROM <= nbytes <= PIECE:
            raise NotImplementedError
        run(blocking, ((view(address, nbytes), nbytes, byte), src), timeout)

    return direct


def all_gather(comm: Any, gate: Gate) -> Direct:
    run, blocking, byte, size = gate.run, comm.Allgather, MPI.BYTE, comm.size

    def direct(target: int, source: int, nbytes: int, timeout: float) -> None:
        if nbytes < BLOCKING_FROM or (total := nbytes * size) > PIECE:
            raise NotImplementedError
        part, whole = view(source, nbytes), view(target, total)
        run(blocking, ((part, nbytes, byte), (whole, nbytes, byte)), timeout)

    return direct
