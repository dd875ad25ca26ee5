"""Collectives of Python objects, made of collectives of bytes, which every backend moves."""

import pickle
import struct
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from meshcore._comm import arguments
from meshcore._torch.compat import real_tensors
from meshcore._util.signals import reraise_from_signal_handler
from meshcore._util.wording import name_error
from meshcore.errors import MeshError

if TYPE_CHECKING:
    from meshcore._comm.group import Group

#: The payload's length, and whether it is the text of an error.
_HEADER = struct.Struct("<Q?")
_CPU = torch.device("cpu")


class _Pickled(NamedTuple):
    """A member that cannot pickle still takes part, so that all raise and stay in step."""

    payload: bytes
    error: Exception | None = None

    def header(self) -> bytes:
        return _HEADER.pack(len(self.payload), self.error is not None)


def all_gather(group: "Group", obj: object) -> list[Any]:
    own = _pickled(obj)
    headers = [_HEADER.unpack(header) for header in _all_gather(group, own.header())]
    padded = _all_gather(group, own.payload.ljust(max(length for length, _ in headers), b"\0"))
    payloads = [part[:length] for part, (length, _) in zip(padded, headers, strict=True)]
    if failures := {group.ranks[i]: payloads[i] for i, (_, bad) in enumerate(headers) if bad}:
        raise _refusal("all_gather_object", failures) from own.error
    return [pickle.loads(payload) for payload in payloads]


def broadcast(group: "Group", obj: object, src: int) -> Any:
    src = arguments.as_member(src, "src", group.ranks)
    sends = src == group.connection.spec.rank
    own = _pickled(obj) if sends else _Pickled(b"")
    length, failed = _HEADER.unpack(_broadcast(group, own.header(), src))
    payload = (
        _broadcast(group, own.payload.ljust(length, b"\0"), src) if length else memoryview(b"")
    )
    if failed:
        raise _refusal("broadcast_object", {group.ranks[src]: payload}) from own.error
    return obj if sends or _has_no_peers(group) else pickle.loads(payload)


def _pickled(obj: object) -> _Pickled:
    try:
        return _Pickled(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL))
    except Exception as error:
        reraise_from_signal_handler(error)
        return _Pickled(name_error(error).encode(errors="replace"), error)


def _refusal(operation: str, failures: dict[int, memoryview]) -> MeshError:
    rank, reason = next(iter(failures.items()))
    return MeshError(
        f"{operation} needs an object that can be pickled, but that of rank {rank} cannot "
        f"({bytes(reason).decode()}). Pass plain data. The communicator can still be used."
    )


def _has_no_peers(group: "Group") -> bool:
    """In a simulated world nothing arrives, so this rank's object stands for every member's."""
    return group.backend.name == "fake"


def _all_gather(group: "Group", data: bytes) -> list[memoryview]:
    size, length = len(group.ranks), len(data)
    with real_tensors():
        part = _as_tensor(group, data)
        whole = part.new_empty(size * length)
        group.calls.all_gather(whole, part)
        if _has_no_peers(group):
            return [memoryview(data)] * size
        joined = _as_bytes(group, whole)
    return [joined[start : start + length] for start in range(0, size * length, length)]


def _broadcast(group: "Group", data: bytes, src: int) -> memoryview:
    with real_tensors():
        t = _as_tensor(group, data)
        group.calls.broadcast(t, src)
        return _as_bytes(group, t)


def _as_tensor(group: "Group", data: bytes) -> Tensor:
    t, devices = torch.frombuffer(bytearray(data), dtype=torch.uint8), group.connection.devices
    return t if devices is None or _CPU in devices else t.to(group.connection.spec.device)


def _as_bytes(group: "Group", t: Tensor) -> memoryview:
    data = bytearray(t.numel())
    torch.frombuffer(data, dtype=torch.uint8).copy_(t)
    if group.on_stream:  # An abort also ends the copy's wait, and leaves bytes that mean nothing.
        group.require_sound()
    return memoryview(data)
