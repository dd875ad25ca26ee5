"""Derives views and their groups from a mesh: slices, flatten, unflatten and CPU groups."""

import dataclasses
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from meshcore._comm.group import Group
from meshcore._layout import shapes, strides
from meshcore._layout.layout import Dim, Layout
from meshcore._mesh.family import Dimension, Family, describe_ranks
from meshcore._plugins.choice import BackendArgument, Choice, merge, per_dimension
from meshcore._util.formatting import format_quoted
from meshcore._world import devices
from meshcore.backend import NativeBackend, Options
from meshcore.errors import BackendUnavailableError, MeshError

Dims = tuple[Dimension, ...]


def flattened_within(family: Family, dims: Dims) -> dict[str, Dimension]:
    """The flattened dimensions that a mesh of `dims` can be sliced by."""
    axes = [dim.axis for dim in dims]
    return {n: dim for n, dim in family.flattened.items() if strides.spans(axes, dim.axis)}


def find(family: Family, dims: Dims, wanted: Dim) -> Dimension:
    """The dimension with this name or index. A name may be that of a flattened dimension."""
    if not isinstance(wanted, str):
        return dims[shapes.dimension_index(wanted, [d.name for d in dims if d.name], len(dims))]
    for dim in dims:
        if dim.name == wanted:
            return dim
    flattened = flattened_within(family, dims)
    if wanted not in flattened:
        names = [dim.name for dim in dims if dim.name]
        raise shapes.no_dimension_error(wanted, [*dict.fromkeys([*names, *flattened])], len(dims))
    return flattened[wanted]


def select(family: Family, dims: Dims, wanted: Sequence[Dim]) -> Dims:
    chosen = tuple([find(family, dims, name) for name in wanted])
    if len(chosen) > 1:
        # Compare names too, since a dimension of size 1 never overlaps another by its strides.
        parts = [part or id(dim) for dim in chosen for part in dim.parts]
        if len(set(parts)) < len(parts) or not strides.independent(dim.axis for dim in chosen):
            raise _overlap_error(wanted, chosen, dims)
    return chosen


def _overlap_error(wanted: Sequence[Dim], chosen: Dims, dims: Dims) -> MeshError:
    valid = format_quoted(dim.name or index for index, dim in enumerate(dims))
    for (i, first), (j, second) in combinations(enumerate(chosen), 2):
        if first is second:
            return MeshError(f"{tuple(wanted)} repeats {wanted[j]!r}. Take each once, of: {valid}.")
        shared = set(first.parts) & set(second.parts) - {None}
        if shared or not strides.independent([first.axis, second.axis]):
            return MeshError(
                f"The dimensions {wanted[i]!r} and {wanted[j]!r} overlap, so they form no grid. "
                f"Leave one out. The mesh's own dimensions are {valid}."
            )
    return MeshError(f"The dimensions {tuple(wanted)} overlap. The mesh's own are {valid}.")


def members_along(family: Family, axis: strides.Axis) -> tuple[int, ...] | None:
    """The ranks of this rank's group along `axis`, or None if this rank is not in the mesh."""
    position = family.layout._position(family.world.rank)
    if position is None:
        return None
    return family.layout._along(axis, strides.origin([axis], position))


def _joint_name(dims: Dims) -> str | None:
    names = [dim.name for dim in dims if dim.name]
    return "_".join(names) if len(names) == len(dims) else None


def _inherited(family: Family, dims: Dims) -> Choice:
    return merge(map(family.inherited, dims), family.default)


def flatten(family: Family, dims: Dims, name: str | None, backend: BackendArgument) -> Dimension:
    family.world.require_open()
    name = _joint_name(dims) if name is None else shapes.as_name(name)
    if len(dims) == 1 and name == dims[0].name and backend is None:
        return dims[0]
    axis = strides.concatenate(dim.axis for dim in dims)
    parts = tuple(part for dim in dims for part in dim.parts)
    choice = _inherited(family, dims).for_dimension(backend)
    if known := family.flattened.get(name or ""):
        other_backend = known.choice.overridden(backend) not in (
            known.choice,
            dataclasses.replace(known.choice, real=None),
        )
        if (known.axis, known.parts) == (axis, parts) and not other_backend:
            return known
        backend_note = ", with another backend" if other_backend else ""
        raise MeshError(
            f"{name!r} already names {format_quoted(known.parts)} flattened{backend_note}. "
            f"Choose a name other than {format_quoted(_taken_names(family))}."
        )
    if name in _taken_names(family):
        raise MeshError(
            f"{name!r} is already a dimension of this mesh. "
            f"Choose a name other than {format_quoted(_taken_names(family))}."
        )
    members = members_along(family, axis)
    group = None
    if members and backend is None:
        group = group_over(family, dims, name)
    elif members:
        group = family.open(family.request(members, choice, name or "flattened"))
    flat = Dimension(name, axis, choice, group, parts)
    family.add_derived([flat])
    if name is not None:
        family.flattened[name] = flat
    return flat


def _taken_names(family: Family) -> list[str]:
    return [*(dim.name for dim in family.dims if dim.name), *family.flattened]


def group_over(family: Family, dims: Dims, name: str | None = None) -> Group:
    """The group along `dims`, which is real even if they are fake. The rank must be a member."""
    if len(dims) == 1 and dims[0].group and not dims[0].group.unused:
        if name is not None:
            dims[0].group.add_label(f"dimension {name!r}")
        return dims[0].group
    key = tuple((dim.axis, dim.group) for dim in dims)
    if key not in family.on_demand:
        axis = strides.concatenate(dim.axis for dim in dims)
        members = members_along(family, axis) or ()
        label = name or _joint_name(dims) or "flattened"
        request = family.request(members, _inherited(family, dims), label)
        family.on_demand[key] = axis, family.open(request)
    return family.on_demand[key][1]


def cpu_group_over(family: Family, dims: Dims, *, share: bool) -> Group:
    choice = _inherited(family, dims)
    groups = family.world.groups
    if len(dims) == 1 and dims[0].group:
        own = [dims[0].group.backend]
    else:
        own = groups.candidates(choice, family.device.type)
    # All members must take the same way, and on mixed devices their candidates differ.
    serves_cpu = not family.device_types and all("cpu" in b.device_types for b in own)
    if share and serves_cpu:
        return group_over(family, dims)
    key = ("cpu", *((dim.axis, dim.group) for dim in dims))
    if share and key in family.on_demand:
        return family.on_demand[key][1]

    if not (serves_cpu and all(isinstance(backend, NativeBackend) for backend in own)):
        timeout = choice.timeout
        if timeout == family.world.choice_for(family.device.type).timeout:
            timeout = family.world.choice_for("cpu").timeout  # torch's default is longer there.
        choice = Choice(None, Options(timeout=timeout))
    choice = Choice(choice.name, dataclasses.replace(choice.options, share=share))
    if not share and not any(
        isinstance(b, NativeBackend) for b in groups.candidates(choice, "cpu")
    ):
        raise BackendUnavailableError(
            "get_cpu_group(share=False) needs a native CPU backend. Install torch-meshcore-gloo."
        )
    axis = strides.concatenate(dim.axis for dim in dims)
    request = family.request(members_along(family, axis) or (), choice, _joint_name(dims) or "cpu")
    group = family.open(
        dataclasses.replace(
            request,
            device=devices.CPU,
            mixture="",
            label=f"the CPU side of {request.label}",
            description=f"{request.description}_cpu",
            prefer_native=not share,
        )
    )
    family.on_demand[key if share else group] = axis, group
    return group


def unflatten(
    family: Family, dims: Dims, which: Dim, sizes: Any, names: Any, backend_override: object
) -> Dims:
    world = family.world
    world.require_open()
    index = shapes.dimension_index(which, [dim.name for dim in dims if dim.name], len(dims))
    whole, others = dims[index], dims[:index] + dims[index + 1 :]
    shape = shapes.as_shape(sizes, may_infer=True)
    shape = shapes.fit_shape(shape, strides.extent(whole.axis), f"dimension {which!r}")
    if any(dim.name is None for dim in others):
        raise MeshError("A mesh's dimensions are all named or all unnamed. Pass mesh_dim_names.")
    new_names = shapes.as_names(() if names is None else names, len(shape)) or ()
    all_names = [*(dim.name for dim in others), *new_names]
    shapes.as_names(all_names, len(all_names))  # The new names must differ from the other ones,
    shapes.as_shape([1] * len(all_names))  # and there must not be too many dimensions.
    axes = strides.divide(whole.axis, shape)
    if axes is None:
        raise MeshError(
            f"Dimension {which!r} joins parts of the sizes {tuple(s for s, _ in whole.axis)} that "
            f"are not adjacent, so the shape {shape} has no form as sizes and strides. Choose "
            "sizes that split or join those parts, or build DeviceMesh from an explicit grid."
        )
    choices = per_dimension(_inherited(family, (whole,)), backend_override, new_names, len(shape))
    groups: list[Group | None] = [None] * len(shape)
    if members := members_along(family, whole.axis):
        described = f"{Layout(shape, new_names)._describe()} over {describe_ranks(members)}"
        claims = {"mesh": described, **family.claims(choices, new_names)}
        timeout = max(choice.timeout for choice in choices)
        requests = [
            family.request(members_along(family, axis) or (), choice, name)
            for name, axis, choice in zip(new_names, axes, choices, strict=True)
        ]
        purpose = "unflattening a dimension"
        all_open = all(map(world.groups.has, requests))
        with world.collective(members, purpose, timeout, claims, all_open=all_open) as agreement:
            family.compare_within_type(agreement, choices, new_names)
            groups = [world.groups.open(agreement, f"dim{i}", r) for i, r in enumerate(requests)]
    family.on_demand |= {g: (axis, g) for axis, g in zip(axes, groups, strict=True) if g}
    pieces = [
        Dimension(name, axis, choice, group, (name,))
        for name, axis, choice, group in zip(new_names, axes, choices, groups, strict=True)
    ]
    family.add_derived(pieces)
    return (*dims[:index], *pieces, *dims[index + 1 :])


def concatenate(parts: Sequence[tuple[Family, Dims]]) -> Dims:
    """The dimensions of several views side by side, as a view of the first one's family."""
    family = parts[0][0]
    dims = tuple(dim for _, own in parts for dim in own)
    if any(o.world is not family.world or o.ranks != family.ranks for o, _ in parts):
        raise MeshError(
            "Only views of one mesh can be concatenated, or of meshes that list the same ranks of "
            "one world in the same order. Slice them all from one mesh."
        )
    names = shapes.as_names([dim.name for dim in dims], len(dims)) or ()
    if not strides.independent(dim.axis for dim in dims):
        raise _overlap_error(names, dims, family.dims)
    family.add_derived(dims)
    return dims


def as_root(family: Family, dims: Dims, layout: Layout) -> Family:
    """A family whose root has `layout`, with the groups of `dims` if this rank is in it."""
    root = Layout(layout.shape, layout.names, layout.ranks)
    member = root.coordinate(family.world.rank) is not None
    own = tuple(
        Dimension(dim.name, axis, family.inherited(dim), dim.group if member else None, (dim.name,))
        for dim, axis in zip(dims, root._axes, strict=True)
    )
    world, types = family.world, family.device_types
    return Family(
        world, family.device, family.default, root, own, rerooted=True, device_types=types
    )
