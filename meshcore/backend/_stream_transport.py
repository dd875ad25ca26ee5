"""`StreamTransport`: a group's connection, with calls that are enqueued on a device's stream."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Stream, Tensor


class StreamTransport(ABC):
    """One member's connection to a group, over a library like NCCL.

    The stream rule: an operation is enqueued on `stream`, and returns without waiting for the
    device. It touches its tensors only after the stream's earlier work, and the stream's later work
    starts only once it is done with them. `stream` is the current stream during the call.

    meshcore orders a group's operations, so that no two run at once, and keeps their tensors alive
    until the device is done. It derives the collectives that a subclass does not override. Tensors
    are flat, contiguous and not empty (`all_to_all` may get empty ones), and `src` and `dst` are
    ranks in the group. Report an error as an `OSError` or a `RuntimeError`.
    """

    @abstractmethod
    def send(self, t: Tensor, dst: int, stream: Stream) -> None:
        """Send a `torch.uint8` tensor. The stream may be blocked until `dst` receives."""

    @abstractmethod
    def recv(self, t: Tensor, src: int, stream: Stream) -> None:
        """Fill a `torch.uint8` tensor with the oldest message from `src`."""

    @abstractmethod
    def group_start(self) -> None:
        """The sends and receives up to `group_end` must progress together. Groups do not nest."""

    @abstractmethod
    def group_end(self) -> None:
        """Enqueue the group, all of whose operations were given one stream."""

    @abstractmethod
    def poll(self) -> None:
        """Raise if any operation has failed, even one that has ended. Any thread may call it."""

    @abstractmethod
    def abort(self) -> None:
        """End the enqueued operations, without waiting for any peer, and release everything.

        It is called at the timeout or after an error, from any thread, also during an operation's
        call. meshcore calls either `abort` or `close`, and only once.
        """

    @abstractmethod
    def close(self) -> None:
        """Release everything. The device has finished all operations."""

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        """Whether an overridden collective takes this dtype and reduction (`op` may be None)."""
        return True

    def broadcast(self, t: Tensor, src: int, stream: Stream) -> None:
        raise NotImplementedError

    def all_reduce(self, t: Tensor, op: str, stream: Stream) -> None:
        """Every member must end with the same bits."""
        raise NotImplementedError

    def reduce(self, t: Tensor, dst: int, op: str, stream: Stream) -> None:
        """Members other than `dst` pass a copy, which may be overwritten."""
        raise NotImplementedError

    def all_gather(self, out: Tensor, t: Tensor, stream: Stream) -> None:
        raise NotImplementedError

    def reduce_scatter(self, out: Tensor, t: Tensor, op: str, stream: Stream) -> None:
        raise NotImplementedError

    def all_to_all(
        self, out: Tensor, t: Tensor, out_counts: list[int], in_counts: list[int], stream: Stream
    ) -> None:
        """The counts are of elements, one for each member."""
        raise NotImplementedError

    def gather(self, out: Tensor | None, t: Tensor, dst: int, stream: Stream) -> None:
        """`out` is None on members other than `dst`."""
        raise NotImplementedError

    def scatter(self, out: Tensor, t: Tensor | None, src: int, stream: Stream) -> None:
        """`t` is None on members other than `src`."""
        raise NotImplementedError
