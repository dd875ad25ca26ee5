"""Checks that reject a mesh with which torch's tools would fail or compute wrong values."""

from itertools import pairwise

from meshcore._layout import strides
from meshcore._mesh.family import Family, describe_ranks
from meshcore._mesh.views import Dims
from meshcore._torch.compat import c10d
from meshcore.errors import MeshError


def require_installed(family: Family, action: str) -> None:
    family.world.require_open()
    if family.world.bridge is None:
        c10d()  # This raises a better error if torch was built without torch.distributed.
        raise MeshError(
            f"{action} needs the mesh's world to be torch's default group. Call "
            "world.install() on all ranks first, or use comm(), which works without that."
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
    """A group along `axis` whose ranks do not ascend, if there is one.

    Other ranks' groups count too, so that all ranks get the same answer.
    """
    if axis not in family.unsorted:
        root = family.layout
        # Without an explicit list of ranks, all groups along an axis have the same order.
        starts = strides.origins(axis, root.size()) if root._table.listed else [0]
        groups = (root._along(axis, start) for start in starts)
        unsorted = (group for group in groups if any(a > b for a, b in pairwise(group)))
        family.unsorted[axis] = next(unsorted, None)
    return family.unsorted[axis]
