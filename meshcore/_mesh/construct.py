"""The ways to make a root mesh."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from meshcore._comm.connections.native import NativeConnection
from meshcore._comm.group import Group
from meshcore._control.agreement import Agreement
from meshcore._layout import shapes
from meshcore._layout.layout import Layout
from meshcore._mesh.family import Dimension, Family, describe_ranks
from meshcore._plugins.choice import BackendArgument, Choice, per_dimension, read_backend_argument
from meshcore._torch import tables
from meshcore._torch.compat import has_distributed, holds_values, real_tensors
from meshcore._torch.required_names import require_private_names
from meshcore._util.settings import Timeout, as_timeout
from meshcore._world import adopted, devices
from meshcore._world.default import default_world
from meshcore._world.state import WorldState
from meshcore._world.world import World, state_of
from meshcore.backend import NativeBackend, Options
from meshcore.errors import MeshError


@dataclass(frozen=True)
class Plan:
    """A constructor's arguments. `ranks` is None for the whole world in order."""

    device_type: object
    shape: tuple[int, ...]
    ranks: tuple[int, ...] | None
    names: Any
    backend: BackendArgument
    backend_override: object
    timeout: Timeout | None
    world: World | None


def read_grid(grid: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if isinstance(grid, torch.Tensor) and not holds_values(grid):
        raise MeshError("A fake or meta tensor holds no ranks. Pass the grid as nested lists.")
    with real_tensors():
        return shapes.read_grid(grid)


def connect_mesh(plan: Plan) -> Family:
    """Collective over the world. Arguments that are wrong in any world are refused first."""
    require_private_names()
    device_type = devices.as_device_type(plan.device_type)
    plan = dataclasses.replace(plan, names=shapes.as_names(plan.names, len(plan.shape)))
    timeout = read_backend_argument(plan.backend)[1].timeout or plan.timeout
    _choices(plan, Choice(None, Options(timeout=1)))
    if plan.world is not None:
        return _connect_in(state_of(plan.world), plan, device_type)
    with default_world(device_type or "auto", timeout) as world:
        return _connect_in(world, plan, device_type)


def _choices(plan: Plan, inherited: Choice) -> tuple[Choice, list[Choice]]:
    if plan.timeout is not None:
        inherited = inherited.timed(as_timeout(plan.timeout))
    default = inherited.overridden(plan.backend)
    return default, per_dimension(default, plan.backend_override, plan.names, len(plan.shape))


def _lay_out(plan: Plan, size: int) -> Layout:
    if plan.ranks is None:
        return Layout(shapes.fit_shape(plan.shape, size, "the world"), plan.names)
    if max(plan.ranks) >= size:
        raise MeshError(
            f"The mesh holds rank {max(plan.ranks)}, but the world has only ranks 0 to {size - 1}. "
            "Change the grid, or start more ranks."
        )
    return Layout(plan.shape, plan.names, plan.ranks)


def _connect_in(world: WorldState, plan: Plan, device_type: str | None) -> Family:
    device_type = device_type or world.wanted_device.type
    default, choices = _choices(plan, world.choice)
    labels = plan.names or range(len(plan.shape))
    timeout = max(choice.timeout for choice in (default, *choices))
    # A misfit is raised only after the ranks have compared notes: it may be this rank's alone.
    try:
        layout, misfit = _lay_out(plan, world.size), None
        described = layout._describe()
    except MeshError as error:
        layout, misfit = Layout((1,)), error
        described = f"{plan.shape}, which does not fit the world"
    if layout._table.listed:
        described += f" over {describe_ranks(layout._table.listed)}"
    family = Family(world, torch.device(device_type), default, layout)
    claims = {"mesh": described, "device type": device_type, **family.claims(choices, labels)}

    def prepare() -> None:
        if misfit:
            raise misfit
        for choice in choices:
            world.groups.candidates(choice, device_type)[0].start()
        family.device = world.device_for(device_type)

    if first := plan.world is None and world.bridge is None and has_distributed():
        collective = world.installing(
            default, device_type, "making a mesh", timeout, claims, prepare
        )
    else:
        collective = world.collective(range(world.size), "making a mesh", timeout, claims)
    with collective as agreement:
        if not first:
            prepare()
        groups = [_open(family, agreement, i, labels[i], c) for i, c in enumerate(choices)]
    return _with_dims(family, choices, groups)


def _open(
    family: Family, agreement: Agreement, index: int, label: str | int, choice: Choice
) -> Group | None:
    world, layout = family.world, family.layout
    groups, step = world.groups, f"dim{index}"
    request = None
    if layout.coordinate(world.rank) is not None:
        request = family.request(layout.group(world.rank, index), choice, label)
    backend = groups.candidates(choice, family.device.type)[0]
    if not (isinstance(backend, NativeBackend) and backend.splits(choice.options_for(backend))):
        return groups.open(agreement, step, request) if request else None

    plain = Choice(backend.name, backend.options_class(timeout=choice.timeout))
    parent = groups.spanning(backend, world.size) or groups.open(
        agreement, f"{step}/parent", world.request_for_all(plain, family.device)
    )
    assert isinstance(parent.connection, NativeConnection)
    found = groups.find(request) if request else None
    if request and not found:
        return groups.open(agreement, step, request, split_from=parent.connection.native)
    skip = partial(_skip_split, backend, parent.connection.native, family.device)
    agreement.perform(f"splitting the world for dimension {label!r}", range(world.size), skip, id)
    return found


def _skip_split(backend: NativeBackend, parent: Any, device: torch.device) -> None:
    if device.index is not None:
        backend.bind_device(device)
    backend.skip_split(parent, device)


def _with_dims(family: Family, choices: Sequence[Choice], groups: Sequence[Group | None]) -> Family:
    names = family.layout.names or [None] * family.layout.ndim
    family.dims = tuple(
        Dimension(name, axis, choice, group, (name,))
        for name, axis, choice, group in zip(
            names, family.layout._axes, choices, groups, strict=True
        )
    )
    return family


def adopt_groups(given: Any, device_type: object, grid: Any, names: Any) -> Family:
    """A mesh over torch groups that exist. This does not communicate."""
    require_private_names()
    process_groups = list(given) if isinstance(given, list | tuple) else [given]
    wanted_type = devices.as_device_type(device_type)
    if tables.default_group() is None or not process_groups:
        raise MeshError(
            "from_group needs one live process group for each dimension. "
            "Call dist.init_process_group or meshcore.init first, and make them."
        )
    members = [adopted.members_of(group) for group in process_groups]
    if grid is None and len(members) > 1:
        raise MeshError("from_group needs the grid of ranks, mesh=, to go with several groups.")
    shape, ranks = read_grid(members[0] if grid is None else grid)
    layout = Layout(shape, names, ranks)
    _check_against_grid(members, layout, tables.default_group().rank())

    with default_world(wanted_type or "auto", None) as world:
        _lay_out(Plan(None, shape, ranks, None, None, None, None, None), world.size)
        device = adopted.device_in_use(
            world, wanted_type or world.wanted_device.type, process_groups[0]
        )
        groups = [
            adopted.adopt_group(world, group, device, f"dimension {label!r}")
            for group, label in zip(process_groups, layout.names or range(len(shape)), strict=True)
        ]
    choices = [adopted.choice_behind(group) for group in groups]
    return _with_dims(Family(world, device, world.choice, layout), choices, groups)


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
