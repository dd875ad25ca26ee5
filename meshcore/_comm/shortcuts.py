"""The commonest calls, when nothing needs staging or deriving. Each says whether it made the call.

Anything doubtful is left to the general path, which also words the errors. Each question put to a
tensor costs as much as a function call, so none is asked twice.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled

from meshcore._comm.channel import Channel
from meshcore._comm.connection import Direct
from meshcore._comm.ledger import Ledger
from meshcore._comm.reductions import meaningful_ops


class _Directs(dict[Any, Direct | None]):
    """One operation's direct calls, by dtype, or by dtype and reduction."""

    def __init__(self, channel: Channel, operation: str) -> None:
        self._channel = channel
        self._operation = operation
        channel.on_close.append(self.clear)  # The calls keep the backend alive.

    def __missing__(self, key: Any) -> Direct | None:
        dtype, op = key if isinstance(key, tuple) else (key, None)
        connection, operation = self._channel.connection, self._operation
        plain = (
            self._channel.ending is None
            and ("sum" if op is None else op) in meaningful_ops(dtype)
            and not dtype.is_complex
            and operation not in connection.cpu_only
            and connection.is_native(operation, dtype, op)
        )
        self[key] = connection.direct(operation, dtype, op, self._channel.ledger) if plain else None
        return self[key]


class Shortcuts:
    def __init__(self, channel: Channel, devices: Collection[torch.device] | None) -> None:
        self._channel = channel
        self._connection = channel.connection
        self._address = _address_finder(devices, by_address=channel.connection.uses_addresses)
        self._mixes_devices = len(devices or ()) > 1
        self._size = channel.connection.spec.size
        self._by_address = channel.connection.uses_addresses
        self._all_reduce, self._broadcast, self._all_gather = (
            _Directs(channel, name) for name in ("all_reduce", "broadcast", "all_gather")
        )
        self.all_reduce: Callable[[Any, object], bool] = self._reduce_anywhere
        if self._by_address and devices == {torch.device("cpu")}:
            self.all_reduce = _reduce_on_cpu(channel, self._all_reduce)

    def _reduce_anywhere(self, t: Any, op: object) -> bool:
        if type(op) is str and (address := self._address(t)):
            buffer = address if self._by_address else t
            return self._run("all_reduce", self._all_reduce[t.dtype, op], buffer, 0, t.nbytes)
        return False

    def broadcast(self, t: Any, src: object) -> bool:
        if type(src) is int and 0 <= src < self._size and (address := self._address(t)):
            buffer = address if self._by_address else t
            return self._run("broadcast", self._broadcast[t.dtype], buffer, src, t.nbytes)
        return False

    def all_gather(self, out: Any, t: Any) -> bool:
        if not ((target := self._address(out)) and (source := self._address(t))):
            return False
        dtype, size, whole_size = t.dtype, t.nbytes, out.nbytes
        if (
            out.dtype is not dtype
            or whole_size != size * self._size
            or -size < source - target < whole_size
            or (self._mixes_devices and out.is_cpu != t.is_cpu)
            or not ((flat := out.ndim == 1) or out.shape[1:] in (t.shape, t.shape[1:]))
        ):
            return False
        if self._by_address:
            out, t = target, source
        elif not (flat and t.ndim == 1):
            out, t = out.view(-1), t.view(-1)
        return self._run("all_gather", self._all_gather[dtype], out, t, size)

    def _run(
        self, operation: str, direct: Direct | None, first: Any, second: Any, size: int
    ) -> bool:
        channel, connection = self._channel, self._connection
        if direct is None or channel.ending is not None or connection.backlog:
            return False
        ledger = channel.ledger
        ledger.collectives = number = ledger.collectives + 1
        ledger.waiting = call = (operation, number, None, None)
        try:
            direct(first, second, size, connection.seconds)
        except NotImplementedError:
            return _take_back(ledger)
        except BaseException as error:
            channel.fail(call, error)
        ledger.waiting = None
        return True


def _reduce_on_cpu(channel: Channel, directs: _Directs) -> Callable[[Any, object], bool]:
    """`_reduce_anywhere` in one frame. On shared memory, frames cost more than the sum itself."""
    connection, ledger = channel.connection, channel.ledger

    def all_reduce(t: Any, op: object) -> bool:
        if type(t) is not Tensor or type(op) is not str or channel.ending or connection.backlog:
            return False
        try:
            address = t.is_cpu and t.is_contiguous() and not t.is_neg() and t.data_ptr()
        except RuntimeError:
            return False
        if not (address and (direct := directs[t.dtype, op])):
            return False
        ledger.collectives = number = ledger.collectives + 1
        ledger.waiting = call = ("all_reduce", number, None, None)
        try:
            direct(address, 0, t.nbytes, connection.seconds)
        except NotImplementedError:
            return _take_back(ledger)
        except BaseException as error:
            channel.fail(call, error)
        ledger.waiting = None
        return True

    return all_reduce


def _take_back(ledger: Ledger) -> bool:
    """The backend declined a call, which the general path will count again."""
    ledger.collectives -= 1
    ledger.waiting = None
    return False


def _address_finder(
    devices: Collection[torch.device] | None, *, by_address: bool
) -> Callable[[Any], int]:
    on_cpu, allowed = devices is None or torch.device("cpu") in devices, devices or ()

    def address(t: Any) -> int:
        """Where a tensor's values lie, side by side. 0 if they do not, or there are none."""
        try:
            if (
                type(t) is Tensor
                and (on_cpu if t.is_cpu else t.device in allowed)
                and t.is_contiguous()
                and not t.is_neg()
                # The rest would trouble only torch's own operations on it.
                and (
                    by_address
                    or not (
                        t.requires_grad
                        or t.is_nested
                        or (t.is_inference() and not is_inference_mode_enabled())
                    )
                )
            ):
                return t.data_ptr()
        except RuntimeError:  # Sparse tensors and their kin have no answer.
            pass
        return 0

    return address
