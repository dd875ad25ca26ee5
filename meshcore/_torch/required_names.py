"""On a torch newer than any tested, detect changed private names at the first mesh, not mid-job."""

import functools
import pkgutil

from meshcore._torch import compat
from meshcore._torch.mesh_adapter import MeshAdapter
from meshcore._torch.torch_mesh import torch_layout, without_groups

_TABLES = "pg_map pg_names pg_group_ranks pg_backend_config pg_to_tag tags_to_pg pg_coalesce_state"
_MESH_METHODS = "_concatenate _flatten _unflatten _create_flatten_mesh _get_root_mesh _stable_hash"

#: For each module of `torch.distributed`, the private names that meshes and their groups need.
REQUIRED = {
    "distributed_c10d": [
        *(f"_world.{table}" for table in _TABLES.split()),
        *("_register_process_group", "_unregister_process_group", "_update_default_pg"),
        *("_get_default_store", "_default_pg_init_method", "Backend.backend_type_map"),
        *(f"ProcessGroup._set_{what}" for what in ("default_backend", "group_name", "group_desc")),
        *("ProcessGroup._register_backend", "ProcessGroup._get_backend"),
    ],
    "_mesh_layout": ["_MeshLayout", "_FlatLayout"],
    "device_mesh": [f"DeviceMesh.{method}" for method in _MESH_METHODS.split()],
    "tensor": ["DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding"],
    "tensor._sharding_prop": ["ShardingPropagator._propagate_tensor_meta_cached"],
    "tensor._redistribute": ["_gen_transform_infos", "clear_redistribute_planner_cache"],
    "tensor._collective_utils": ["MeshTopoInfo.build_from_mesh"],
}


@functools.cache
@compat.uses_private_names
def check_release() -> None:
    """Raise `UnsupportedError` if this torch lacks a private name that meshcore needs."""
    for module, names in REQUIRED.items():
        for name in names:
            pkgutil.resolve_name(f"torch.distributed.{module}:{name}")
    torch_layout([((2, 1),)])
    # For "xla", torch's constructor sets every attribute that needs no default group.
    for name in vars(without_groups("xla", [0], None)):
        if not hasattr(MeshAdapter, name):
            raise AttributeError(f"meshcore's DeviceMesh lacks torch's new attribute {name!r}")
