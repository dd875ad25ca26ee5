"""Each collective that uses the lanes, as the three stages of one chunk.

The tensors are on the island's device, and the shares on the CPU. Averages are divided on the CPU,
because devices round that differently.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from meshcore_two_level._levels import Levels, fold, join

#: Bytes. A further lane costs more than it saves if it carries less than this.
_SMALLEST_SHARE = 128 << 10


def _summed(op: str) -> str:
    return "sum" if op == "avg" else op


def _finished(total: Tensor, op: str, levels: Levels) -> Tensor:
    return total.div_(len(levels.islands.island_of)) if op == "avg" else total


@dataclass(slots=True)
class _Sliced:
    """For a collective that divides one tensor evenly among the lanes."""

    levels: Levels
    t: Tensor
    shares: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.shares = self.levels.even_shares(self.t, _SMALLEST_SHARE)


@dataclass(slots=True)
class AllReduce(_Sliced):
    op: str

    def collect(self) -> Tensor | None:
        return self.levels.reduce_to_lanes(self.t, self.shares, _summed(self.op))

    def cross(self, share: Tensor) -> Tensor:
        levels, op = self.levels, _summed(self.op)
        if levels.islands.count == 2:  # A swap moves as many bytes, in half as many trips.
            counts = [share.numel()] * 2
            fold(levels.exchange([share, share], counts), op, share)
        else:
            levels.lane.all_reduce(share, op, levels.timeout)
        return _finished(share, self.op, levels)

    def spread(self, share: Tensor | None) -> None:
        self.levels.gather_from_lanes(self.t, self.shares, share)


@dataclass(slots=True)
class Reduce(_Sliced):
    dst: int
    op: str

    def collect(self) -> Tensor | None:
        return self.levels.reduce_to_lanes(self.t, self.shares, _summed(self.op))

    def cross(self, share: Tensor) -> Tensor:
        levels, islands = self.levels, self.levels.islands
        target = islands.island_of[self.dst]
        rows = share.new_empty(islands.count * share.numel()) if target == islands.own else None
        levels.lane.gather(rows, share, target, levels.timeout)
        if rows is None:
            return share
        return _finished(fold(rows.chunk(islands.count), _summed(self.op), share), self.op, levels)

    def spread(self, share: Tensor | None) -> None:
        if self.levels.islands.index_of(self.dst) is not None:
            self.levels.gather_from_lanes(self.t, self.shares, share)


@dataclass(slots=True)
class Broadcast(_Sliced):
    src: int

    def collect(self) -> Tensor | None:
        levels = self.levels
        root, own = levels.islands.index_of(self.src), levels.own_slice(self.t, self.shares)
        if root is not None:
            levels.island.broadcast(self.t, root, levels.timeout)
        if own is None or own.is_cpu:
            return own
        return torch.empty_like(own, device="cpu") if root is None else own.cpu()

    def cross(self, share: Tensor) -> Tensor:
        levels = self.levels
        levels.lane.broadcast(share, levels.islands.island_of[self.src], levels.timeout)
        return share

    def spread(self, share: Tensor | None) -> None:
        if self.levels.islands.index_of(self.src) is None:
            self.levels.gather_from_lanes(self.t, self.shares, share)


@dataclass(slots=True)
class _ByMember:
    """For a collective in which each member has a `part`, and `rows` has one for each member."""

    levels: Levels
    rows: Tensor
    part: Tensor

    def shares(self) -> list[int]:
        return [riders * self.part.numel() for riders in self.levels.islands.riders_by_lane]

    def counts_on_lane(self) -> list[int]:
        """The elements of each island's parts on this member's lane."""
        islands = self.levels.islands
        return [len(members) * self.part.numel() for members in islands.riders[islands.index]]

    def has_own_lane(self) -> bool:
        """Whether every member of this island is on a lane, and so carries only its own part."""
        return len(self.levels.islands.neighbours) == self.levels.islands.lanes


@dataclass(slots=True)
class AllGather(_ByMember):
    def collect(self) -> Tensor | None:
        if self.has_own_lane():
            return self.part.cpu()
        levels, islands = self.levels, self.levels.islands
        parts = self.part.new_empty(len(islands.neighbours), self.part.numel())
        levels.island.all_gather(parts.view(-1), self.part, levels.timeout)
        if levels.own_lane is None:
            return None
        return parts[islands.index :: islands.lanes].contiguous().view(-1).cpu()

    def cross(self, share: Tensor) -> Tensor:
        levels, counts = self.levels, self.counts_on_lane()
        return join(levels.exchange([share] * len(counts), counts))

    def spread(self, share: Tensor | None) -> None:
        arrived = self.part.new_empty(self.rows.shape)
        self.levels.gather_from_lanes(arrived.view(-1), self.shares(), share)
        rows = self.rows.unbind()
        for member, row in zip(self.levels.islands.in_lane_order, arrived.unbind(), strict=True):
            rows[member].copy_(row)


@dataclass(slots=True)
class ReduceScatter(_ByMember):
    op: str

    def collect(self) -> Tensor | None:
        rows = self.rows.unbind()
        ordered = join([rows[member] for member in self.levels.islands.in_lane_order])
        return self.levels.reduce_to_lanes(ordered, self.shares(), _summed(self.op))

    def cross(self, share: Tensor) -> Tensor:
        levels, counts = self.levels, self.counts_on_lane()
        own = levels.islands.own
        rows = levels.exchange(share.split(counts), [counts[own]] * len(counts))
        return _finished(fold(rows, _summed(self.op), rows[0]), self.op, levels)

    def spread(self, share: Tensor | None) -> None:
        if self.has_own_lane():
            assert share is not None
            self.part.copy_(share)
            return
        islands, width = self.levels.islands, self.part.numel()
        riders = [lane[islands.own] for lane in islands.riders]
        parts = self.part.new_empty(len(islands.neighbours), width)
        shares = [len(members) * width for members in riders]
        self.levels.gather_from_lanes(parts.view(-1), shares, share)
        order = [member for members in riders for member in members]
        self.part.copy_(parts[order.index(islands.rank)])
