"""`Levels`: the steps inside an island and on a lane, from which the collectives are built."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from meshcore import Transport
from meshcore_two_level._islands import Islands

_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def fold(rows: Sequence[Tensor], op: str, out: Tensor) -> Tensor:
    """Reduce the rows in order, for the same bits everywhere. `out` may be one of the first two."""
    total, *others = rows
    for row in others:
        total = _ELEMENTWISE[op](total, row, out=out)
    return out


def _starts_with(t: Tensor, header: Tensor) -> bool:
    return torch.equal(t[: len(header)].view(torch.uint8), header.view(torch.uint8))


def join(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate flat tensors. With `out`, autocast does not interfere."""
    return torch.cat(tuple(tensors), out=tensors[0].new_empty(sum(t.numel() for t in tensors)))


@dataclass(slots=True)
class Levels:
    """One call's view of the parts. `shares` are the lengths of a buffer's slices, by lane."""

    islands: Islands
    device: torch.device
    island: Transport
    #: None on a member that is on no lane.
    own_lane: Transport | None
    #: It applies to each step, as on Gloo.
    timeout: float
    #: What must be the same on all islands, until the first `exchange` has compared it.
    call: str | None

    @property
    def lane(self) -> Transport:
        assert self.own_lane is not None
        return self.own_lane

    def even_shares(self, t: Tensor, smallest: int) -> list[int]:
        """Divide `t` among the lanes, or among as many as get `smallest` bytes each."""
        lanes = max(min(self.islands.lanes, t.nbytes // smallest), 1)
        share, rest = divmod(t.numel(), lanes)
        return [share + 1] * rest + [share] * (lanes - rest)

    def own_slice(self, t: Tensor, shares: list[int]) -> Tensor | None:
        index = self.islands.index
        if index >= len(shares):
            return None
        return t if len(shares) == 1 else t.narrow(0, sum(shares[:index]), shares[index])

    def reduce_to_lanes(self, t: Tensor, shares: list[int], op: str) -> Tensor | None:
        """Reduce `t` over the island, and return this member's slice of that. `t` may change."""
        if self._is_even(shares):
            own = t.new_empty(shares[0])
            self.island.reduce_scatter(own, t, op, self.timeout)
            return own.cpu()
        if len(shares) == 1 and t.is_cpu:  # For a small tensor, this is the shortest way.
            self.island.all_reduce(t, op, self.timeout)
        else:
            for lane, part in enumerate(t.split(shares)):
                self.island.reduce(part, lane, op, self.timeout)
        own_slice = self.own_slice(t, shares)
        return None if own_slice is None else own_slice.cpu()

    def gather_from_lanes(self, t: Tensor, shares: list[int], own: Tensor | None) -> None:
        """Fill `t` on all of the island's members with the slices that the lanes have brought."""
        if self._is_even(shares):
            assert own is not None
            self.island.all_gather(t, own.to(self.device), self.timeout)
            return
        for lane, part in enumerate(t.split(shares) if len(shares) > 1 else [t]):
            if lane == self.islands.index and own is not None and own is not part:
                part.copy_(own)
            self.island.broadcast(part, lane, self.timeout)

    def exchange(self, outgoing: Sequence[Tensor], counts: list[int]) -> list[Tensor]:
        """On the lane, send each island its tensor, and return the `counts` elements from each."""
        own, call, self.call = self.islands.own, self.call, None
        # Different collectives all come here, so the lane's backend cannot tell them apart.
        digest = hashlib.blake2b(str(call).encode(), digest_size=16).digest()
        header = torch.frombuffer(bytearray(digest), dtype=outgoing[own].dtype)
        skip = header.numel() if call else 0
        others = [t for island, t in enumerate(outgoing) if island != own]
        pieces = [piece for t in others for piece in (header, t)] if call else others
        sent, received = [skip + t.numel() for t in outgoing], [skip + count for count in counts]
        sent[own] = received[own] = 0
        arrived = outgoing[own].new_empty(sum(received))
        joined = pieces[0] if len(pieces) == 1 else join(pieces)
        self.lane.all_to_all(arrived, joined, received, sent, self.timeout)
        incoming = arrived.split_with_sizes(received)
        if call and not all(_starts_with(t, header) for t in incoming if t.numel()):
            raise RuntimeError(
                f"the ranks' calls differ: this island is in {call}, and another is not"
            )
        return [outgoing[own] if island == own else t[skip:] for island, t in enumerate(incoming)]

    def _is_even(self, shares: list[int]) -> bool:
        return len(shares) == len(self.islands.neighbours) and min(shares) == max(shares)
