"""torch's own mesh class, its layouts, and the caches in which DTensor keeps meshes."""

import dataclasses
import gc
import importlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from meshcore._layout.strides import Axis
from meshcore._torch.compat import RELEASE, has_distributed, real_tensors, uses_private_names
from meshcore._torch.compiler import teach_mesh_variable

if TYPE_CHECKING or has_distributed():
    from torch.distributed.device_mesh import DeviceMesh as TorchMesh
else:

    class TorchMesh:
        """A torch without distributed has no mesh to derive from."""


__all__ = ["TorchMesh"]


@uses_private_names
def torch_layout(axes: Sequence[Axis]) -> Any:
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
    """What torch's constructor makes of `_init_backend=False` and its other private arguments."""
    with real_tensors():
        return TorchMesh(device_type, grid, mesh_dim_names=names, _init_backend=False, **private)


def live_dtensors_use(name: Any, group_name: str) -> bool:
    """Whether a DTensor lives on a mesh of torch's own class with this group in this dimension."""
    from torch.distributed.tensor import DTensor

    clear_dtensor_caches()
    gc.collect()
    for found in gc.get_objects():
        if issubclass(type(found), DTensor) and type(mesh := found.device_mesh) is TorchMesh:
            dims = zip(
                mesh.mesh_dim_names or (), getattr(mesh, "_dim_group_names", ()), strict=False
            )
            # The compiler keeps the fake tensors that it traced with.
            if (name, group_name) in dims and not hasattr(found._local_tensor, "fake_mode"):
                return True
    return False


def drop_compiled_code() -> None:
    """It names its groups, but is not guarded by them where the mesh is of torch's own class."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


@uses_private_names
def introduce_to_torch(
    subclass: type, constants: Sequence[str], lookups: Sequence[str], methods: Sequence[str]
) -> None:
    """To `torch.load`, and to the compiler, which must be told of a mesh's every member."""
    torch.serialization.add_safe_globals([subclass])
    if not has_distributed():
        return
    if RELEASE < (2, 12):  # Its compiler knows a mesh by the exact class.
        variables = importlib.import_module("torch._dynamo.variables.distributed")
        is_mesh = staticmethod(lambda value: issubclass(type(value), TorchMesh))
        variables.DeviceMeshVariable.is_device_mesh = is_mesh
        teach_mesh_variable(variables.DeviceMeshVariable, subclass, lookups)
        return
    sys.modules[TorchMesh.__module__]._register_distributed_opaque_types()
    opaque = importlib.import_module("torch._library.opaque_object")
    torchs = opaque.get_opaque_obj_info(TorchMesh)
    members = dict.fromkeys([*constants, *lookups], opaque.MemberType.USE_REAL)
    members |= dict.fromkeys(methods, opaque.MemberType.INLINED)
    opaque._OPAQUE_TYPES[subclass] = dataclasses.replace(
        torchs,
        members=torchs.members | members,
        guard_fn=lambda mesh: [*torchs.guard_fn(mesh), mesh._compiled_code_tie],
    )


@uses_private_names
def let_torch_load_dtensors() -> None:
    """The import does it, but on 2.11 not for the placement that FSDP2 with TP uses."""
    placements = importlib.import_module("torch.distributed.tensor.placement_types")
    torch.serialization.add_safe_globals([placements._StridedShard])


@uses_private_names
def clear_dtensor_caches() -> None:
    """DTensor caches by mesh equality, which ignores groups, and so outlives a teardown."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    from torch.distributed.tensor import _collective_utils, _redistribute, debug
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    debug._clear_sharding_prop_cache()
    ShardingPropagator._propagate_tensor_meta_cached.cache_clear()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()
    _collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()
