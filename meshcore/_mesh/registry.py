"""`MeshRegistry`: what a world remembers of its meshes. It keeps none of them alive."""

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

    Equal meshes must hash alike, even where torch would tell them apart by their roots. So they
    all take the hash that torch gives the first.
    """

    hash: int | None = None
    roots: set[Layout] = field(default_factory=set)

    def is_new_root(self, root: Layout) -> bool:
        """Whether torch has so far been given this geometry as a view of other roots only."""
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
        #: For each dimension as torch compares it, the groups that torch's own class was given.
        self.lent: dict[Hashable, set[Group]] = {}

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
        """The copy shares what the family derives later, but does not hold re-timed groups."""
        alike = self._families.setdefault((family.device.type, family.layout), [])
        alike[:] = [
            (original, old)
            for original, old in alike
            if original() or old.dims != family.dims or old.derived.keys() - family.derived.keys()
        ]
        alike.append((weakref.ref(family), copy.copy(family)))

    def recall(self, device_type: str, layout: Layout) -> list[Family]:
        """The families of this root, the newest first."""
        return [family for _, family in reversed(self._families.get((device_type, layout), []))]


def describe_backends(family: Family) -> str:
    """The same text on every rank."""
    return "; ".join(f"{d.choice.name} {describe_options(d.choice.options)}" for d in family.dims)
