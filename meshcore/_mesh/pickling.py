"""A mesh's pickled form. It holds plain values only, so that `weights_only=True` can load it."""

import functools
from dataclasses import asdict, dataclass
from typing import Any

import torch

from meshcore._layout.layout import Layout
from meshcore._layout.strides import Axis
from meshcore._mesh.family import Dimension, Family
from meshcore._mesh.registry import MeshRegistry, describe_backends
from meshcore._mesh.views import Dims
from meshcore._world.state import WorldState
from meshcore._world.world import World, state_of
from meshcore.errors import MeshError

_FORMAT = 1


@dataclass(frozen=True)
class Saved:
    device_type: str
    root_shape: tuple[int, ...]
    root_names: tuple[str, ...] | None
    #: None if the ranks are 0, 1, 2 and so on.
    root_ranks: tuple[int, ...] | None
    root_backends: str
    #: Each dimension's sizes and strides within the root, and its name.
    dims: tuple[tuple[Axis, str | None], ...]
    allow_permuted: bool
    #: The rank that saved the mesh. A sub-mesh loaded outside a job shows that rank's part.
    rank: int
    #: The groups' names. torch's compile cache is keyed by pickles, and its code names groups.
    groups: tuple[str, ...]


def save(family: Family, dims: Dims, *, allow_permuted: bool) -> dict[str, Any]:
    root = family.layout
    saved = Saved(
        family.device.type,
        root.shape,
        root.names,
        root._table.listed,
        describe_backends(family),
        tuple((dim.axis, dim.name) for dim in dims),
        allow_permuted,
        family.world.rank,
        tuple(dim.group.name for dim in dims if dim.group),
    )
    return {"format": _FORMAT, **asdict(saved)}


def load(state: dict[str, Any]) -> tuple[Family, Dims, bool]:
    """This rank's view of the same mesh in the default world, or else one without groups."""
    if state["format"] != _FORMAT:
        raise MeshError(
            f"This mesh was pickled in format {state['format']}, and this meshcore reads "
            f"format {_FORMAT}. Upgrade torch-meshcore."
        )
    saved = Saved(**{name: value for name, value in state.items() if name != "format"})
    root = Layout(saved.root_shape, saved.root_names, saved.root_ranks)
    family, dims = _attached(saved, root) or _detached(saved, root)
    return family, dims, saved.allow_permuted


def _attached(saved: Saved, root: Layout) -> tuple[Family, Dims] | None:
    """The view in the default world that best matches the saved one, if there is any."""
    world = WorldState.default
    if world is None:
        return None
    families = MeshRegistry.of(world).recall(saved.device_type, root)
    found = []
    for family in families:
        if dims := _view_in(family, saved):
            found.append((family, dims))

    def match_quality(view: tuple[Family, Dims]) -> tuple[object, ...]:
        family, dims = view
        worst = min(_preference(dim, saved) for dim in dims)
        return worst, describe_backends(family) == saved.root_backends

    return max(found, key=match_quality, default=None)


def _view_in(family: Family, saved: Saved) -> Dims | None:
    if tuple((dim.axis, dim.name) for dim in family.dims) == saved.dims:
        return family.dims
    known = [*family.dims, *reversed(family.derived.values())]
    dims = []
    for wanted in saved.dims:
        matching = [dim for dim in known if (dim.axis, dim.name) == wanted]
        if not matching:
            return None
        dims.append(max(matching, key=lambda dim: _preference(dim, saved)))
    return tuple(dims)


def _preference(dim: Dimension, saved: Saved) -> tuple[bool, ...]:
    """Prefer a healthy group, then the one with the saved name, then one that is not fake."""
    group = dim.group
    return (not group.error, group.name in saved.groups, not group.unused) if group else ()


def _detached(saved: Saved, root: Layout) -> tuple[Family, Dims]:
    world = _no_world(saved.rank)

    def without_groups(dims: Any) -> Dims:
        return tuple(Dimension(name, axis, world.choice, None, (name,)) for axis, name in dims)

    own = without_groups(zip(root._axes, root.names or [None] * root.ndim, strict=True))
    family = Family(world, torch.device(saved.device_type), world.choice, root, own, detached=True)
    return family, without_groups(saved.dims)


@functools.cache
def _no_world(rank: int) -> WorldState:
    """A placeholder world, every use of which raises."""
    world = state_of(World.simulated(rank + 1, rank))
    world.error = MeshError(
        "This mesh was loaded when the job had no such mesh, so it has a shape but no rank and no "
        "groups. Make the mesh, and its flattened and unflattened views, before loading. Or take "
        "the saved part of a DTensor with to_local()."
    )
    return world
