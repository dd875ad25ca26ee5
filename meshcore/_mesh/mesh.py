"""`DeviceMesh` and `init_device_mesh`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from meshcore._comm.communicator import Communicator
from meshcore._comm.group import Group
from meshcore._layout import shapes, strides
from meshcore._layout.layout import Dim, Layout
from meshcore._mesh import construct, views
from meshcore._mesh.export import export
from meshcore._mesh.family import Dimension, Family
from meshcore._plugins.choice import BackendArgument
from meshcore._torch.compat import c10d, real_tensors
from meshcore._util.settings import Timeout, as_timeout
from meshcore._world import adopted
from meshcore._world.world import World
from meshcore.errors import MeshError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh as TorchMesh


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    backend: BackendArgument = None,
    backend_override: Mapping[Any, BackendArgument] | None = None,
    timeout: Timeout | None = None,
    world: World | None = None,
) -> "DeviceMesh":
    """Arrange all ranks in a grid, and connect each dimension's group. Collective over the world.

    `device_type` may be "auto", and one size may be -1. `backend` is the mesh's default, and
    `backend_override` maps dimensions to their own; each is a name, an `Options`, or both in a
    pair. `timeout` bounds start-up and every operation.
    """
    shape = shapes.as_shape(mesh_shape, may_infer=True)
    plan = construct.Plan(
        device_type, shape, None, mesh_dim_names, backend, backend_override, timeout, world
    )
    return object.__new__(DeviceMesh)._as_root(construct.connect_mesh(plan))


class DeviceMesh:
    """A grid of ranks, seen from this rank, with a connected group along each dimension.

    The constructor takes explicit ranks, in any order and over any subset of the world, and is
    collective over the whole world. Its keywords are those of `init_device_mesh`. A method
    communicates only if its docstring says so. A dimension is given by name or by index.
    """

    __module__ = "meshcore"
    __slots__ = ("__weakref__", "_dims", "_family", "_known_layout")

    def __init__(
        self,
        device_type: str,
        mesh: Any,
        *,
        mesh_dim_names: Sequence[str] | None = None,
        backend: BackendArgument = None,
        backend_override: Mapping[Any, BackendArgument] | None = None,
        timeout: Timeout | None = None,
        world: World | None = None,
    ) -> None:
        shape, ranks = construct.read_grid(mesh)
        plan = construct.Plan(
            device_type, shape, ranks, mesh_dim_names, backend, backend_override, timeout, world
        )
        self._as_root(construct.connect_mesh(plan))

    @staticmethod
    def from_group(
        group: "ProcessGroup | Sequence[ProcessGroup]",
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: Sequence[str] | None = None,
    ) -> "DeviceMesh":
        """A mesh over torch groups that exist, one for each dimension, checked against `mesh`.

        The groups stay yours to destroy.
        """
        family = construct.adopt_groups(group, device_type, mesh, mesh_dim_names)
        return object.__new__(DeviceMesh)._as_root(family)

    def _as_root(self, family: Family) -> "DeviceMesh":
        self._family = family
        self._dims = family.dims
        self._known_layout: Layout | None = family.layout
        return self

    def _view(self, dims: views.Dims) -> "DeviceMesh":
        if dims == self._dims:
            return self
        view = object.__new__(DeviceMesh)
        view._family, view._dims, view._known_layout = self._family, dims, None
        return view

    @property
    def layout(self) -> Layout:
        """The geometry alone. A sub-mesh's is that of the part which holds this rank."""
        if self._known_layout is None:
            axes = tuple(dim.axis for dim in self._dims)
            self._known_layout = self._family.layout._view(
                axes, self.mesh_dim_names, self.get_rank()
            )
        return self._known_layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self._dims)

    @property
    def mesh_dim_names(self) -> tuple[str, ...] | None:
        return tuple(dim.name for dim in self._dims if dim.name) or None

    @property
    def device(self) -> torch.device:
        return self._family.device

    @property
    def device_type(self) -> str:
        return self._family.device.type

    @property
    def world(self) -> World:
        return self._family.world.world

    @property
    def mesh(self) -> torch.Tensor:
        """The global ranks, as a CPU tensor of the mesh's shape."""
        with real_tensors():
            return torch.tensor(self.layout.ranks, dtype=torch.int).view(self.shape)

    def size(self, dim: Dim | None = None, *, mesh_dim: Dim | None = None) -> int:
        """The number of ranks along `dim`, or in all. `mesh_dim` is torch's name for `dim`."""
        if dim is None and mesh_dim is None:
            return self.layout.size()
        return strides.extent(self._one(dim, mesh_dim).axis)

    def get_rank(self) -> int:
        """This process's rank in the world."""
        return self._family.world.rank

    def get_coordinate(self) -> tuple[int, ...] | None:
        """This rank's place in the mesh, or None if it has none."""
        return self.layout.coordinate(self.get_rank())

    def get_local_rank(self, dim: Dim | None = None, *, mesh_dim: Dim | None = None) -> int:
        """This rank's coordinate along `dim`, which is also its rank in that group."""
        return self._group_of(self._one(dim, mesh_dim)).communicator.rank

    def get_group(self, dim: Dim | None = None, *, mesh_dim: Dim | None = None) -> "ProcessGroup":
        """The torch `ProcessGroup` along `dim`."""
        found = self._one(dim, mesh_dim)
        self._require_installed("get_group")
        return _process_group(self._group_of(found))

    def get_all_groups(self) -> "list[ProcessGroup]":
        return [self.get_group(index) for index in range(self.ndim)]

    def comm(self, *dims: Dim) -> Communicator:
        """The communicator along `dims`, or all. Over new members it is collective over them."""
        self._family.world.require_open()
        return views.group_over(self._family, self._selected(dims)).communicator

    def get_cpu_group(self, *dims: Dim, share: bool = True) -> "ProcessGroup":
        """A group for CPU tensors and objects along `dims`, or along all.

        It is the dimensions' own group if that serves CPU tensors. Otherwise the first call makes
        one, and is collective over its members. With `share=False` every call makes a separate,
        native group, for use from another thread.
        """
        self._require_installed("get_cpu_group")
        return _process_group(views.cpu_group_over(self._family, self._selected(dims), share=share))

    def __getitem__(self, dims: Dim | Sequence[Dim]) -> "DeviceMesh":
        """The sub-mesh along `dims`, in the order given, that holds this rank."""
        wanted = dims if isinstance(dims, tuple | list) else (dims,)
        if not wanted:
            raise MeshError("A sub-mesh needs at least one dimension, as in mesh['dp'].")
        return self._view(views.select(self._family, self._dims, wanted))

    __iter__ = None  # Indexing is by dimension, which would make iteration look like one by rank.

    def __contains__(self, name: object) -> bool:
        flattened = views.flattened_within(self._family, self._dims)
        return name in (*(self.mesh_dim_names or ()), *flattened)

    def flatten(self, name: str | None = None, *, backend: BackendArgument = None) -> "DeviceMesh":
        """All dimensions as one, by whose name the root can then be sliced.

        The default name joins theirs, as in "dp_cp". The first call over new members is
        collective over them.
        """
        return self._view((views.flatten(self._family, self._dims, name, backend),))

    def unflatten(
        self,
        dim: Dim,
        sizes: Sequence[int],
        names: Sequence[str],
        *,
        backend_override: Mapping[Any, BackendArgument] | None = None,
    ) -> "DeviceMesh":
        """The same ranks with `dim` cut into several. Collective over the members of `dim`."""
        return self._view(
            views.unflatten(self._family, self._dims, dim, sizes, names, backend_override)
        )

    def set_timeout(self, timeout: Timeout, dim: Dim | None = None) -> None:
        """Re-time the live groups along `dim`, or all inside this mesh, for all who share them.

        It does not communicate. Groups derived later inherit it, so all their members must call it.
        """
        new, family = as_timeout(timeout), self._family
        family.world.require_open()
        dims = self._dims if dim is None else (views.find(family, self._dims, dim),)
        derived = [
            *((d.axis, d.group) for d in family.flattened.values()),
            *family.on_demand.values(),
        ]
        axes = [found.axis for found in dims]
        groups = [found.group for found in dims]
        groups += [group for axis, group in derived if strides.spans(axes, axis)]
        with contextlib.ExitStack() as undo:
            for group in filter(None, groups):
                adopted.refuse_retiming_adopted(group)
                old = group.communicator.timeout
                group.set_timeout(new)
                undo.callback(group.set_timeout, old)
            undo.pop_all()
        for group in filter(None, groups):
            family.timeouts[group] = new
            group.retimed_by.add(family)

    def to_torch(self, *, allow_permuted: bool = False) -> "TorchMesh":
        """The `torch.distributed.DeviceMesh` over the same groups, for FSDP2, DTensor and the rest.

        It refuses a mesh whose groups' ranks do not ascend, unless `allow_permuted` is set.
        """
        self._require_installed("to_torch")
        exported: TorchMesh = export(
            self._family, self._dims, self.layout, allow_permuted=allow_permuted
        )
        return exported

    def __eq__(self, other: object) -> bool:
        """Equal meshes have one world, layout and device type, and the same groups."""
        if not isinstance(other, DeviceMesh):
            return NotImplemented
        return self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        return self.world, self.device_type, self.layout, *(dim.group for dim in self._dims)

    def __repr__(self) -> str:
        detailed = os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").strip().upper() == "DETAIL"
        with real_tensors():
            ranks = f", ranks={self.mesh.tolist()}" if detailed else ""
        return f"DeviceMesh({self.layout._describe()}, {self.device_type!r}{ranks})"

    def __copy__(self) -> "DeviceMesh":
        return self

    def __deepcopy__(self, memo: object) -> "DeviceMesh":
        return self

    def __reduce__(self) -> Any:
        raise MeshError(
            "A mesh holds one rank's live groups, and cannot be pickled. Pickle mesh.layout, and "
            "build a mesh from its shape, names and ranks. If a model holds it, give torch's tools "
            "mesh.to_torch()."
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            hint = " torch's tools need mesh.to_torch(), not the mesh itself." * name.startswith(
                "_"
            )
            raise AttributeError(f"meshcore's DeviceMesh has no attribute {name!r}.{hint}")

    def _one(self, dim: Dim | None, mesh_dim: Dim | None) -> Dimension:
        wanted = mesh_dim if dim is None else dim
        if wanted is None and self.ndim > 1:
            raise MeshError(f"{self!r} has {self.ndim} dimensions. Say which, by name or index.")
        return views.find(self._family, self._dims, 0 if wanted is None else wanted)

    def _selected(self, dims: Sequence[Dim]) -> views.Dims:
        chosen = views.select(self._family, self._dims, dims) if dims else self._dims
        self._group_of(chosen[0])
        return chosen

    def _group_of(self, dim: Dimension) -> Group:
        if dim.group is None:
            raise MeshError(
                f"rank {self.get_rank()} is not in this mesh, {self!r}. Do this only where "
                "get_coordinate() is not None."
            )
        return dim.group

    def _require_installed(self, method: str) -> None:
        self._family.world.require_open()
        if self._family.world.bridge is None:
            c10d()
            raise MeshError(
                f"{method} needs the mesh's world to be torch's default group. Call "
                "world.install() on all ranks first, or use comm(), which needs no such thing."
            )


def _process_group(group: Group) -> "ProcessGroup":
    group.require_sound()
    process_group: ProcessGroup = group.process_group()
    return process_group
