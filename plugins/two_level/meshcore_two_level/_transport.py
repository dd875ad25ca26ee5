"""`TwoLevelTransport`: brings a call's tensors to where its parts need them."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from meshcore import Transport
from meshcore_two_level._collectives import Collectives

_CPU = torch.device("cpu")


@contextlib.contextmanager
def _copy_on(device: torch.device, t: Tensor, *, is_read: bool = True) -> Iterator[Tensor]:
    """Yield `t` or a copy of it on `device`, which is copied back afterwards."""
    t = t.data  # As on other backends, autograd must not count the result as an in-place change.
    if t.device == device:
        yield t
    else:
        copy = t.to(device) if is_read else torch.empty_like(t, device=device)
        yield copy
        t.copy_(copy)


class TwoLevelTransport(Transport):
    """A member with an accelerator may also pass CPU tensors, as torch does for objects."""

    def __init__(
        self, collectives: Collectives, everyone: Transport, dtypes: Collection[torch.dtype]
    ) -> None:
        """All islands can reduce `dtypes`.

        `everyone` has all members, on the CPU. It carries what has one sender and one receiver.
        """
        self._collectives, self._dtypes = collectives, dtypes
        self._islands, self._device = collectives.islands, collectives.device
        self._everyone = everyone
        has_streams = self._device != _CPU and torch.accelerator.is_available()
        # On a shared stream, the order of these calls and other groups' would differ among ranks.
        self._stream = torch.Stream(self._device) if has_streams else None

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        if op is None:  # meshcore passes the other dtypes as bytes, which every device holds.
            return dtype is torch.uint8 or dtype in self._dtypes
        # A float16 sum can overflow where the mean would not, so meshcore widens it first.
        return dtype in self._dtypes and (dtype, op) != (torch.float16, "avg")

    def send(self, t: Tensor, dst: int, timeout: float) -> None:
        part, peer = self._route(dst)
        part.send(t.cpu(), peer, timeout)

    def recv(self, t: Tensor, src: int, timeout: float) -> None:
        part, peer = self._route(src)
        with _copy_on(_CPU, t, is_read=False) as buffer:
            part.recv(buffer, peer, timeout)

    def _route(self, peer: int) -> tuple[Transport, int]:
        index = self._islands.index_of(peer) if self._device == _CPU else None
        return (self._everyone, peer) if index is None else (self._collectives.island, index)

    def barrier(self, timeout: float) -> None:
        self.all_reduce(torch.zeros(1, dtype=torch.uint8, device=self._device), "max", timeout)

    def broadcast(self, t: Tensor, src: int, timeout: float) -> None:
        with self._own_stream():
            if src == self._islands.rank:
                self._collectives.broadcast(t.to(self._device), src, timeout)
            else:
                self._in_place(self._collectives.broadcast, t, src, timeout)

    def all_reduce(self, t: Tensor, op: str, timeout: float) -> None:
        with self._own_stream():
            self._in_place(self._collectives.all_reduce, t, op, timeout)

    def reduce(self, t: Tensor, dst: int, op: str, timeout: float) -> None:
        with self._own_stream():
            self._in_place(self._collectives.reduce, t, dst, op, timeout)

    def all_gather(self, out: Tensor, t: Tensor, timeout: float) -> None:
        self._into(self._collectives.all_gather, out, t, timeout)

    def reduce_scatter(self, out: Tensor, t: Tensor, op: str, timeout: float) -> None:
        self._into(self._collectives.reduce_scatter, out, t, op, timeout)

    def all_to_all(
        self, out: Tensor, t: Tensor, out_counts: list[int], in_counts: list[int], timeout: float
    ) -> None:
        if self._islands.count == 1:
            self._into(self._collectives.island.all_to_all, out, t, out_counts, in_counts, timeout)
            return
        with self._own_stream(), _copy_on(_CPU, out, is_read=False) as buffer:
            self._everyone.all_to_all(buffer, t.cpu(), out_counts, in_counts, timeout)

    def gather(self, out: Tensor | None, t: Tensor, dst: int, timeout: float) -> None:
        if out is None:
            self._everyone.gather(None, t.cpu(), dst, timeout)
        else:
            with _copy_on(_CPU, out, is_read=False) as buffer:
                self._everyone.gather(buffer, t.cpu(), dst, timeout)

    def scatter(self, out: Tensor, t: Tensor | None, src: int, timeout: float) -> None:
        with _copy_on(_CPU, out, is_read=False) as buffer:
            self._everyone.scatter(buffer, None if t is None else t.cpu(), src, timeout)

    def close(self) -> None:
        """There is nothing to release, since meshcore ends the parts."""

    def _in_place(self, call: Callable[..., None], t: Tensor, *arguments: Any) -> None:
        with _copy_on(self._device, t) as buffer:
            call(buffer, *arguments)

    def _into(self, call: Callable[..., None], out: Tensor, t: Tensor, *arguments: Any) -> None:
        with self._own_stream(), _copy_on(self._device, out, is_read=False) as buffer:
            call(buffer, t.to(self._device), *arguments)

    def _own_stream(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext() if self._stream is None else _finishing(self._stream)


@contextlib.contextmanager
def _finishing(stream: torch.Stream) -> Iterator[None]:
    with stream:
        yield
    stream.synchronize()
