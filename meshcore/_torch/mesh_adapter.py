"""What makes a meshcore mesh a `torch.distributed.DeviceMesh`: that class's private members.

torch's constructor is never run. Each attribute that it would set is worked out when it is first
read, so a mesh that torch never looks at costs nothing more. There is no `__getattr__`, which
`torch.compile` refuses.
"""

# mypy: disable-error-code="assignment, override"

import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

import torch

from meshcore._layout import strides
from meshcore._torch import tables
from meshcore._torch.compat import RELEASE, real_tensors, uses_private_names
from meshcore._torch.torch_mesh import TorchMesh, torch_layout
from meshcore.errors import MeshError

P = ParamSpec("P")
T = TypeVar("T")

_TORCHS_GET_RANK = getattr(TorchMesh, "get_rank", None)


class MeshAdapter(TorchMesh):
    if TYPE_CHECKING:  # What the subclass provides.
        #: None in a root.
        _root: Self | None
        _admitted: bool

        @property
        def _axes(self) -> list[strides.Axis]: ...
        @property
        def _coordinate(self) -> tuple[int, ...] | None: ...
        @property
        def _root_ranks(self) -> tuple[int, ...]: ...
        def _admit(self) -> None: ...
        def _admitted_root(self) -> Self | None: ...
        def _claim_dimensions(self) -> None: ...
        def _group_names(self) -> list[str]: ...
        def _process_groups(self) -> dict[str, Any]: ...
        def _flattened_views(self) -> dict[str, Self]: ...
        def _flattened_as(self, name: str | None) -> Self | None: ...
        def _joined(self, others: Sequence[Self]) -> Self: ...
        def _siblings(self, name: str) -> list[Self]: ...
        def flatten(self, name: str | None = None, *, backend: Any = None) -> Self: ...
        def unflatten(
            self, dim: Any, sizes: Any, names: Any, *, backend_override: Any = None
        ) -> Self: ...
        def __getitem__(self, dims: Any) -> Self: ...

    @cached_property
    def _device_type(self) -> str:
        return self.device_type

    @cached_property
    def _mesh_dim_names(self) -> tuple[str, ...] | None:
        return self.mesh_dim_names

    @cached_property
    def _layout(self) -> Any:
        return torch_layout(self._axes)

    @cached_property
    def _rank_map(self) -> torch.Tensor:
        if self._root is not None:
            return self._root._rank_map
        with real_tensors():
            return torch.tensor(self._root_ranks, dtype=torch.int)

    @property
    def _flatten_rank_map(self) -> tuple[int, ...]:
        # FSDP2 joins its mesh with TP's by torch's `_concatenate`, which gives no other sign.
        if sys._getframe(1).f_code is TorchMesh._concatenate.__code__:
            self._claim_dimensions()
        return self._root_ranks

    @cached_property
    def _preserve_rank_order(self) -> bool:
        """From 2.16, whether the groups that torch makes itself keep the mesh's order."""
        if self._root is not None:
            return self._root._preserve_rank_order
        return list(self._root_ranks) != sorted(self._root_ranks)

    @cached_property
    def _thread_id(self) -> int:
        """Of all that compiled code is guarded and cached by, only this can tell groups apart."""
        return zlib.crc32(repr(self._group_names()).encode())

    @cached_property
    def _hash(self) -> int:
        return hash(self)

    @cached_property
    def _coordinate_on_dim(self) -> tuple[int, ...] | None:
        if not self._admitted:  # A DTensor's local operations go on after its groups have ended.
            self._admit()
        return self._coordinate

    @property
    def _dim_group_names(self) -> list[str]:
        self._admit()
        return self._group_names()

    @cached_property
    def _root_mesh(self) -> Self | None:
        return self._admitted_root()

    @property
    def _flatten_mapping(self) -> dict[str, Self]:
        return self._flattened_views()

    @property
    def _pg_registry(self) -> dict[str, Any]:
        return self._process_groups()

    @cached_property
    def _as_torch_compares(self) -> TorchMesh:
        """A mesh of torch's own class, with only what its `==` and its hash read."""
        plain = object.__new__(TorchMesh)
        names = "_flatten_rank_map _layout _device_type _mesh_dim_names _preserve_rank_order"
        vars(plain).update({name: getattr(self, name) for name in names.split()}, _thread_id=None)
        return plain

    @uses_private_names
    def _torch_hash(self) -> int:
        return hash(self._as_torch_compares)

    @uses_private_names
    def _equals_torch_mesh(self, other: TorchMesh) -> bool:
        """DTensor takes equal meshes for each other, so groups and coordinate must agree too.

        A mesh from another job's file names groups that do not exist here, and keeps that job's
        hash. Its tensors can be copied from, as with torch's own class.
        """
        names = getattr(other, "_dim_group_names", None)
        return (
            bool(names == self._group_names() or (names and not tables.knows_groups(names)))
            and other == self._as_torch_compares
            and self._torch_hash() == hash(self)
            and other.get_coordinate() == self.get_coordinate()
        )

    def _get_slice_mesh_layout(self, mesh_dim_names: tuple[str, ...]) -> Any:
        return self[mesh_dim_names]._layout

    def _create_sub_mesh(self, layout: Any, submesh_dim_names: tuple[str, ...]) -> Self:
        return self[submesh_dim_names]

    def _get_all_submeshes(self, mesh_dim_name: str) -> list[Self]:
        return self._siblings(mesh_dim_name)

    def _flatten(self, mesh_dim_name: str | None = None, backend_override: Any = None) -> Self:
        if is_traced():
            return TorchMesh._flatten(self, mesh_dim_name, backend_override)  # type: ignore[return-value]
        known = self._flattened_as(mesh_dim_name) if backend_override is None else None
        return known or self.flatten(mesh_dim_name or None, backend=backend_override)

    def _create_flatten_mesh(
        self, mesh_dim_name: str | None = None, backend_override: Any = (None, None)
    ) -> Self | None:
        backend = None if backend_override == (None, None) else backend_override
        flat = self._flatten(mesh_dim_name, backend)
        return flat if RELEASE < (2, 12) else None

    def _unflatten(
        self,
        dim: int | str,
        mesh_sizes: tuple[int, ...],
        mesh_dim_names: tuple[str, ...],
        backend_override: Mapping[Any, Any] | None = None,
    ) -> Self:
        return self.unflatten(dim, mesh_sizes, mesh_dim_names, backend_override=backend_override)

    def _create_unflatten_mesh(
        self,
        dim: int,
        mesh_sizes: tuple[int, ...],
        mesh_dim_names: tuple[str, ...],
        backend_override: Sequence[Any] = ((None, None),),
    ) -> Self:
        return self._unflatten(dim, mesh_sizes, mesh_dim_names, dict(enumerate(backend_override)))

    @staticmethod
    def _concatenate(device_mesh_list: Sequence[Any]) -> Any:
        if not device_mesh_list:
            raise MeshError("_concatenate needs at least one mesh.")
        if not all(issubclass(type(mesh), MeshAdapter) for mesh in device_mesh_list):
            return TorchMesh._concatenate(list(device_mesh_list))
        return device_mesh_list[0]._joined(device_mesh_list[1:])


def is_traced() -> bool:
    """Traced code may read only torch's own members of a mesh, so it must run torch's methods."""
    return torch.compiler.is_dynamo_compiling()


def outside_graph(method: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without importing the compiler for a job that never compiles."""

    @wraps(method)
    def eager(*args: P.args, **kwargs: P.kwargs) -> T:
        run: Callable[P, T] = torch.compiler.disable(method) if is_traced() else method
        return run(*args, **kwargs)

    vars(eager)["outside_graph"] = True
    return eager


def simulates_ranks() -> bool:
    """`LocalTensorMode` plays all ranks in one process, by replacing methods of torch's class."""
    return getattr(TorchMesh, "get_rank", None) is not _TORCHS_GET_RANK


def compiles_on_one_rank() -> bool:
    """From 2.14, torch's `get_group` can then put the look-up into a graph that all ranks run."""
    return bool(getattr(torch.compiler.config, "compile_on_one_rank", False))


def called_by_torch() -> bool:
    """Whether the caller's caller is one of torch's tools. FSDP2 reads no private member."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("torch.")
