"""Giving a mesh to torch, in a way that cannot make DTensor compute something wrong."""

import weakref
from collections.abc import Hashable
from functools import partial
from itertools import pairwise
from typing import Any

from meshcore._comm.group import Group
from meshcore._layout import strides
from meshcore._layout.layout import Layout
from meshcore._mesh.family import Family, describe_ranks
from meshcore._mesh.views import Dims
from meshcore._torch import torch_mesh
from meshcore._world.state import WorldState
from meshcore.errors import MeshError

_exports: dict[WorldState, "Exports"] = {}


def export(family: Family, dims: Dims, layout: Layout, *, allow_permuted: bool) -> Any:
    world = family.world
    if not allow_permuted:
        for index, dim in enumerate(dims):
            if group := _unsorted_group(family.layout, dim.axis):
                raise MeshError(
                    f"Dimension {dim.name or index!r} has the group {describe_ranks(group)}, whose "
                    "ranks do not ascend. torch sorts the ranks of groups that it makes itself "
                    "(in its _flatten, and for FSDP's integer reshard_after_forward and separate "
                    "reduce-scatter group), which would silently corrupt results. Use an "
                    "ascending grid, or if you use none of those, to_torch(allow_permuted=True)."
                )
    for dim in dims:
        if dim.group:
            dim.group.require_sound()
    if world not in _exports:
        _exports[world] = Exports()
        world.on_close.append(lambda: _exports.pop(world))
    return _exports[world].get(family, dims, layout)


def _unsorted_group(root: Layout, axis: strides.Axis) -> tuple[int, ...] | None:
    """Any rank's group counts, so that all ranks refuse alike."""
    starts = [0]
    if root._table.listed:
        starts = sorted({strides.origin([axis], position) for position in range(root.size())})
    groups = (root._along(axis, start) for start in starts)
    return next((g for g in groups if any(a > b for a, b in pairwise(g))), None)


class Exports:
    """A world's torch meshes."""

    def __init__(self) -> None:
        self._made: weakref.WeakKeyDictionary[Family, dict[Hashable, Any]]
        self._made = weakref.WeakKeyDictionary()
        #: For each dimension as torch compares it: its groups, and the torch roots with each.
        self._uses: dict[Hashable, dict[Group, list[weakref.ref[Any]]]] = {}

    def get(self, family: Family, dims: Dims, layout: Layout) -> Any:
        axes = [dim.axis for dim in dims]
        member = dims[0].group is not None
        within_root = dims == family.dims or (member and strides.in_root_order(axes))
        mesh = self._made.get(family, {}).get(dims)
        if mesh is None:
            if not within_root:
                axes = list(strides.row_major(layout.shape))
            ranks = (family.layout if within_root else layout).ranks
            uses = {
                (ranks, family.device.type, axis, dim.name): dim.group
                for axis, dim in zip(axes, dims, strict=True)
                if dim.group
            }
            self._refuse_twins(uses)
            if within_root:
                root, mesh = self._root(family), self._view(family, dims)
            else:
                root = mesh = _build(family, dims, axes, ranks=ranks, permuted=True)
            self._made.setdefault(family, {})[dims] = mesh
            for use, group in uses.items():
                self._uses.setdefault(use, {}).setdefault(group, []).append(weakref.ref(root))
        if within_root and member:
            for name, flat in family.flattened.items():
                sound = not (flat.group and flat.group.refusal)
                if sound and _unsorted_group(family.layout, flat.axis) is None:
                    torch_mesh.record_flattened(
                        self._root(family), name, self._view(family, (flat,))
                    )
        return mesh

    def _root(self, family: Family) -> Any:
        made = self._made.setdefault(family, {})
        if "root" not in made:
            layout = family.layout
            listed = layout._table.listed
            permuted = listed is not None and list(listed) != sorted(listed)
            made["root"] = _build(
                family, family.dims, layout._axes, ranks=layout.ranks, permuted=permuted
            )
        return made["root"]

    def _view(self, family: Family, dims: Dims) -> Any:
        root, made = self._root(family), self._made[family]
        if dims == family.dims:
            return root
        if ("view", dims) not in made:
            made["view", dims] = _build(family, dims, [dim.axis for dim in dims], root=root)
        return made["view", dims]

    def _refuse_twins(self, uses: dict[Any, Group]) -> None:
        """torch's meshes compare equal whatever their groups, and DTensor caches by equality."""
        for use, group in uses.items():
            known = self._uses.get(use, {})
            twins = [g for g in known if g is not group and not _was_retimed(g, group)]
            if not twins:
                continue
            self._made.clear()
            torch_mesh.drop_unused_meshes()
            if any(root() is not None for twin in twins for root in known[twin]):
                raise MeshError(
                    f"A torch mesh that is still in use has the same ranks and the same dimension "
                    f"{use[-1]!r} as this one, but another group (that one has failed, or its "
                    "backend, options or timeout differ). DTensor cannot tell the two apart, and "
                    "would send this mesh's traffic over the other's groups. Drop the old mesh and "
                    "the models on it, or give this mesh other dimension names."
                )
            self._uses[use] = {g: roots for g, roots in known.items() if g not in twins}


def _was_retimed(old: Group, new: Group) -> bool:
    """Whether only `set_timeout` kept the two from being one group. Either then serves."""
    shared = old.key is not None and old.key == new.key and new.connection.spec.options.share
    return shared and not old.refusal


def _build(family: Family, dims: Dims, axes: Any, **place: Any) -> Any:
    names = tuple(dim.name for dim in dims if dim.name) or None
    groups = [dim.group for dim in dims if dim.group]
    # A root also holds the groups of dimensions that its view does not use, and that may be closed.
    live = {group.name: group.process_group() for group in groups if not group.stopped}
    mesh = torch_mesh.build(
        family.device.type, axes, names, [g.name for g in groups], live, **place
    )
    root = weakref.ref(place.get("root", mesh))
    for group in groups:
        group.on_close.append(partial(_release, root, group.name))
    return mesh


def _release(root: weakref.ref[Any], name: str) -> None:
    if (mesh := root()) is not None:
        torch_mesh.release_group(mesh, name)
