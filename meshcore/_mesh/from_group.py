"""`DeviceMesh.from_group`: a root mesh over torch groups that the user has made."""

from collections.abc import Sequence
from typing import Any

from meshcore._layout.layout import Layout
from meshcore._mesh.construct import (
    check_torch_release,
    read_grid,
    require_ranks_in_world,
    with_dims,
)
from meshcore._mesh.family import Family, describe_ranks
from meshcore._torch import tables
from meshcore._world import adopted, devices
from meshcore._world.default import default_world
from meshcore.errors import MeshError


def adopt_groups(given: Any, device_type: object, grid: Any, names: Any) -> Family:
    """Make a mesh over existing torch groups. This does not communicate."""
    check_torch_release()
    process_groups = list(given) if isinstance(given, list | tuple) else [given]
    wanted_type = devices.as_device_type(device_type)
    if tables.default_group() is None or not process_groups:
        raise MeshError(
            "from_group needs one live process group for each dimension. "
            "Call dist.init_process_group or meshcore.init first, and make them."
        )
    members = [adopted.members_of(group) for group in process_groups]
    if grid is None and len(members) > 1:
        raise MeshError("from_group needs the grid of ranks, mesh=, when given several groups.")
    shape, ranks = read_grid(members[0] if grid is None else grid)
    layout = Layout(shape, names, ranks)
    _check_against_grid(members, layout, tables.default_group().rank())

    with default_world(wanted_type or "auto", None) as world:
        require_ranks_in_world(ranks, world.size)
        device = adopted.device_in_use(
            world, wanted_type or world.wanted_device.type, process_groups[0]
        )
        labels = layout.names or range(len(shape))
        groups = [
            adopted.adopt_group(world, group, device, f"dimension {label!r}")
            for group, label in zip(process_groups, labels, strict=True)
        ]
    choices = [adopted.choice_behind(group) for group in groups]
    return with_dims(Family(world, device, world.choice, layout), choices, groups)


def _check_against_grid(members: Sequence[tuple[int, ...]], layout: Layout, rank: int) -> None:
    if len(members) != layout.ndim:
        raise MeshError(
            f"The grid has {layout.ndim} dimension(s), and needs a group for each, "
            f"got {len(members)}."
        )
    for index, found in enumerate(members):
        expected = layout.group(rank, index)
        if found != expected:
            label = layout.names[index] if layout.names else index
            raise MeshError(
                f"The group for dimension {label!r} has the ranks {describe_ranks(found)}, but the "
                f"grid gives rank {rank} the ranks {describe_ranks(expected)} there. Pass the "
                "groups in the order of the dimensions, each with its ranks in the grid's order."
            )
