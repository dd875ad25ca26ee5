"""The commonest calls, when nothing needs staging or deriving.

It takes only what the general path would take, and leaves anything doubtful to that path, which
also words the errors. Each question put to a tensor costs as much as a function call.
"""

from collections.abc import Callable
from time import time_ns
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_inference_mode_enabled

from meshcore._comm.connections.base import Direct
from meshcore._comm.derived.reductions import OPS, meaningful_ops
from meshcore._util.signals import reraise_from_signal_handler

if TYPE_CHECKING:
    from meshcore._comm.group import Group


class _Directs(dict[torch.dtype, Direct | None]):
    """The direct calls of one operation and reduction, by dtype."""

    __slots__ = ("_group", "_op", "operation")

    def __init__(self, group: "Group", operation: str, op: str | None = None) -> None:
        self._group, self.operation, self._op = group, operation, op

    def __missing__(self, dtype: torch.dtype) -> Direct | None:
        group, operation, op = self._group, self.operation, self._op
        connection = group.connection
        plain = (
            not (group.refusal or group.checked or dtype.is_complex)
            and (op or "sum") in meaningful_ops(dtype)
            and operation not in connection.cpu_only
            and connection.is_native(operation, dtype, op)
        )
        self[dtype] = connection.direct(operation, dtype, op, lambda: group.call) if plain else None
        return self[dtype]


class FastPath:
    def __init__(self, group: "Group") -> None:
        #: `run(t, reductions[op], 0, 0)` is all_reduce, which is too common for a further frame.
        self.run = _runner(group)
        self.reductions = {op: _Directs(group, "all_reduce", op) for op in OPS}
        self._broadcast = _Directs(group, "broadcast")
        self._all_gather = _Directs(group, "all_gather")
        self._by_address = group.connection.uses_addresses
        self._mixes_devices = len(group.connection.devices or ()) > 1
        self._size = len(group.ranks)

    def clear(self) -> None:
        """The direct calls keep the backend alive."""
        for directs in (*self.reductions.values(), self._broadcast, self._all_gather):
            directs.clear()

    def broadcast(self, t: Any, src: object) -> int:
        return type(src) is int and 0 <= src < self._size and self.run(t, self._broadcast, src, 0)

    def all_gather(self, out: Any, t: Any) -> int:
        if type(out) is not Tensor or not (size := self.run(t, None, 0, 0)):
            return 0
        whole_size = size * self._size
        try:
            if (
                out.dtype is not t.dtype
                or out.nbytes != whole_size
                or -size < (source := t.data_ptr()) - out.data_ptr() < whole_size
                or (self._mixes_devices and out.is_cpu != t.is_cpu)
                or not ((flat := out.ndim == 1) or out.shape[1:] in (t.shape, t.shape[1:]))
            ):
                return 0
            if not (self._by_address or (flat and t.ndim == 1)):
                out, t = out.view(-1), t.view(-1)
        except RuntimeError as error:
            reraise_from_signal_handler(error)
            return 0
        return self.run(out, self._all_gather, source if self._by_address else t, size)


def _runner(group: "Group") -> Callable[[Any, _Directs | None, Any, int], int]:
    connection = group.connection
    devices, by_address = connection.devices or (), connection.uses_addresses
    on_cpu = connection.devices is None or torch.device("cpu") in devices
    log = group.history.append

    def run(t: Any, directs: _Directs | None, second: Any, part_size: int) -> int:
        """The size of `t` if the call was made, and else 0. With no `directs` it only checks `t`.

        It is one function because on shared memory a frame costs more than the sum itself.
        """
        try:
            if not (
                type(t) is Tensor
                and (on_cpu if t.is_cpu else t.device in devices)
                and t.is_contiguous()
                and not (t.is_neg() or t.is_nested)
            ):
                return 0
            size: int = t.nbytes
            offset = t.storage_offset()
            if t.untyped_storage().nbytes() < (size + offset * t.itemsize if offset else size):
                return 0
        except RuntimeError as error:  # Sparse tensors and their kin have no answer.
            reraise_from_signal_handler(error)
            return 0
        if by_address:
            first: Any = t.data_ptr()
            size = first and size
        # These trouble only torch's own operations on it.
        elif (first := t).requires_grad or (t.is_inference() and not is_inference_mode_enabled()):
            return 0
        if directs is None or not size:
            return size
        direct = directs[t.dtype]
        if direct is None or group.refusal or connection.backlog or connection.failure:
            return 0
        group.collectives = number = group.collectives + 1
        group.call = call = (directs.operation, number, None, None)
        log((call, size, time_ns()))
        try:
            direct(first, second, part_size or size, connection.seconds)
        except NotImplementedError:  # The backend declines, and the general path counts it again.
            group.collectives, size = number - 1, 0
        except BaseException as error:
            group.fail(call, error)
        group.call = None
        return size

    return run
