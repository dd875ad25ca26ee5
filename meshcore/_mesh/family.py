"""What a root mesh shares with all the views that are derived from it."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from meshcore._comm.group import Group
from meshcore._control.identity import digest
from meshcore._layout.layout import Layout
from meshcore._layout.strides import Axis
from meshcore._plugins.choice import Choice
from meshcore._world.group_cache import Request
from meshcore._world.state import WorldState


class Dimension(NamedTuple):
    name: str | None
    axis: Axis
    choice: Choice
    #: None on a rank outside the mesh.
    group: Group | None
    #: The names of the dimensions that it was flattened from, or else its own.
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
    #: Every dimension that a view has beside the root's, by which a loaded view finds its groups.
    derived: dict[Hashable, Dimension] = field(default_factory=dict)
    #: What `to_torch` made of reordered views, while it is in use.
    reordered_roots: WeakValueDictionary[Hashable, Any] = field(default_factory=WeakValueDictionary)
    #: Groups that `comm`, `get_cpu_group` and `unflatten` opened, each with its axis.
    on_demand: dict[Hashable, tuple[Axis, Group]] = field(default_factory=dict)

    #: What `set_timeout` on this family gave a group. A change through another mesh that shares
    #: the group is not inherited: it may reach only some members of a derived group.
    timeouts: dict[Group | None, timedelta] = field(default_factory=dict)
    #: Whether its root is another family's view.
    rerooted: bool = False
    #: Whether it was loaded where there was no such mesh, and so is geometry alone.
    detached: bool = False
    #: For each axis that was checked, a group along it whose ranks do not ascend.
    unsorted: dict[Axis, tuple[int, ...] | None] = field(default_factory=dict)
    #: Not 0 once compiled code holds one of its communicators, and then no other family's.
    compiled_code_tie: int = 0

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        return self.layout.ranks

    def add_derived(self, dims: Iterable[Dimension]) -> None:
        self.derived |= {(dim.axis, dim.name, dim.group): dim for dim in dims}

    def groups(self) -> list[Group]:
        """All that are open, each once."""
        found = [dim.group for dim in (*self.dims, *self.derived.values())]
        found += [group for _, group in self.on_demand.values()]
        return [group for group in dict.fromkeys(found) if group and not group.stopped]

    def inherited(self, dim: Dimension) -> Choice:
        timeout = self.timeouts.get(dim.group)
        return dim.choice if timeout is None else dim.choice.timed(timeout)

    def request(self, members: tuple[int, ...], choice: Choice, name: str | int) -> Request:
        description = f"mesh_{name}" if isinstance(name, str) else f"mesh_dim_{name}"
        return Request(members, self.device, choice, f"dimension {name!r}", description)

    def claims(self, choices: Sequence[Choice], names: Sequence[str | int]) -> dict[str, str]:
        """What ranks must agree on before they open these dimensions."""
        claims: dict[str, str] = {}
        for choice, name in zip(choices, names, strict=True):
            claims |= self.world.groups.claims(choice, self.device.type, f"dimension {name!r}")
        return claims

    def open(self, request: Request) -> Group:
        """Find a group, or else connect it, which is collective over its members."""
        world = self.world
        world.require_open()
        if group := world.groups.find(request):
            return group
        claims = {"order of the members": describe_ranks(request.members)}
        claims |= world.groups.claims(request.choice, request.device.type, "the group")
        purpose = f"making the group of {request.label}"
        with world.collective(
            request.members, purpose, request.choice.timeout, claims
        ) as agreement:
            return world.groups.open(agreement, "group", request)


def describe_ranks(ranks: Sequence[int]) -> str:
    """Short, and different for different lists."""
    if len(ranks) <= 16:
        return str(list(ranks))
    return f"[{', '.join(map(str, ranks[:4]))}, ...], digest {digest(ranks)}"
