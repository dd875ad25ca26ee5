"""Implements the private members of `torch.distributed.DeviceMesh` for meshcore's mesh.

torch's constructor is never run. Each attribute that it would set is computed when it is first
read, so a mesh that torch never looks at costs nothing more. There is no `__getattr__`, which
`torch.compile` rejects.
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

_ORIGINAL_GET_RANK = getattr(TorchMesh, "get_rank", None)
_COMPARED_ATTRIBUTES = (
    "_flatten_rank_map",
    "_layout",
    "_device_type",
    "_mesh_dim_names",
    "_preserve_rank_order",
)


class MeshAdapter(TorchMesh):
    if TYPE_CHECKING:  # The subclass provides these.
        #: None in a root.
        _root: Self | None
        _passed_torch_checks: bool

        @property
        def _axes(self) -> list[strides.Axis]: ...
        @property
        def _coordinate(self) -> tuple[int, ...] | None: ...
        @property
        def _root_ranks(self) -> tuple[int, ...]: ...
        def _check_for_torch(self) -> None: ...
        def _root_for_torch(self) -> Self | None: ...
        def _before_torch_concatenates(self) -> None: ...
        def _group_names(self) -> list[str]: ...
        def _process_groups(self) -> dict[str, Any]: ...
        def _flattened_views(self) -> dict[str, Self]: ...
        def _flattened_as(self, name: str | None) -> Self | None: ...
        def _concatenated_with(self, others: Sequence[Self]) -> Self: ...
        def _all_submeshes_along(self, name: str) -> list[Self]: ...
        def flatten(self, name: str | None = None, *, backend: Any = None) -> Self: ...
        def unflatten(
            self, dim: Any, sizes: Any, names: Any, *, backend_override: Any = None
        ) -> Self: ...
        def __getitem__(self, dims: Any) -> Self: ...

    # Defined here, so that `inspect.signature` and `help` show the subclass's `__init__`.
    def __new__(cls, *arguments: Any, _init_backend: bool = True, **keywords: Any) -> Any:
        """With `_init_backend=False` there are no groups, so return a mesh of torch's class."""
        if _init_backend:
            return object.__new__(cls)
        return TorchMesh(*arguments, _init_backend=False, **keywords)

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
        # For TP, FSDP2 calls the static `_concatenate` of torch's class, which a subclass cannot
        # override. Only the caller's frame tells that call from other reads of this attribute.
        if sys._getframe(1).f_code is TorchMesh._concatenate.__code__:
            self._before_torch_concatenates()
        return self._root_ranks

    @cached_property
    def _preserve_rank_order(self) -> bool:
        """From 2.16, whether the groups that torch makes itself keep the mesh's order."""
        if self._root is not None:
            return self._root._preserve_rank_order
        return list(self._root_ranks) != sorted(self._root_ranks)

    @cached_property
    def _thread_id(self) -> int:
        """A hash of the group names, so that torch's guards and cache keys depend on groups."""
        return zlib.crc32(repr(self._group_names()).encode())

    @cached_property
    def _hash(self) -> int:
        return hash(self)

    @cached_property
    def _coordinate_on_dim(self) -> tuple[int, ...] | None:
        # Check only once: a DTensor's local operations must work after its groups are closed.
        if not self._passed_torch_checks:
            self._check_for_torch()
        return self._coordinate

    @property
    def _dim_group_names(self) -> list[str]:
        self._check_for_torch()
        return self._group_names()

    @cached_property
    def _root_mesh(self) -> Self | None:
        return self._root_for_torch()

    @property
    def _flatten_mapping(self) -> dict[str, Self]:
        return self._flattened_views()

    @property
    def _pg_registry(self) -> dict[str, Any]:
        return self._process_groups()

    @cached_property
    def _as_torch_mesh(self) -> TorchMesh:
        """A mesh of torch's own class, with only what its `==` and its hash read."""
        plain = object.__new__(TorchMesh)
        vars(plain).update({name: getattr(self, name) for name in _COMPARED_ATTRIBUTES})
        plain._thread_id = None
        return plain

    @uses_private_names
    def _torch_hash(self) -> int:
        return hash(self._as_torch_mesh)

    @uses_private_names
    def _equals_torch_mesh(self, other: TorchMesh) -> bool:
        """DTensor treats equal meshes as interchangeable, so groups and coordinate must match too.

        The exception is a mesh that another job saved, whose groups do not exist here. It compares
        equal, so that its tensors can be copied from, as with torch's own class.
        """
        names = getattr(other, "_dim_group_names", None)
        same_groups = names == self._group_names()
        return (
            (same_groups or (names is not None and not tables.knows_groups(names)))
            and other == self._as_torch_mesh
            and self._torch_hash() == hash(self)
            and other.get_coordinate() == self.get_coordinate()
        )

    def _get_slice_mesh_layout(self, mesh_dim_names: tuple[str, ...]) -> Any:
        return self[mesh_dim_names]._layout

    def _create_sub_mesh(self, layout: Any, submesh_dim_names: tuple[str, ...]) -> Self:
        return self[submesh_dim_names]

    def _get_all_submeshes(self, mesh_dim_name: str) -> list[Self]:
        return self._all_submeshes_along(mesh_dim_name)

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
        return device_mesh_list[0]._concatenated_with(device_mesh_list[1:])


def is_traced() -> bool:
    """Whether Dynamo is tracing the caller, which may then use only registered mesh members."""
    return torch.compiler.is_dynamo_compiling()


def outside_graph(method: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without importing the compiler for a job that never compiles."""

    @wraps(method)
    def eager(*args: P.args, **kwargs: P.kwargs) -> T:
        run: Callable[P, T] = torch.compiler.disable(method) if is_traced() else method
        return run(*args, **kwargs)

    vars(eager)["outside_graph"] = True
    return eager


def looked_up_while_tracing(method: Callable[P, T]) -> Callable[P, T]:
    """Mark a mesh method that Dynamo calls while it traces, and whose result is not a constant."""

    @wraps(method)
    def look_up(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_traced():  # Dynamo is inlining the method, since it was not called on a mesh.
            untraced: Callable[P, T] = torch.compiler.disable(method)
            return untraced(*args, **kwargs)
        tracer = _active_tracer()
        if tracer is None:
            return method(*args, **kwargs)
        from meshcore._torch.compiler import call_for_tracer

        return call_for_tracer(tracer, method, *args, **kwargs)

    return look_up


def _active_tracer() -> Any:
    """Dynamo's tracer, if it is running on this thread. This does not import Dynamo."""
    thread_state = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    return getattr(thread_state, "current_tx", None)


def simulates_ranks() -> bool:
    """Whether `LocalTensorMode` is on. It simulates all ranks by patching torch's mesh class."""
    return getattr(TorchMesh, "get_rank", None) is not _ORIGINAL_GET_RANK


def compiles_on_one_rank() -> bool:
    """Whether one rank compiles for all (from 2.14), which needs torch's own `get_group`."""
    return bool(getattr(torch.compiler.config, "compile_on_one_rank", False))


def called_by_torch() -> bool:
    """Whether torch called the calling function.

    FSDP2 uses only public members of a mesh, so only the frame tells it from the user's code.
    """
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("torch.")
