"""Finds a group's islands, and connects the parts that `TwoLevelTransport` runs on."""

import contextlib
from typing import Any

import torch

from meshcore import BackendUnavailableError, ConnectPart, GroupSpec, Transport
from meshcore_two_level._collectives import REDUCIBLE, Collectives
from meshcore_two_level._islands import Islands, number_in_order
from meshcore_two_level._transport import TwoLevelTransport

_CPU = torch.device("cpu")


def connect(spec: GroupSpec, connect_part: ConnectPart, inner: Any, outer: Any) -> Transport:
    """`inner` and `outer` are backend arguments."""
    islands, island = _connect_island(spec, connect_part, inner)
    everyone, lane = island, None
    if islands.count > 1 or spec.device != _CPU:
        everyone = connect_part("everyone", range(spec.size), _CPU, outer)
    if islands.count > 1 and islands.index < islands.lanes:
        members = [members[islands.index] for members in islands.members]
        lane = connect_part(f"lane{islands.index}", members, _CPU, outer)
    held = [island.supports("all_reduce", dtype, "sum") for dtype in REDUCIBLE]
    held = spec.agree("dtypes", held, lambda rows: list(map(all, zip(*rows, strict=True))))
    dtypes = {dtype for dtype, by_all in zip(REDUCIBLE, held, strict=True) if by_all}
    return TwoLevelTransport(Collectives(islands, spec.device, island, lane), everyone, dtypes)


def _connect_island(
    spec: GroupSpec, connect_part: ConnectPart, backend: Any
) -> tuple[Islands, Transport]:
    """Accelerators of one kind form one island if a backend serves them all, else one per host."""
    # ROCm's devices are called "cuda" too, but RCCL and NCCL do not connect.
    kind = f"{spec.device.type} {'hip' if spec.device.type == 'cuda' and torch.version.hip else ''}"
    island = None
    if not spec.one_host:
        alike = Islands(spec.agree("kinds", kind, number_in_order), spec.rank)
        if spec.device != _CPU:
            with contextlib.suppress(BackendUnavailableError):
                island = connect_part(f"kind{alike.own}", alike.neighbours, spec.device, backend)
    place = kind if island else f"{kind} {spec.host}"
    islands = Islands(spec.agree("islands", place, number_in_order), spec.rank)
    name = f"island{islands.own}"
    return islands, island or connect_part(name, islands.neighbours, spec.device, backend)
