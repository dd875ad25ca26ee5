"""`View`: `DeviceMesh`'s base, with its state, equality, pickling and the hooks for torch."""

import itertools
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Self

from meshcore._layout import strides
from meshcore._layout.layout import Layout
from meshcore._mesh import torch_checks, views
from meshcore._mesh.family import Family
from meshcore._mesh.registry import Geometry, MeshRegistry
from meshcore._mesh.views import Dims
from meshcore._torch.compat import has_distributed
from meshcore._torch.mesh_adapter import MeshAdapter
from meshcore._torch.torch_mesh import TorchMesh, clear_dtensor_caches

_compile_guard_ids = itertools.count(1)


class View(MeshAdapter):
    _family: Family
    _dims: Dims
    _root: Self | None = None
    _allow_permuted = False
    _passed_torch_checks = False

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
        """A root mesh with this view's ranks and groups. Equal views get the same object."""
        key = (tuple(self._axes), self._identity, self._allow_permuted)
        root: Self | None = self._family.reordered_roots.get(key)
        if root is None:
            root = self._rerooted(self._own_layout, self._dims)
            self._family.reordered_roots[key] = root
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
            self._family.world.require_open()  # This raises, and says why there is no rank.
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
        from meshcore._mesh import pickling

        return pickling.save(self._family, self._dims, allow_permuted=self._allow_permuted)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from meshcore._mesh import pickling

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

    def _check_for_torch(self, action: str = "Using a mesh in torch's tools") -> None:
        """Raise if torch may not use this mesh."""
        torch_checks.require_installed(self._family, action)
        for dim in self._dims:
            if dim.group:
                dim.group.check_healthy()
        if not (self._passed_torch_checks or self._allow_permuted):
            torch_checks.require_ascending(self._family, self._dims)
        if not self._passed_torch_checks and self._identity[0].is_new_root(self._family.layout):
            # Cached results would carry the equal mesh of the other root.
            clear_dtensor_caches()
        self._passed_torch_checks = True

    def _root_for_torch(self) -> Self | None:
        """The root to show to torch. Its unsorted groups must not get a valid view rejected."""
        root = self._root
        if root and any(torch_checks.unsorted_group(self._family, axis) for axis in root._axes):
            return root._new_view(root._dims, allow_permuted=True)
        return root

    def _before_torch_concatenates(self) -> None:
        from meshcore._mesh.twins import replace_twins

        replace_twins(self._family, self._dims, self)

    @property
    def _compile_guard_id(self) -> int:
        """The compiler guards on this value. It cannot use group names, which worlds share."""
        return self._family.compile_guard_id

    def _mark_used_by_compiled_code(self) -> None:
        if not self._family.compile_guard_id:
            self._family.compile_guard_id = next(_compile_guard_ids)

    def _group_names(self) -> list[str]:
        return [dim.group.name for dim in self._dims if dim.group]

    @cached_property
    def _torch_tables(self) -> tuple[dict[str, Any], dict[str, Self]]:
        """The root's groups and flattened views by name. torch adds entries of its own."""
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
        """The flattened views that DTensor may use when it merges collectives."""
        table = self._torch_tables[1]
        for name, dim in self._family.flattened.items():
            if dim.group and (dim.group.error or dim.group.unused):
                table.pop(name, None)
                continue
            is_listed = issubclass(type(table.get(name)), View)
            if not is_listed and not torch_checks.unsorted_group(self._family, dim.axis):
                table[name] = self._new_view((dim,), allow_permuted=False)
        return table

    def _flattened_as(self, name: str | None) -> Self | None:
        """The flattened view `name`, if it has this mesh's ranks. torch compares only those."""
        known = self._family.flattened.get(name or "")
        same = known is not None and known.axis == strides.concatenate(self._axes)
        return self._view((known,)) if known and same else None

    def _concatenated_with(self, others: Sequence[Self]) -> Self:
        return self._view(views.concatenate([(m._family, m._dims) for m in (self, *others)]))

    def _all_submeshes_along(self, name: str) -> list[Self]:
        dim, root = views.find(self._family, self._dims, name), self._family.layout
        groups = (root._along(dim.axis, start) for start in strides.origins(dim.axis, root.size()))
        return [self._rerooted(Layout([len(ranks)], [name], ranks), (dim,)) for ranks in groups]
