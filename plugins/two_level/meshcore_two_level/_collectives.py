"""`Collectives`: the operations that use the lanes, on tensors of the island's device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from meshcore import Transport
from meshcore_two_level import _chunks, _pipeline
from meshcore_two_level._islands import Islands
from meshcore_two_level._levels import Levels

#: meshcore reduces the other dtypes in one of these.
REDUCIBLE = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
#: The bytes of a chunk that one island sends on one lane, if there are two islands.
_SHARE = 4 << 20


@dataclass(frozen=True)
class Collectives:
    islands: Islands
    device: torch.device
    island: Transport
    #: None with one island, or on a member that is on no lane.
    lane: Transport | None

    def all_reduce(self, t: Tensor, op: str, timeout: float) -> None:
        if self.islands.count == 1:
            self.island.all_reduce(t, op, timeout)
        else:
            self._run_sliced(_chunks.AllReduce, t, timeout, op)

    def reduce(self, t: Tensor, dst: int, op: str, timeout: float) -> None:
        if self.islands.count == 1:
            self.island.reduce(t, dst, op, timeout)
        else:
            self._run_sliced(_chunks.Reduce, t, timeout, dst, op)

    def broadcast(self, t: Tensor, src: int, timeout: float) -> None:
        if self.islands.count == 1:
            self.island.broadcast(t, src, timeout)
        else:
            self._run_sliced(_chunks.Broadcast, t, timeout, src)

    def all_gather(self, out: Tensor, t: Tensor, timeout: float) -> None:
        if self.islands.count == 1:
            self.island.all_gather(out, t, timeout)
        else:
            self._run_by_member(_chunks.AllGather, out, t, timeout)

    def reduce_scatter(self, out: Tensor, t: Tensor, op: str, timeout: float) -> None:
        if self.islands.count == 1:
            self.island.reduce_scatter(out, t, op, timeout)
        else:
            self._run_by_member(_chunks.ReduceScatter, t, out, timeout, op)

    def _levels(self, kind: type, t: Tensor, timeout: float, more: tuple[object, ...]) -> Levels:
        call = f"{kind.__name__}{(t.numel(), t.dtype, *more)}"
        return Levels(self.islands, self.device, self.island, self.lane, timeout, call)

    def _run_sliced(self, kind: type, t: Tensor, timeout: float, *more: object) -> None:
        levels = self._levels(kind, t, timeout, more)
        length = self.islands.lanes * (_SHARE // t.itemsize)
        starts = range(0, t.numel(), length)
        _pipeline.run(
            lambda at: kind(levels, t[at : at + length] if len(starts) > 1 else t, *more), starts
        )

    def _run_by_member(
        self, kind: type, whole: Tensor, part: Tensor, timeout: float, *more: object
    ) -> None:
        levels, rows = self._levels(kind, part, timeout, more), whole.view(-1, part.numel())
        width = max(2 * _SHARE // (max(self.islands.riders_by_lane) * part.itemsize), 1)
        _pipeline.run(
            lambda at: kind(levels, rows[:, at : at + width], part[at : at + width], *more),
            range(0, part.numel(), width),
        )
