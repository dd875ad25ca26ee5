"""torch's own mesh class, its layouts, and the caches in which DTensor keeps meshes."""

import dataclasses
import importlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from meshcore._layout.strides import Axis
from meshcore._torch.compat import RELEASE, has_distributed, real_tensors, uses_private_names

if TYPE_CHECKING or has_distributed():
    from torch.distributed.device_mesh import DeviceMesh as TorchMesh
else:

    class TorchMesh:
        """An empty base class, for a torch that was built without torch.distributed."""


__all__ = ["TorchMesh"]


@uses_private_names
def torch_layout(axes: Sequence[Axis]) -> Any:
    """Convert a mesh's axes to torch's `_MeshLayout`."""
    module = importlib.import_module("torch.distributed._mesh_layout")
    sizes, strides = [], []
    for axis in axes:
        axis_sizes, axis_strides = zip(*axis, strict=True) if axis else ((1,), (1,))
        sizes.append(axis_sizes if len(axis) > 1 else axis_sizes[0])
        strides.append(axis_strides if len(axis) > 1 else axis_strides[0])
    if RELEASE < (2, 13):
        return module._MeshLayout(tuple(sizes), tuple(strides))
    return module._MeshLayout(list(map(module._FlatLayout, sizes, strides)))


def without_groups(device_type: str, grid: Any, names: Any, **private: Any) -> TorchMesh:
    """A mesh of torch's own class with no groups. `private` goes to torch's constructor."""
    with real_tensors():
        return TorchMesh(device_type, grid, mesh_dim_names=names, _init_backend=False, **private)


def drop_compiled_code() -> None:
    """Compiled code refers to groups by name, but has no guard on them for torch's own meshes."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


@uses_private_names
def register_mesh_class(
    subclass: type, constants: Sequence[str], lookups: Sequence[str], methods: Sequence[str]
) -> None:
    """Register the class with `torch.load` and with the compiler, which rejects unknown members.

    While tracing, the compiler reads `constants`, calls `lookups`, and inlines `methods`.
    """
    torch.serialization.add_safe_globals([subclass])
    if not has_distributed():
        return
    if RELEASE < (2, 12):  # That compiler recognizes a mesh only by its exact class.
        from meshcore._torch.compiler import extend_mesh_variable

        variables = importlib.import_module("torch._dynamo.variables.distributed")
        is_mesh = staticmethod(lambda value: issubclass(type(value), TorchMesh))
        variables.DeviceMeshVariable.is_device_mesh = is_mesh
        extend_mesh_variable(variables.DeviceMeshVariable, subclass, lookups)
        return
    sys.modules[TorchMesh.__module__]._register_distributed_opaque_types()
    opaque = importlib.import_module("torch._library.opaque_object")
    base_info = opaque.get_opaque_obj_info(TorchMesh)
    members = dict.fromkeys([*constants, *lookups], opaque.MemberType.USE_REAL)
    members |= dict.fromkeys(methods, opaque.MemberType.INLINED)
    opaque._OPAQUE_TYPES[subclass] = dataclasses.replace(
        base_info,
        members=base_info.members | members,
        guard_fn=lambda mesh: [*base_info.guard_fn(mesh), mesh._compile_guard_id],
    )


@uses_private_names
def let_torch_load_dtensors() -> None:
    """Importing DTensor registers its classes, except on 2.11 the placement of FSDP2 with TP."""
    placements = importlib.import_module("torch.distributed.tensor.placement_types")
    torch.serialization.add_safe_globals([placements._StridedShard])


@uses_private_names
def clear_dtensor_caches() -> None:
    """DTensor caches by mesh equality, which ignores groups, so entries outlive their groups."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    # This runs at exit too, where a first import can fail. So it avoids torch's own helper in
    # `tensor.debug`, which imports the compiler.
    from torch.distributed.tensor import DTensor, _collective_utils, _redistribute
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
    torch._C._clear_DTensor_sharding_propagator_cache()
    ShardingPropagator._propagate_tensor_meta_cached.cache_clear()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()
    _collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()
