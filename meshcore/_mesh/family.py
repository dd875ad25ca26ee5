"""`Family`: the state that a root mesh shares with all views that are derived from it."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from meshcore._comm.group import Group
from meshcore._layout.layout import Layout
from meshcore._layout.strides import Axis
from meshcore._plugins import catalog
from meshcore._plugins.choice import Choice
from meshcore._store.agreement import Agreement
from meshcore._store.identity import digest
from meshcore._world.group_cache import Request, mixture_of
from meshcore._world.state import WorldState


class Dimension(NamedTuple):
    name: str | None
    axis: Axis
    choice: Choice
    #: None on a rank outside the mesh.
    group: Group | None
    #: The names of the dimensions that this one was flattened from, or else its own name.
    parts: tuple[str | None, ...]


@dataclass(eq=False)
class Family:
    world: WorldState
    device: torch.device
    #: The mesh's `backend` argument.
    default: Choice
    layout: Layout
    dims: tuple[Dimension, ...] = ()
    flattened: dict[str, Dimension] = field(default_factory=dict)
    #: The dimensions of views that the root lacks. An unpickled view finds its groups here.
    derived: dict[Hashable, Dimension] = field(default_factory=dict)
    #: The root meshes that `to_torch` made from reordered views.
    reordered_roots: WeakValueDictionary[Hashable, Any] = field(default_factory=WeakValueDictionary)
    #: Groups that `comm`, `get_cpu_group` and `unflatten` opened, each with its axis.
    on_demand: dict[Hashable, tuple[Axis, Group]] = field(default_factory=dict)

    #: The timeouts that `set_timeout` set through this family, which derived groups inherit. They
    #: do not inherit one set through another mesh, which only some of their members may have done.
    timeouts: dict[Group | None, timedelta] = field(default_factory=dict)
    #: Whether the root was made from a view of another family.
    rerooted: bool = False
    #: Whether the mesh was unpickled in a process with no such mesh, and so has no groups.
    detached: bool = False
    #: For each axis that was checked, a group along it whose ranks do not ascend.
    unsorted: dict[Axis, tuple[int, ...] | None] = field(default_factory=dict)
    #: 0 until compiled code holds one of the family's communicators, and then unique to it.
    compile_guard_id: int = 0
    #: Every rank's device type, if they may differ.
    device_types: Sequence[str] | None = None

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        return self.layout.ranks

    def add_derived(self, dims: Iterable[Dimension]) -> None:
        self.derived |= {(dim.axis, dim.name, dim.group): dim for dim in dims}

    def groups(self) -> list[Group]:
        """The family's open groups, without repeats."""
        found = [dim.group for dim in (*self.dims, *self.derived.values())]
        found += [group for _, group in self.on_demand.values()]
        return [group for group in dict.fromkeys(found) if group and not group.stopped]

    def inherited(self, dim: Dimension) -> Choice:
        """The backend choice for groups that are derived from `dim`."""
        timeout = self.timeouts.get(dim.group)
        return dim.choice if timeout is None else dim.choice.timed(timeout)

    def request(self, members: tuple[int, ...], choice: Choice, name: str | int) -> Request:
        description = f"mesh_{name}" if isinstance(name, str) else f"mesh_dim_{name}"
        types = self.device_types
        mixture = mixture_of([types[member] for member in members]) if types else ""
        label = f"dimension {name!r}"
        return Request(members, self.device, choice, label, description, mixture=mixture)

    def claims(self, choices: Sequence[Choice], names: Sequence[str | int]) -> dict[str, str]:
        """What all ranks must agree on before they open these dimensions."""
        if self.device_types is None:
            return self._own_claims(choices, names)
        claims: dict[str, str] = {}
        for choice, name in zip(choices, names, strict=True):
            if catalog.is_composite(choice.name):
                claims |= self._own_claims([choice], [name])
        return claims

    def compare_within_type(
        self, agreement: Agreement, choices: Sequence[Choice], names: Sequence[str | int]
    ) -> None:
        """Compare what `claims` has left out, since it depends on the device type."""
        if self.device_types:
            from meshcore._world.mixed import compare_within_type

            claims = self._own_claims(choices, names)
            compare_within_type(agreement, "mesh", self.device_types, self.world.rank, claims)

    def _own_claims(self, choices: Sequence[Choice], names: Sequence[str | int]) -> dict[str, str]:
        claims: dict[str, str] = {}
        for choice, name in zip(choices, names, strict=True):
            claims |= self.world.groups.claims(choice, self.device.type, f"dimension {name!r}")
        return claims

    def open(self, request: Request) -> Group:
        """Return a matching open group, or connect one. Connecting is collective over members."""
        world = self.world
        world.require_open()
        if group := world.groups.find(request):
            return group
        claims = {"order of the members": describe_ranks(request.members)}
        claims |= world.groups.claims(request.choice, request.device_type, "the group")
        purpose = f"making the group of {request.label}"
        with world.collective(
            request.members, purpose, request.choice.timeout, claims
        ) as agreement:
            return world.groups.open(agreement, "group", request)


def describe_ranks(ranks: Sequence[int]) -> str:
    """A short text for the ranks, which differs for different lists."""
    if len(ranks) <= 16:
        return str(list(ranks))
    return f"[{', '.join(map(str, ranks[:4]))}, ...], digest {digest(ranks)}"
