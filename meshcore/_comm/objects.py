"""Collectives of Python objects, built on collectives of bytes, which every backend has."""

import pickle
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshcore._comm import arguments
from meshcore._comm.calls import Calls
from meshcore._comm.connections.in_flight import block_until
from meshcore._torch.compat import real_tensors
from meshcore._util.formatting import format_error
from meshcore._util.signals import reraise_from_signal_handler
from meshcore.errors import MeshError

#: The payload's length, and whether it is the text of an error.
_HEADER = struct.Struct("<Q?")
_CPU = torch.device("cpu")


class _Pickled(NamedTuple):
    """A member whose object cannot be pickled sends the error instead, so that all raise."""

    payload: bytes
    error: Exception | None = None

    def header(self) -> bytes:
        return _HEADER.pack(len(self.payload), self.error is not None)


def all_gather(calls: Calls, obj: object) -> list[Any]:
    own = _pickled(obj)
    headers = [_HEADER.unpack(header) for header in _all_gather(calls, own.header())]
    longest = max(length for length, _ in headers)
    padded = _all_gather(calls, own.payload.ljust(longest, b"\0"))
    payloads = [part[:length] for part, (length, _) in zip(padded, headers, strict=True)]
    for rank, payload, (_, failed) in zip(calls.group.ranks, payloads, headers, strict=True):
        if failed:
            raise _pickling_error("all_gather_object", rank, payload) from own.error
    return [pickle.loads(payload) for payload in payloads]


def broadcast(calls: Calls, obj: object, src: int) -> Any:
    src = arguments.as_member(src, "src", calls.group.ranks)
    sends = src == calls.group.connection.spec.rank
    own = _pickled(obj) if sends else _Pickled(b"")
    length, failed = _HEADER.unpack(_broadcast(calls, own.header(), src))
    payload = memoryview(b"")
    if length:
        payload = _broadcast(calls, own.payload.ljust(length, b"\0"), src)
    if failed:
        raise _pickling_error("broadcast_object", calls.group.ranks[src], payload) from own.error
    return obj if sends or _has_no_peers(calls) else pickle.loads(payload)


def _pickled(obj: object) -> _Pickled:
    try:
        return _Pickled(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL))
    except Exception as error:
        reraise_from_signal_handler(error)
        return _Pickled(format_error(error).encode(errors="replace"), error)


def _pickling_error(operation: str, rank: int, reason: memoryview) -> MeshError:
    return MeshError(
        f"{operation} needs an object that can be pickled, but that of rank {rank} cannot "
        f"({bytes(reason).decode()}). Pass plain data. The communicator can still be used."
    )


def _has_no_peers(calls: Calls) -> bool:
    """In a simulated world nothing arrives, so this rank's object is used for every member."""
    return calls.group.backend.name == "fake"


def _all_gather(calls: Calls, data: bytes) -> list[memoryview]:
    size, length = len(calls.group.ranks), len(data)
    with real_tensors():
        part = _as_tensor(calls, data)
        whole = part.new_empty(size * length)
        calls.all_gather(whole, part)
        if _has_no_peers(calls):
            return [memoryview(data)] * size
        joined = _as_bytes(calls, whole)
    return [joined[start : start + length] for start in range(0, size * length, length)]


def _broadcast(calls: Calls, data: bytes, src: int) -> memoryview:
    with real_tensors():
        t = _as_tensor(calls, data)
        calls.broadcast(t, src)
        return _as_bytes(calls, t)


def _as_tensor(calls: Calls, data: bytes) -> Tensor:
    t = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    devices = calls.group.connection.devices
    return t if devices is None or _CPU in devices else t.to(calls.group.connection.spec.device)


def _as_bytes(calls: Calls, t: Tensor) -> memoryview:
    data = bytearray(t.numel())
    torch.frombuffer(data, dtype=torch.uint8).copy_(t)
    group = calls.group
    if group.on_stream:  # An abort also unblocks the copy, and the bytes are then garbage.
        block_until(lambda: bool(group.error) or not group.connection.device_has_failed())
        group.check_healthy()
    return memoryview(data)
