"""`check_replicas`: finds the ranks whose copies of a parameter differ."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from meshcore._mesh.checksums import checksums
from meshcore._store.identity import RankSet, digest
from meshcore._util.formatting import format_ranks, printable
from meshcore.errors import MeshError, MismatchError, UnsupportedError

T = TypeVar("T")

_MAX_SIDES = 6


@dataclass(frozen=True)
class _Copy:
    """This rank's copy of a parameter."""

    name: str
    #: Equal on the ranks whose copies must be equal.
    replicas: str
    checksum: bytes


def check_replicas(module: nn.Module, mesh: DeviceMesh | None = None) -> None:
    """Raise `MismatchError` on every rank if copies of a parameter differ in any bit.

    It is collective over `mesh`, or else over DDP's group or the default group. Among those ranks,
    an ordinary parameter must be equal on all, and a DTensor along its replicated dimensions. Only
    checksums are sent. The error names the first parameter that differs, and its `ranks` holds the
    minority, or no rank in a tie.
    """
    if not isinstance(module, nn.Module):
        raise MeshError(f"check_replicas takes a torch.nn.Module, got {type(module).__name__}.")
    if any(isinstance(part, FullyShardedDataParallel) for part in module.modules()):
        raise UnsupportedError(
            "check_replicas cannot tell FSDP1's shards from copies. Use fully_shard."
        )
    groups, copies = _groups(module, mesh), _copies(module)
    rank = dist.get_rank() if mesh is None else mesh.get_rank()
    # Objects go through the current device, which a DDP script need not have set.
    indices = (parameter.device.index for parameter in module.parameters() if not parameter.is_cpu)
    with torch.accelerator.device_index(next(indices, None)):
        _compare(rank, copies, groups)


def _compare(rank: int, copies: list[_Copy], groups: Sequence[dist.ProcessGroup | None]) -> None:
    totals: defaultdict[str, Any] = defaultdict(lambda: hashlib.blake2b(digest_size=8))
    for copy in copies:
        totals[copy.replicas].update(copy.name.encode(errors="backslashreplace") + copy.checksum)
    own = {replicas: total.digest() for replicas, total in totals.items()}

    sides: defaultdict[str, defaultdict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
    for other, theirs in sorted(_gather(rank, own, groups).items()):
        for replicas, total in theirs.items():
            sides[replicas][total].append(other)
    differing = {key: list(found.values()) for key, found in sides.items() if len(found) > 1}
    if differing:
        # One rank of each side sends its checksums, so that a large job sends little.
        speaks = any(side[0] == rank for found in differing.values() for side in found)
        raise _mismatch(differing, _gather(rank, copies if speaks else [], groups))


def _groups(module: nn.Module, mesh: DeviceMesh | None) -> list[dist.ProcessGroup | None]:
    if mesh is not None:
        if not isinstance(mesh, DeviceMesh):
            raise MeshError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}.")
        return list(mesh.get_all_groups())
    if not dist.is_initialized():
        raise MeshError("check_replicas needs a mesh, or torch's default group.")
    wrappers = [m for m in module.modules() if isinstance(m, DistributedDataParallel)]
    return [wrappers[0].process_group if wrappers else None]


def _copies(module: nn.Module) -> list[_Copy]:
    ignored = {id(parameter) for parameter in _ignored_by_ddp(module)}
    named = [(name, p) for name, p in module.named_parameters() if id(p) not in ignored]
    sets: dict[object, str] = {}
    names, keys, tensors = [], [], list[Tensor]()
    for name, parameter in named:
        if isinstance(parameter, nn.parameter.UninitializedParameter) or parameter.is_meta:
            raise MeshError(f"{name} has no values yet. Initialize the model first.")
        tensor, replicas = parameter.detach(), "all"
        if isinstance(tensor, DTensor):
            layout = id(tensor.device_mesh), tensor.placements
            if layout not in sets:
                sets[layout] = _replicas_of(tensor)
            tensor, replicas = tensor.to_local(), sets[layout]
        if replicas:
            names.append(name)
            keys.append(replicas)
            tensors.append(tensor)
    return list(map(_Copy, names, keys, checksums(tensors)))


def _ignored_by_ddp(module: nn.Module) -> Iterator[nn.Parameter]:
    for wrapper in module.modules():
        if isinstance(wrapper, DistributedDataParallel):
            named = wrapper.module.named_parameters()
            yield from (p for name, p in named if name in wrapper.parameters_to_ignore)


def _replicas_of(tensor: DTensor) -> str:
    """Empty if no other rank holds this shard."""
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return ""
    placed = zip(tensor.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else at for placement, at in placed)
    with torch.device("cpu"):
        ranks = tensor.device_mesh.mesh[index].flatten().tolist()
    return digest(RankSet.of(ranks)) if len(ranks) > 1 else ""


def _gather(rank: int, value: T, groups: Sequence[dist.ProcessGroup | None]) -> dict[int, T]:
    """Every rank's value. Gathering along each dimension in turn needs no new group."""
    values = {rank: value}
    for group in groups:
        parts: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(parts, values, group)
        values = {other: found for part in parts for other, found in part.items()}
    return values


def _mismatch(
    differing: dict[str, list[list[int]]], copies: dict[int, list[_Copy]]
) -> MismatchError:
    """`differing` has, for each set of replicas, the lists of ranks that agree on everything."""
    order = {c.name: index for rank in sorted(copies) for index, c in enumerate(copies[rank])}
    found: defaultdict[str, list[list[list[int]]]] = defaultdict(list)
    for replicas, sides in differing.items():
        sums = [{c.name: c.checksum for c in copies[s[0]] if c.replicas == replicas} for s in sides]
        for name in set().union(*sums):
            holders: defaultdict[bytes | None, list[int]] = defaultdict(list)
            for side, own in zip(sides, sums, strict=True):
                holders[own.get(name)] += side
            if len(holders) > 1:
                found[name].append(sorted(holders.values(), key=len, reverse=True))
    if not found:
        return MismatchError("ranks hold the same parameters in different orders.")
    first = min(found, key=lambda name: (order[name], name))
    minority, lines = set[int](), []
    for largest, *others in found[first]:
        if len(largest) > len(others[0]):
            odd = [rank for side in others for rank in side]
            minority.update(odd)
            lines.append(f"The minority is {format_ranks(odd)}, against {format_ranks(largest)}.")
        else:
            listed = "; ".join(map(format_ranks, [largest, *others][:_MAX_SIDES]))
            lines.append(f"No value has a majority. These differ: {listed}.")
    others_too = f", the first of {len(found):,} that do" if len(found) > 1 else ""
    headline = f"replicas differ in the parameter {printable(first)}{others_too}."
    advice = "Suspect a rank that skipped a step or started from other values, or its device."
    return MismatchError("\n  ".join([headline, *lines[:_MAX_SIDES], advice]), ranks=minority)
