"""`Islands`: how a group's members are divided into islands, and share the lanes between them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property


def number_in_order(keys: Sequence[Hashable]) -> list[int]:
    """Give equal keys the same number. ["b", "a", "b"] gives [0, 1, 0]."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


@dataclass(frozen=True)
class Islands:
    """Lane `i` joins the `i`-th members of all islands, so the smallest island sets their number.

    The data of an island's member `i` travels on lane `i % lanes`. With the islands (0, 2, 3) and
    (1, 4), the lanes join (0, 1) and (2, 4), and member 3 uses the first.
    """

    #: Each member's island.
    island_of: Sequence[int]
    #: This member's rank in the group.
    rank: int

    @cached_property
    def members(self) -> list[list[int]]:
        """Each island's members, in the group's order."""
        members: list[list[int]] = [[] for _ in range(max(self.island_of) + 1)]
        for member, island in enumerate(self.island_of):
            members[island].append(member)
        return members

    @cached_property
    def count(self) -> int:
        return len(self.members)

    @cached_property
    def own(self) -> int:
        return self.island_of[self.rank]

    @cached_property
    def neighbours(self) -> list[int]:
        """The members of this member's island, itself included."""
        return self.members[self.own]

    @cached_property
    def index(self) -> int:
        """This member's rank in its island."""
        return self.neighbours.index(self.rank)

    @cached_property
    def lanes(self) -> int:
        return min(map(len, self.members))

    @cached_property
    def riders(self) -> list[list[list[int]]]:
        """By lane and then by island, the members whose data travels on that lane."""
        lanes = self.lanes
        return [[members[lane::lanes] for members in self.members] for lane in range(lanes)]

    @cached_property
    def in_lane_order(self) -> list[int]:
        return [member for lane in self.riders for members in lane for member in members]

    @cached_property
    def riders_by_lane(self) -> list[int]:
        return [sum(map(len, lane)) for lane in self.riders]

    def index_of(self, member: int) -> int | None:
        """A member's rank in this member's island, or None if it is on another."""
        return self.neighbours.index(member) if self.island_of[member] == self.own else None
