"""Keeps DTensor from reusing an earlier mesh's groups for FSDP2 with TP.

FSDP2 concatenates its mesh with TP's into a mesh of torch's own class. Such meshes compare equal
whatever their groups are, and DTensor and the compiler cache by that equality. Two dimensions are
*twins* if they have the same ranks and name, but different groups.
"""

import gc
import logging
from weakref import WeakValueDictionary

from meshcore._comm.group import Group
from meshcore._mesh.family import Family
from meshcore._mesh.registry import MeshRegistry
from meshcore._mesh.views import Dims
from meshcore._torch import torch_mesh

_log = logging.getLogger("meshcore")


def replace_twins(family: Family, dims: Dims, view: object) -> None:
    """Drop what torch has cached for twins of `dims`. Call it before torch concatenates `view`."""
    concatenated = MeshRegistry.of(family.world).concatenated
    for dim in dims:
        if dim.group is None:
            continue
        key = (family.ranks, family.device.type, dim.axis, dim.name)
        views_by_group = concatenated.setdefault(key, {})
        twins = [group for group in views_by_group if not _interchangeable(group, dim.group)]
        earlier_views = [views_by_group.pop(twin) for twin in twins]
        views_by_group.setdefault(dim.group, WeakValueDictionary())[id(view)] = view
        if not twins:
            continue
        torch_mesh.clear_dtensor_caches()
        torch_mesh.drop_compiled_code()
        gc.collect()  # A dropped FSDP2 model holds its views in reference cycles.
        if any(earlier_views):
            _log.warning(
                "FSDP2 with TP has used an earlier mesh with the same ranks and the same dimension "
                "%r, but another group, and that mesh is still referenced. DTensor cannot tell the "
                "two apart: if you use parameters of both, it may communicate over either group. "
                "Drop the models on the earlier mesh, or give this mesh other dimension names.",
                dim.name,
            )


def _interchangeable(old: Group, new: Group) -> bool:
    """Whether the two are one group, or would be if `set_timeout` had not been called."""
    if old is new:
        return True
    shareable = old.key is not None and old.key == new.key and new.connection.spec.options.share
    return shareable and not old.error
