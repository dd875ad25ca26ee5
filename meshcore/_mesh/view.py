"""`View`: a mesh's state, its identity, and all that torch's side of it asks for."""

import itertools
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Self

from meshcore._layout import strides
from meshcore._layout.layout import Layout
from meshcore._mesh import pickling, refusals, views
from meshcore._mesh.family import Family
from meshcore._mesh.registry import Geometry, MeshRegistry
from meshcore._mesh.views import Dims
from meshcore._torch.compat import has_distributed
from meshcore._torch.mesh_adapter import MeshAdapter
from meshcore._torch.torch_mesh import TorchMesh, clear_dtensor_caches

_ties = itertools.count(1)


class View(MeshAdapter):
    _family: Family
    _dims: Dims
    _root: Self | None = None
    _allow_permuted = False
    _admitted = False

    def _as_root(self, family: Family) -> Self:
        self._family, self._dims = family, family.dims
        MeshRegistry.of(family.world).remember(family)
        return self

    def _view(self, dims: Dims) -> Self:
        return self if dims == self._dims else self._new_view(dims, self._allow_permuted)

    def _new_view(self, dims: Dims, allow_permuted: bool) -> Self:
        root = self._root or self
        if dims == root._dims and allow_permuted == root._allow_permuted:
            return root
        view = object.__new__(type(self))
        view._family, view._dims, view._root = self._family, dims, root
        view._allow_permuted = allow_permuted
        return view

    def _rerooted(self, layout: Layout, dims: Dims) -> Self:
        root = object.__new__(type(self))._as_root(views.as_root(self._family, dims, layout))
        root._allow_permuted = self._allow_permuted
        return root

    def _reordered_root(self) -> Self:
        known, key = self._family.reordered_roots, (tuple(self._axes), *self._identity)
        root: Self | None = known.get((key, self._allow_permuted))
        if root is None:
            root = known[key, self._allow_permuted] = self._rerooted(self._own_layout, self._dims)
        return root

    @cached_property
    def _own_layout(self) -> Layout:
        family = self._family
        if self._dims == family.dims:
            return family.layout
        return family.layout._view(tuple(self._axes), self.mesh_dim_names, family.world.rank)

    @cached_property
    def _rank(self) -> int:  # type: ignore[override]
        if self._family.detached:
            self._family.world.require_open()
        return self._family.world.rank

    @cached_property
    def _coordinate(self) -> tuple[int, ...] | None:
        return self._own_layout.coordinate(self._rank)

    @cached_property
    def _identity(self) -> tuple[Geometry, *tuple[object, ...]]:
        geometry = MeshRegistry.of(self._family.world).geometry(self._family, self._own_layout)
        return geometry, *(dim.group for dim in self._dims)

    def __eq__(self, other: object) -> bool:
        """Equal meshes have one world, layout and device type, and the same groups."""
        if type(other) is type(self) or issubclass(type(other), View):
            return self._identity == other._identity  # type: ignore[attr-defined, no-any-return]
        if issubclass(type(other), TorchMesh):
            return not self._family.detached and self._equals_torch_mesh(other)  # type: ignore[arg-type]
        return NotImplemented

    def __hash__(self) -> int:
        return self._known_hash

    @cached_property
    def _known_hash(self) -> int:
        geometry = self._identity[0]
        return geometry.hashed(self._torch_hash) if has_distributed() else hash(geometry)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return pickling.save(self._family, self._dims, allow_permuted=self._allow_permuted)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._family, self._dims, self._allow_permuted = pickling.load(state)
        if self._dims != self._family.dims:
            root: Any = object.__new__(type(self))
            self._root = root
            root._family, root._dims = self._family, self._family.dims

    @property
    def _axes(self) -> list[strides.Axis]:
        return [dim.axis for dim in self._dims]

    @property
    def _root_ranks(self) -> tuple[int, ...]:
        return self._family.ranks

    def _admit(self, user: str = "Using a mesh in torch's tools") -> None:
        """Raise if torch may not use this mesh."""
        refusals.require_installed(self._family, user)
        for dim in self._dims:
            if dim.group:
                dim.group.require_sound()
        if not (self._admitted or self._allow_permuted):
            refusals.require_ascending(self._family, self._dims)
        if not self._admitted and self._identity[0].is_new_root(self._family.layout):
            clear_dtensor_caches()  # They would label this mesh's results with the other root's.
        self._admitted = True

    def _admitted_root(self) -> Self | None:
        """What torch does with a view is not refused for the sake of the root's other groups."""
        root = self._root
        if root and any(refusals.unsorted_group(self._family, axis) for axis in root._axes):
            return root._new_view(root._dims, allow_permuted=True)
        return root

    def _claim_dimensions(self) -> None:
        refusals.require_no_twin(self._family, self._dims)

    @property
    def _compiled_code_tie(self) -> int:
        """Compiled code is guarded by it. Groups' names will not do: they repeat across worlds."""
        return self._family.compiled_code_tie

    def _tie_compiled_code(self) -> None:
        self._family.compiled_code_tie = self._compiled_code_tie or next(_ties)

    def _group_names(self) -> list[str]:
        return [dim.group.name for dim in self._dims if dim.group]

    @cached_property
    def _torch_tables(self) -> tuple[dict[str, Any], dict[str, Self]]:
        """A root's groups and flattened views by name. torch adds what it derives by itself."""
        return ({}, {}) if self._root is None else self._root._torch_tables

    def _process_groups(self) -> dict[str, Any]:
        table = self._torch_tables[0]
        for group in self._family.groups():
            if group.name not in table:
                table[group.name] = group.process_group()
                # A mesh that outlives a group must not keep its threads and sockets.
                group.on_close.append(partial(table.pop, group.name, None))
        return table

    def _flattened_views(self) -> dict[str, Self]:
        """DTensor merges collectives over these, so only those that it may use are shown."""
        table = self._torch_tables[1]
        for name, dim in self._family.flattened.items():
            if dim.group and (dim.group.refusal or dim.group.unused):
                table.pop(name, None)
            elif not (
                issubclass(type(table.get(name)), View)
                or refusals.unsorted_group(self._family, dim.axis)
            ):
                table[name] = self._new_view((dim,), allow_permuted=False)
        return table

    def _flattened_as(self, name: str | None) -> Self | None:
        """torch knows a flattened dimension again by its ranks, whatever it was made from."""
        known = self._family.flattened.get(name or "")
        same = known is not None and known.axis == strides.concatenate(self._axes)
        return self._view((known,)) if known and same else None

    def _joined(self, others: Sequence[Self]) -> Self:
        return self._view(views.concatenate([(m._family, m._dims) for m in (self, *others)]))

    def _siblings(self, name: str) -> list[Self]:
        dim, root = views.find(self._family, self._dims, name), self._family.layout
        starts = sorted({strides.origin([dim.axis], position) for position in range(root.size())})
        lines = (root._along(dim.axis, start) for start in starts)
        return [self._rerooted(Layout([len(line)], [name], line), (dim,)) for line in lines]
