"""Collectives made of sends and receives. None deadlocks when a send blocks until it is received.

Trees take log2(size) steps, and suit small tensors. Rings take `size` steps, but each member sends
only about the tensor's size in each of the two phases of an all-reduce.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from meshcore._comm.arithmetic import combine
from meshcore._comm.staging import as_bytes

_LARGEST_FOR_TREE = 32 * 1024  # Bytes.


class Link(Protocol):
    """Moves bytes between members."""

    def send(self, t: Tensor, dst: int) -> None: ...
    def recv(self, t: Tensor, src: int) -> None: ...
    def together(self) -> AbstractContextManager[None]:
        """The transfers in this block are independent, and may start only when it ends."""


class Derived:
    """One collective call. The methods mirror those of `Transport`."""

    def __init__(self, link: Link, rank: int, size: int, device: torch.device) -> None:
        self._link = link
        self._rank = rank
        self._size = size
        self._device = device

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1, dtype=torch.uint8, device=self._device), "max")

    def broadcast(self, t: Tensor, src: int) -> None:
        parent, children = self._tree(src)
        if parent is not None:
            self._recv(t, parent)
        for child in reversed(children):
            self._send(t, child)

    def reduce(self, t: Tensor, dst: int, op: str) -> None:
        parent, children = self._tree(dst)
        for child in children:
            part = torch.empty_like(t)
            self._recv(part, child)
            combine(t, part, op)
        if parent is not None:
            self._send(t, parent)

    def all_reduce(self, t: Tensor, op: str) -> None:
        # Either way one member reduces each element and the rest copy it, so all get equal bits.
        if t.nbytes <= _LARGEST_FOR_TREE:
            self.reduce(t, 0, op)
            self.broadcast(t, 0)
        else:
            parts = t.tensor_split(self._size)
            parts[self._rank].copy_(self._ring_reduce(parts, op))
            self._ring_gather(parts)

    def all_gather(self, out: Tensor, t: Tensor) -> None:
        parts = out.tensor_split(self._size)
        parts[self._rank].copy_(t)
        self._ring_gather(parts)

    def reduce_scatter(self, out: Tensor, t: Tensor, op: str) -> None:
        out.copy_(self._ring_reduce(t.tensor_split(self._size), op))

    def all_to_all(
        self, out: Tensor, t: Tensor, out_counts: list[int], in_counts: list[int]
    ) -> None:
        incoming, outgoing = out.split(out_counts), t.split(in_counts)
        incoming[self._rank].copy_(outgoing[self._rank])
        with self._link.together():
            for turn in range(self._size):
                peer = (turn - self._rank) % self._size  # In each turn, members pair off.
                if peer != self._rank:
                    self._swap(outgoing[peer], peer, incoming[peer], peer, self._rank < peer)

    def sendrecv(self, out: Tensor, t: Tensor, dst: int, src: int) -> None:
        """This needs a link whose sends and receives make progress concurrently."""
        self._swap(t, dst, out, src, send_first=True)

    def gather(self, out: Tensor | None, t: Tensor, dst: int) -> None:
        if out is None:
            self._send(t, dst)
            return
        for member, part in enumerate(out.tensor_split(self._size)):
            if member == dst:
                part.copy_(t)
            else:
                self._recv(part, member)

    def scatter(self, out: Tensor, t: Tensor | None, src: int) -> None:
        if t is None:
            self._recv(out, src)
            return
        for member, part in enumerate(t.tensor_split(self._size)):
            if member == src:
                out.copy_(part)
            else:
                self._send(part, member)

    def _tree(self, root: int) -> tuple[int | None, list[int]]:
        """This member's parent and children in a binomial tree, smallest subtree first."""
        place = (self._rank - root) % self._size
        children, step = [], 1
        while step < self._size and not place & step:
            if place + step < self._size:
                children.append((self._rank + step) % self._size)
            step *= 2
        parent = (self._rank - step) % self._size if place else None
        return parent, children

    def _ring_reduce(self, parts: Sequence[Tensor], op: str) -> Tensor:
        """The reduction of every member's `parts[self._rank]`. `parts` is only read."""
        total = parts[(self._rank - 1) % self._size]
        for step in range(2, self._size + 1):
            own = parts[(self._rank - step) % self._size]
            arriving = torch.empty_like(own)
            self._shift_right(total, arriving)
            combine(arriving, own, op)
            total = arriving
        return total

    def _ring_gather(self, parts: Sequence[Tensor]) -> None:
        for step in range(self._size - 1):
            newest = (self._rank - step) % self._size
            self._shift_right(parts[newest], parts[newest - 1])

    def _shift_right(self, outgoing: Tensor, incoming: Tensor) -> None:
        right, left = (self._rank + 1) % self._size, (self._rank - 1) % self._size
        self._swap(outgoing, right, incoming, left, self._rank % 2 == 0)

    def _swap(
        self, outgoing: Tensor, dst: int, incoming: Tensor, src: int, send_first: bool
    ) -> None:
        with self._link.together():
            if send_first:
                self._send(outgoing, dst)
            self._recv(incoming, src)
            if not send_first:
                self._send(outgoing, dst)

    def _send(self, t: Tensor, dst: int) -> None:
        if t.numel():
            self._link.send(as_bytes(t), dst)

    def _recv(self, t: Tensor, src: int) -> None:
        if t.numel():
            self._link.recv(as_bytes(t), src)
