"""`MeshRegistry`: a world's record of its meshes. It does not keep the meshes alive."""

import copy
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from meshcore._comm.group import Group
from meshcore._layout.layout import Layout
from meshcore._mesh.family import Family
from meshcore._plugins.choice import describe_options
from meshcore._world.state import WorldState


@dataclass(eq=False)
class Geometry:
    """One object for all of a world's meshes with one device type and layout.

    Equal meshes must have equal hashes, but torch's hash also depends on the root mesh. So all
    of them use the hash that torch computes for the first.
    """

    hash: int | None = None
    roots: set[Layout] = field(default_factory=set)

    def is_new_root(self, root: Layout) -> bool:
        """Record `root`, and return whether torch has seen this geometry under other roots only."""
        new = bool(self.roots) and root not in self.roots
        self.roots.add(root)
        return new

    def hashed(self, own: Callable[[], int]) -> int:
        if self.hash is None:
            self.hash = own()
        return self.hash


class MeshRegistry:
    def __init__(self) -> None:
        self._geometries: dict[Hashable, Geometry] = {}
        self._families: dict[tuple[str, Layout], list[tuple[weakref.ref[Family], Family]]] = {}
        #: The views that torch has concatenated, by dimension and then by group. See `twins`.
        self.concatenated: dict[Hashable, dict[Group, weakref.WeakValueDictionary[int, object]]]
        self.concatenated = {}

    @staticmethod
    def of(world: WorldState) -> "MeshRegistry":
        if world.meshes is None:
            world.meshes = MeshRegistry()
        registry: MeshRegistry = world.meshes
        return registry

    def geometry(self, family: Family, layout: Layout) -> Geometry:
        # DTensor may label a result with any equal mesh, and FSDP2 needs it to be of its own root.
        root = family.layout if family.rerooted else None
        return self._geometries.setdefault((family.device.type, layout, root), Geometry())

    def remember(self, family: Family) -> None:
        """Keep a shallow copy of `family`, for unpickling.

        The copy sees the dimensions that are derived later. The family itself must be freed with
        its meshes, because groups whose timeout it changed are not reused while it lives.
        """

        def is_superseded(old: Family) -> bool:
            return old.dims == family.dims and old.derived.keys() <= family.derived.keys()

        entries = self._families.setdefault((family.device.type, family.layout), [])
        entries[:] = [(ref, old) for ref, old in entries if ref() or not is_superseded(old)]
        entries.append((weakref.ref(family), copy.copy(family)))

    def recall(self, device_type: str, layout: Layout) -> list[Family]:
        """The families whose root has this device type and layout, the newest first."""
        return [family for _, family in reversed(self._families.get((device_type, layout), []))]


def describe_backends(family: Family) -> str:
    """Each dimension's backend and options, as a text that is the same on every rank."""
    return "; ".join(f"{d.choice.name} {describe_options(d.choice.options)}" for d in family.dims)
