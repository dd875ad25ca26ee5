"""`DeviceMesh` and `init_device_mesh`."""

# mypy: disable-error-code="override"

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from meshcore._comm.communicator import Communicator
from meshcore._comm.group import Group
from meshcore._layout import shapes, strides
from meshcore._layout.layout import Dim, Layout
from meshcore._mesh import construct, torch_checks, views
from meshcore._mesh.family import Dimension
from meshcore._mesh.view import View
from meshcore._plugins.choice import BackendArgument
from meshcore._torch.compat import real_tensors
from meshcore._torch.mesh_adapter import (
    called_by_torch,
    compiles_on_one_rank,
    is_traced,
    looked_up_while_tracing,
    outside_graph,
    simulates_ranks,
)
from meshcore._torch.torch_mesh import TorchMesh, register_mesh_class, without_groups
from meshcore._util.settings import Timeout, as_timeout
from meshcore._world import teardown, torch_bridge
from meshcore._world.world import World, world_of
from meshcore.errors import MeshError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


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
    arguments = construct.MeshArguments(
        device_type, shape, None, mesh_dim_names, backend, backend_override, timeout, world
    )
    return object.__new__(DeviceMesh)._as_root(construct.connect_mesh(arguments))


class DeviceMesh(View):
    """A grid of ranks, seen from this rank, with a connected group along each dimension.

    It is a `torch.distributed.DeviceMesh`, and can be passed wherever torch takes one.

    The constructor takes explicit ranks, in any order and over any subset of the world, and is
    collective over the whole world. Its keywords are those of `init_device_mesh`, and torch's. A
    method communicates only if its docstring says so. A dimension is given by name or by index.
    """

    __module__ = "meshcore"

    def __init__(
        self,
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: Sequence[str] | None = None,
        backend: BackendArgument = None,
        backend_override: Mapping[Any, BackendArgument] | None = None,
        timeout: Timeout | None = None,
        world: World | None = None,
        preserve_rank_order: bool = False,  # The order is always kept.
        _init_backend: bool = True,
        **private: Any,
    ) -> None:
        if private:
            mesh = without_groups(device_type, mesh, mesh_dim_names, **private).mesh
        shape, ranks = construct.read_grid(mesh)
        arguments = construct.MeshArguments(
            device_type, shape, ranks, mesh_dim_names, backend, backend_override, timeout, world
        )
        self._as_root(construct.connect_mesh(arguments))

    @staticmethod
    def from_group(
        group: "ProcessGroup | Sequence[ProcessGroup]",
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: Sequence[str] | None = None,
    ) -> "DeviceMesh":
        """A mesh over existing torch groups, one for each dimension, checked against `mesh`.

        You still own the groups, and must destroy them yourself.
        """
        from meshcore._mesh.from_group import adopt_groups

        family = adopt_groups(group, device_type, mesh, mesh_dim_names)
        return object.__new__(DeviceMesh)._as_root(family)

    @property
    def layout(self) -> Layout:
        """The grid of ranks, without groups. For a sub-mesh, the part that holds this rank."""
        return self._own_layout

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @cached_property
    def ndim(self) -> int:
        return len(self._dims)

    @cached_property
    def mesh_dim_names(self) -> tuple[str, ...] | None:
        return tuple(dim.name for dim in self._dims if dim.name) or None

    @property
    def device(self) -> torch.device:
        return self._family.device

    @cached_property
    def device_type(self) -> str:
        return self._family.device.type

    @property
    def world(self) -> World:
        return world_of(self._family.world)

    @property
    def mesh(self) -> torch.Tensor:
        """The global ranks, as a CPU tensor of the mesh's shape."""
        with real_tensors():
            return torch.tensor(self.layout.ranks, dtype=torch.int).view(self.shape)

    def size(self, dim: Dim | None = None, *, mesh_dim: Dim | None = None) -> int:
        """The number of ranks along `dim`, or in all. `mesh_dim` is torch's name for `dim`."""
        wanted = mesh_dim if dim is None else dim
        if wanted is None:
            return math.prod(self.shape)
        if type(wanted) is int and 0 <= wanted < self.ndim:  # DTensor calls this very often.
            return self.shape[wanted]
        return strides.extent(self._dimension(dim, mesh_dim).axis)

    def get_rank(self) -> int:
        """This process's rank in the world."""
        if simulates_ranks():
            return TorchMesh.get_rank(self)
        return self._rank

    def get_coordinate(self) -> tuple[int, ...] | None:
        """This rank's coordinate, or None if the rank is not in the mesh."""
        return TorchMesh.get_coordinate(self) if simulates_ranks() else self._coordinate

    def get_local_rank(self, dim: Dim | None = None, *, mesh_dim: Dim | None = None) -> int:
        """This rank's coordinate along `dim`, which is also its rank in that group."""
        if simulates_ranks():
            return TorchMesh.get_local_rank(self, mesh_dim if dim is None else dim)
        return self._group_of(self._dimension(dim, mesh_dim)).communicator.rank

    def get_group(self, dim: Dim | None = None, *, mesh_dim: Dim | None = None) -> "ProcessGroup":
        """The torch `ProcessGroup` along `dim`."""
        if is_traced() or compiles_on_one_rank():
            return TorchMesh.get_group(self, mesh_dim if dim is None else dim)
        found = self._dimension(dim, mesh_dim)
        if called_by_torch():
            self._check_for_torch()
        torch_checks.require_installed(self._family, "get_group")
        return _process_group(self._group_of(found))

    def get_all_groups(self) -> "list[ProcessGroup]":
        return [self.get_group(index) for index in range(self.ndim)]

    @looked_up_while_tracing
    def comm(self, *dims: Dim) -> Communicator:
        """The communicator along `dims`, by default along all dimensions.

        If its members have no group yet, the call connects one, and is collective over them.
        """
        self._family.world.require_open()
        return views.group_over(self._family, self._selected(dims)).communicator

    @outside_graph
    def get_cpu_group(self, *dims: Dim, share: bool = True) -> "ProcessGroup":
        """A group for CPU tensors and objects along `dims`, by default along all dimensions.

        It is the dimensions' own group if that serves CPU tensors. Otherwise the first call makes
        one, and is collective over its members. With `share=False` every call makes a separate,
        native group, for use from another thread.
        """
        torch_checks.require_installed(self._family, "get_cpu_group")
        return _process_group(views.cpu_group_over(self._family, self._selected(dims), share=share))

    def __getitem__(self, dims: Dim | Sequence[Dim]) -> "DeviceMesh":
        """The sub-mesh along `dims`, in the order given, that holds this rank."""
        if type(dims) is int and is_traced():  # The compiler turns `in` into indexing from 0.
            torch._dynamo.graph_break()
        wanted = dims if isinstance(dims, tuple | list) else (dims,)
        if not wanted:
            raise MeshError("A sub-mesh needs at least one dimension, as in mesh['dp'].")
        return self._view(views.select(self._family, self._dims, wanted))

    __iter__ = None  # Python would iterate over dimensions, where a user expects ranks.

    @outside_graph
    def __contains__(self, name: object) -> bool:
        flattened = views.flattened_within(self._family, self._dims)
        return name in (*(self.mesh_dim_names or ()), *flattened)

    @outside_graph
    def flatten(self, name: str | None = None, *, backend: BackendArgument = None) -> "DeviceMesh":
        """Merge all dimensions into one. The root mesh can then be sliced by its name.

        The default name joins the dimensions' names, as in "dp_cp". If the members have no group
        yet, the call connects one, and is collective over them.
        """
        return self._view((views.flatten(self._family, self._dims, name, backend),))

    @outside_graph
    def unflatten(
        self,
        dim: Dim,
        sizes: Sequence[int],
        names: Sequence[str],
        *,
        backend_override: Mapping[Any, BackendArgument] | None = None,
    ) -> "DeviceMesh":
        """Split `dim` into several dimensions. Collective over the members of `dim`."""
        return self._view(
            views.unflatten(self._family, self._dims, dim, sizes, names, backend_override)
        )

    @outside_graph
    def set_timeout(self, timeout: Timeout, dim: Dim | None = None) -> None:
        """Change the timeout of the open groups along `dim`, by default of all in this mesh.

        This does not communicate, and affects every mesh that shares those groups. Groups that are
        derived later inherit the timeout, so all their members must make the same call.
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
                torch_bridge.check_timeout_can_change(group)
                old = group.communicator.timeout
                group.set_timeout(new)
                undo.callback(group.set_timeout, old)
            undo.pop_all()
        for group in filter(None, groups):
            family.timeouts[group] = new
            group.retimed_by.add(family)

    @outside_graph
    def abort(self) -> None:
        """Abort a root mesh's groups, also for meshes that share them. It does not communicate."""
        if self._dims != self._family.dims:
            raise MeshError("A sub-mesh cannot be aborted. Call abort() on the mesh it came from.")
        teardown.abort_groups(self._family.groups())

    @outside_graph
    def to_torch(self, *, allow_permuted: bool = False) -> "DeviceMesh":
        """Check now that torch's tools can use this mesh, and return it.

        The same checks run when a tool first reads the mesh. They reject a mesh whose groups'
        ranks do not ascend, unless `allow_permuted` is set. For a reordered view the result is a
        new root mesh, so that FSDP can take its outer dimensions.
        """
        mesh, axes = self, self._axes
        if allow_permuted and not self._allow_permuted:
            mesh = self._new_view(self._dims, allow_permuted=True)
        mesh._check_for_torch("to_torch")
        return mesh if strides.in_root_order(axes) else mesh._reordered_root()

    def __repr__(self) -> str:
        detailed = os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").strip().upper() == "DETAIL"
        with real_tensors():
            ranks = f", ranks={self.mesh.tolist()}" if detailed else ""
        return f"DeviceMesh({self.layout._describe()}, {self.device_type!r}{ranks})"

    def _dimension(self, dim: Dim | None, mesh_dim: Dim | None) -> Dimension:
        wanted = mesh_dim if dim is None else dim
        if wanted is None and self.ndim > 1:
            raise MeshError(f"{self!r} has {self.ndim} dimensions. Say which, by name or index.")
        return views.find(self._family, self._dims, 0 if wanted is None else wanted)

    def _selected(self, dims: Sequence[Dim]) -> views.Dims:
        chosen = views.select(self._family, self._dims, dims) if dims else self._dims
        if self._group_of(chosen[0]).unused and len(chosen) == 1:
            raise MeshError(
                f"Dimension {chosen[0].name or dims!r} is 'fake', so it has no communicator. "
                "Leave it out of backend_override."
            )
        return chosen

    def _group_of(self, dim: Dimension) -> Group:
        if dim.group is None:
            raise MeshError(
                f"rank {self.get_rank()} is not in this mesh, {self!r}. Do this only where "
                "get_coordinate() is not None."
            )
        return dim.group


register_mesh_class(
    DeviceMesh,
    constants=["device", "layout", "world"],
    lookups=["comm"],
    methods=[name for name, member in vars(DeviceMesh).items() if hasattr(member, "outside_graph")],
)


def _process_group(group: Group) -> "ProcessGroup":
    group.check_healthy()
    process_group: ProcessGroup = group.process_group()
    return process_group
