"""Makes a root mesh: checks the arguments, agrees on them, and opens each dimension's group."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from meshcore._comm.connections.native import NativeConnection
from meshcore._comm.group import Group
from meshcore._layout import shapes
from meshcore._layout.layout import Layout
from meshcore._mesh.family import Dimension, Family, describe_ranks
from meshcore._plugins import catalog
from meshcore._plugins.choice import (
    BackendArgument,
    Choice,
    per_dimension,
    read_backend_argument,
    start_backend,
)
from meshcore._store.agreement import Agreement
from meshcore._torch import compat
from meshcore._torch.compat import has_distributed, holds_values, real_tensors
from meshcore._util.settings import Timeout, as_timeout
from meshcore._world import devices
from meshcore._world.default import default_world
from meshcore._world.state import WorldState
from meshcore._world.world import World, state_of
from meshcore.backend import NativeBackend, Options
from meshcore.errors import MeshError


@dataclass(frozen=True)
class MeshArguments:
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


def check_torch_release() -> None:
    """On a torch newer than any tested, check that the private names still exist."""
    if compat.RELEASE > compat.NEWEST_TESTED and has_distributed():
        from meshcore._torch.required_names import check_release

        check_release()


def connect_mesh(arguments: MeshArguments) -> Family:
    """Collective over the world. Invalid arguments raise before any world is started."""
    check_torch_release()
    device_type = devices.as_device_type(arguments.device_type)
    arguments = dataclasses.replace(
        arguments, names=shapes.as_names(arguments.names, len(arguments.shape))
    )
    timeout = read_backend_argument(arguments.backend)[1].timeout or arguments.timeout
    default, choices = _choices(arguments, Choice(None, Options(timeout=1)))  # This validates them.
    mixes = any(catalog.is_composite(choice.name) for choice in (default, *choices))
    if arguments.world is not None:
        return _connect_in(state_of(arguments.world), arguments, device_type, mixes)
    with default_world(
        device_type or "auto", timeout, first_backend=arguments.backend, mixes_devices=mixes
    ) as world:
        return _connect_in(world, arguments, device_type, mixes)


def _choices(arguments: MeshArguments, inherited: Choice) -> tuple[Choice, list[Choice]]:
    """The mesh's own backend choice, and that of each dimension."""
    if arguments.timeout is not None:
        inherited = inherited.timed(as_timeout(arguments.timeout))
    default = inherited.overridden(arguments.backend)
    return default, per_dimension(
        default, arguments.backend_override, arguments.names, len(arguments.shape)
    )


def _make_layout(arguments: MeshArguments, size: int) -> Layout:
    if arguments.ranks is None:
        return Layout(shapes.fit_shape(arguments.shape, size, "the world"), arguments.names)
    require_ranks_in_world(arguments.ranks, size)
    return Layout(arguments.shape, arguments.names, arguments.ranks)


def require_ranks_in_world(ranks: Sequence[int], size: int) -> None:
    if max(ranks) >= size:
        raise MeshError(
            f"The mesh holds rank {max(ranks)}, but the world has only ranks 0 to {size - 1}. "
            "Change the grid, or start more ranks."
        )


def _connect_in(
    world: WorldState, arguments: MeshArguments, device_type: str | None, names_composite: bool
) -> Family:
    device_type = device_type or world.wanted_device.type
    may_mix = (names_composite or world.mixes_devices) and not world.origin.simulated
    default, choices = _choices(arguments, world.choice_for("cpu" if may_mix else device_type))
    labels = arguments.names or range(len(arguments.shape))
    timeout = max(choice.timeout for choice in (default, *choices))
    # If the shape does not fit the world, raise only after the ranks have compared their
    # arguments. The other ranks may have passed a different shape, and would wait for this one.
    try:
        layout, shape_error = _make_layout(arguments, world.size), None
        described = layout._describe()
    except MeshError as error:
        layout, shape_error = Layout((1,)), error
        described = f"{arguments.shape}, which does not fit the world"
    if layout._table.listed:
        described += f" over {describe_ranks(layout._table.listed)}"
    device = torch.device(device_type)
    family = Family(world, device, default, layout, device_types=() if may_mix else None)
    claims = {"mesh": described, "device type": catalog.MIXED if may_mix else device_type}
    claims |= family.claims(choices, labels)

    def prepare() -> None:
        if shape_error:
            raise shape_error
        for choice in choices:
            start_backend(world.groups.candidates(choice, device_type)[0], choice, device_type)
        family.device = world.device_for(device_type)

    installs_world = arguments.world is None and world.bridge is None and has_distributed()
    if installs_world:
        collective = world.installing(
            default, device_type, "making a mesh", timeout, claims, prepare
        )
    else:
        collective = world.collective(range(world.size), "making a mesh", timeout, claims)
    with collective as agreement:
        if not installs_world:
            prepare()
        if may_mix:
            _learn_device_types(family, agreement, choices, labels)
        groups = [
            _open_dimension(family, agreement, index, labels[index], choice)
            for index, choice in enumerate(choices)
        ]
    return with_dims(family, choices, groups)


def _learn_device_types(
    family: Family, agreement: Agreement, choices: Sequence[Choice], labels: Sequence[str | int]
) -> None:
    from meshcore._world.mixed import gather_device_types

    family.device_types = gather_device_types(agreement, "mesh", family.device.type)
    family.compare_within_type(agreement, choices, labels)
    if len(set(family.device_types)) == 1:
        family.device_types = None


def _open_dimension(
    family: Family, agreement: Agreement, index: int, label: str | int, choice: Choice
) -> Group | None:
    """Find or connect this rank's group along one dimension. A rank outside the mesh gets None."""
    world, layout = family.world, family.layout
    groups, step = world.groups, f"dim{index}"
    request = None
    if layout.coordinate(world.rank) is not None:
        request = family.request(layout.group(world.rank, index), choice, label)
    backend = groups.candidates(choice, family.device.type)[0]
    if not (isinstance(backend, NativeBackend) and backend.splits(choice.options_for(backend))):
        return groups.open(agreement, step, request) if request else None

    if family.device_types:
        raise MeshError(
            f"{backend.name!r} cannot split its groups from a world of mixed devices. "
            "Leave that option out."
        )
    # The backend splits the group off a parent that spans the world. All ranks must take part in
    # the split, also those that need no new group.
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


def with_dims(family: Family, choices: Sequence[Choice], groups: Sequence[Group | None]) -> Family:
    names = family.layout.names or [None] * family.layout.ndim
    family.dims = tuple(
        Dimension(name, axis, choice, group, (name,))
        for name, axis, choice, group in zip(
            names, family.layout._axes, choices, groups, strict=True
        )
    )
    return family
