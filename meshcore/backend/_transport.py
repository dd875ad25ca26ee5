"""`Transport`: a group's connection, with calls that block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Transport(ABC):
    """One member's connection to a group, written in Python. Every method blocks until done.

    Only `send`, `recv` and `close` are required. meshcore derives the collectives that a subclass
    does not override. Tensors are flat, contiguous and not empty (`all_to_all` may get empty
    ones); `src` and `dst` are ranks in the group; `timeout` is in seconds. Raise `TimeoutError`
    when it passes, and an `OSError` or a `RuntimeError` when the connection breaks. meshcore then
    asks the other ranks who is at fault, which takes some seconds. If the transport knows, raise
    `CommError` with the global `ranks` that have died, or `MismatchError` with those that differ.

    Calls can come from several threads, but at any time there is at most one collective, one send
    to each peer, and one receive from each peer. On an accelerator, the current stream has
    finished its kernels before each call.
    """

    #: Whether the transport detects members whose calls differ. A collective on empty tensors,
    #: which is otherwise skipped, is then passed to it as a barrier.
    compares_calls: bool = False
    #: The operations that `by_address` implements. meshcore asks it for no others.
    operations_by_address: frozenset[str] = frozenset()
    #: A blocking `all_reduce` on the CPU that checks the user's arguments itself, in native code.
    #: `f(t, op, timeout)` returns False, with nothing sent, unless `t` is exactly a `torch.Tensor`
    #: that is contiguous, not empty, within its storage, and has no negative or conjugate bit, and
    #: `op` names a reduction of its dtype. It must interoperate with the method.
    unchecked_all_reduce: Callable[[object, object, float], bool] | None = None

    @abstractmethod
    def send(self, t: Tensor, dst: int, timeout: float) -> None:
        """Send a `torch.uint8` tensor. It may block until `dst` receives."""

    @abstractmethod
    def recv(self, t: Tensor, src: int, timeout: float) -> None:
        """Fill a `torch.uint8` tensor with the oldest message from `src`."""

    @abstractmethod
    def close(self) -> None:
        """Release everything. Calls that are blocked on other threads must then raise."""

    def abort(self) -> None:
        """Like `close`, after a failure: it must not wait for any peer."""
        self.close()

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        """Whether an overridden collective takes this dtype and reduction (`op` may be None)."""
        return True

    def by_address(
        self, operation: str, dtype: torch.dtype, op: str | None
    ) -> Callable[[int, int, int, float], None] | None:
        """A form of an overridden collective on raw memory, which saves some microseconds.

        meshcore asks for it once, and uses it for blocking calls on contiguous tensors:

            all_reduce: f(address, 0, nbytes, timeout)
            broadcast:  f(address, src, nbytes, timeout)
            all_gather: f(address of out, address of t, nbytes of t, timeout)
            reduce_scatter: f(address of out, address of t, nbytes of out, timeout)

        One member may use it where another uses the method, so the two must interoperate. To
        leave a call to the method, raise `NotImplementedError` before anything is sent.
        """
        return None

    def barrier(self, timeout: float) -> None:
        raise NotImplementedError

    def broadcast(self, t: Tensor, src: int, timeout: float) -> None:
        raise NotImplementedError

    def all_reduce(self, t: Tensor, op: str, timeout: float) -> None:
        """Every member must end with the same bits."""
        raise NotImplementedError

    def reduce(self, t: Tensor, dst: int, op: str, timeout: float) -> None:
        """Members other than `dst` pass a copy, which may be overwritten."""
        raise NotImplementedError

    def all_gather(self, out: Tensor, t: Tensor, timeout: float) -> None:
        raise NotImplementedError

    def reduce_scatter(self, out: Tensor, t: Tensor, op: str, timeout: float) -> None:
        raise NotImplementedError

    def all_to_all(
        self, out: Tensor, t: Tensor, out_counts: list[int], in_counts: list[int], timeout: float
    ) -> None:
        """The counts are of elements, one for each member."""
        raise NotImplementedError

    def gather(self, out: Tensor | None, t: Tensor, dst: int, timeout: float) -> None:
        """`out` is None on members other than `dst`."""
        raise NotImplementedError

    def scatter(self, out: Tensor, t: Tensor | None, src: int, timeout: float) -> None:
        """`t` is None on members other than `src`."""
        raise NotImplementedError
