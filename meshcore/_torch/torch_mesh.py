"""Building `torch.distributed.DeviceMesh` objects around groups that already exist."""

import gc
import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshcore._layout.strides import Axis
from meshcore._torch.compat import RELEASE, real_tensors, uses_private_names


def _torch_layout(axes: Sequence[Axis]) -> Any:
    module = importlib.import_module("torch.distributed._mesh_layout")
    sizes, strides = [], []
    for axis in axes:
        axis_sizes, axis_strides = zip(*axis, strict=True) if axis else ((1,), (1,))
        sizes.append(axis_sizes if len(axis) > 1 else axis_sizes[0])
        strides.append(axis_strides if len(axis) > 1 else axis_strides[0])
    if RELEASE < (2, 13):
        return module._MeshLayout(tuple(sizes), tuple(strides))
    return module._MeshLayout(list(map(module._FlatLayout, sizes, strides)))


@uses_private_names
def build(
    device_type: str,
    axes: Sequence[Axis],
    names: tuple[str, ...] | None,
    group_names: list[Any],
    groups: Mapping[str, Any],
    *,
    ranks: Sequence[int] = (),
    root: Any = None,
    permuted: bool = False,
) -> Any:
    """A root over `ranks`, or a view of `root`. A rank outside the mesh has no groups."""
    from torch.distributed.device_mesh import DeviceMesh

    extra: dict[str, Any] = {}
    if RELEASE >= (2, 16):  # From here on, torch can make its own groups in the mesh's order.
        extra["preserve_rank_order"] = permuted if root is None else root._preserve_rank_order
    with real_tensors():
        mesh = DeviceMesh(
            device_type,
            mesh_dim_names=names,
            _layout=_torch_layout(axes),
            _rank_map=torch.tensor(ranks, dtype=torch.int) if root is None else root._rank_map,
            _root_mesh=root,
            _init_backend=False,
            **extra,
        )
    mesh._dim_group_names = group_names
    (mesh if root is None else root)._pg_registry.update(groups)
    return mesh


@uses_private_names
def record_flattened(root: Any, name: str, flattened: Any) -> None:
    """Let torch slice `root` by `name`, and reuse the group where it would make its own."""
    if RELEASE < (2, 13) and name not in root._flatten_mapping:
        # There `_flatten` knows a layout again only in the very form that it would give it.
        layout = flattened._layout.coalesce()
        layout = layout.nest() if len(layout) > 1 else layout
        facts = {**vars(flattened), "_layout": layout, "_hash": None}
        flattened = object.__new__(type(flattened))
        vars(flattened).update(facts)
    root._flatten_mapping.setdefault(name, flattened)


@uses_private_names
def release_group(root: Any, name: str) -> None:
    """Stop a mesh that outlives a group from keeping its threads and sockets alive."""
    root._pg_registry.pop(name, None)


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


def drop_unused_meshes() -> None:
    clear_dtensor_caches()
    gc.collect()
