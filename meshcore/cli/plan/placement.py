"""How a layout maps to hosts that each hold consecutive ranks."""

from dataclasses import dataclass
from math import ceil, prod

from meshcore._layout.layout import Layout


@dataclass(frozen=True)
class Dimension:
    name: str
    size: int
    #: How far apart the ranks of a group are.
    stride: int
    groups: int
    groups_across_hosts: int

    def group(self, number: int) -> range:
        """Groups are numbered in the order of their first ranks."""
        block, offset = divmod(number, self.stride)
        first = block * self.stride * self.size + offset
        return range(first, first + self.stride * self.size, self.stride)

    def number_of(self, rank: int) -> int:
        """Which group holds `rank`."""
        return rank // (self.stride * self.size) * self.stride + rank % self.stride


class Placement:
    def __init__(self, layout: Layout, ranks_per_host: int) -> None:
        self.layout = layout
        self.world_size = layout.size()
        self.ranks_per_host = min(ranks_per_host, self.world_size)
        self.hosts = ceil(self.world_size / self.ranks_per_host)
        self.dimensions: list[Dimension] = []
        for index, (name, size) in enumerate(zip(layout.names or (), layout.shape, strict=True)):
            stride, groups = prod(layout.shape[index + 1 :]), self.world_size // size
            crossings = self._crossings(size, stride)
            self.dimensions.append(Dimension(name, size, stride, groups, crossings))

    @property
    def innermost(self) -> Dimension:
        """The last dimension whose size is more than 1."""
        return next((d for d in reversed(self.dimensions) if d.size > 1), self.dimensions[-1])

    @property
    def communicators(self) -> int:
        """How many communicators each rank opens, including the world's. Equal groups share one."""
        return len({range(self.world_size), *(dim.group(0) for dim in self.dimensions)})

    def ranks_on(self, host: int) -> range:
        first = host * self.ranks_per_host
        return range(first, min(first + self.ranks_per_host, self.world_size))

    def hosts_of(self, group: range) -> int:
        if group.step >= self.ranks_per_host:
            return len(group)
        return group[-1] // self.ranks_per_host - group[0] // self.ranks_per_host + 1

    def better_order(self) -> list[Dimension] | None:
        """An order whose innermost dimension stays inside hosts, if this one's does not."""
        fitting = [d for d in self.dimensions if d.size > 1 and self.ranks_per_host % d.size == 0]
        if not (fitting and self.innermost.groups_across_hosts):
            return None
        last = max(reversed(fitting), key=lambda dim: dim.size)
        return [*(dim for dim in self.dimensions if dim is not last), last]

    def _crossings(self, size: int, stride: int) -> int:
        """How many groups cross hosts.

        A group stays on one host if its first rank is among that host's first `room` ranks.
        """
        per_host = self.ranks_per_host
        room = per_host - (size - 1) * stride
        if size == 1:
            return 0
        if room <= 0:
            return self.world_size // size

        def staying_before(rank: int) -> int:
            return rank // per_host * room + min(rank % per_host, room)

        blocks = range(0, self.world_size, size * stride)
        staying = sum(staying_before(first + stride) - staying_before(first) for first in blocks)
        return self.world_size // size - staying
