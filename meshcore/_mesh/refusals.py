"""The meshes with which torch's tools would compute something wrong, or over the wrong group."""

from itertools import pairwise

from meshcore._comm.group import Group
from meshcore._layout import strides
from meshcore._mesh.family import Family, describe_ranks
from meshcore._mesh.registry import MeshRegistry
from meshcore._mesh.views import Dims
from meshcore._torch import torch_mesh
from meshcore._torch.compat import c10d
from meshcore.errors import MeshError


def require_installed(family: Family, user: str) -> None:
    family.world.require_open()
    if family.world.bridge is None:
        c10d()
        raise MeshError(
            f"{user} needs the mesh's world to be torch's default group. Call "
            "world.install() on all ranks first, or use comm(), which needs no such thing."
        )


def require_ascending(family: Family, dims: Dims) -> None:
    for index, dim in enumerate(dims):
        if group := unsorted_group(family, dim.axis):
            raise MeshError(
                f"Dimension {dim.name or index!r} has the group {describe_ranks(group)}, whose "
                "ranks do not ascend. torch sorts the ranks of groups that it makes itself "
                "(for FSDP's integer reshard_after_forward and separate reduce-scatter group, and "
                "from the mesh of FSDP with TP), which would silently corrupt results. Use an "
                "ascending grid, or if you use none of those, to_torch(allow_permuted=True)."
            )


def unsorted_group(family: Family, axis: strides.Axis) -> tuple[int, ...] | None:
    """Any rank's group counts, so that all ranks refuse alike."""
    if axis not in family.unsorted:
        root, starts = family.layout, [0]
        if root._table.listed:
            starts = sorted({strides.origin([axis], position) for position in range(root.size())})
        groups = (root._along(axis, start) for start in starts)
        unsorted = (g for g in groups if any(a > b for a, b in pairwise(g)))
        family.unsorted[axis] = next(unsorted, None)
    return family.unsorted[axis]


def require_no_twin(family: Family, dims: Dims) -> None:
    """Meshes of torch's own class compare equal whatever their groups, and DTensor caches by that.

    Call this before such a mesh is built from `dims`.
    """
    lent = MeshRegistry.of(family.world).lent
    for dim in dims:
        if (group := dim.group) is None:
            continue
        known = lent.setdefault((family.ranks, family.device.type, dim.axis, dim.name), set())
        twins = {other for other in known if other is not group and not _was_retimed(other, group)}
        if any(torch_mesh.live_dtensors_use(dim.name, twin.name) for twin in twins):
            raise MeshError(
                f"A torch mesh that is still in use, such as that of FSDP with TP, has the same "
                f"ranks and the same dimension {dim.name!r} as this one, but another group (that "
                "one has failed, or its backend, options or timeout differ). DTensor cannot tell "
                "the two apart, and would send this mesh's traffic over the other's groups. Drop "
                "the models on the old mesh, or give this mesh other dimension names."
            )
        if twins:
            torch_mesh.drop_compiled_code()
        known -= twins
        known.add(group)


def _was_retimed(old: Group, new: Group) -> bool:
    """Whether only `set_timeout` kept the two from being one group. Either then serves."""
    shared = old.key is not None and old.key == new.key and new.connection.spec.options.share
    return shared and not old.refusal
