"""The commonest calls, when nothing needs staging or deriving. Each says whether it made the call.

Anything doubtful is left to the general path, which also words the errors. Each question put to a
tensor costs as much as a function call, so none is asked twice.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled

from meshcore._comm.channel import Channel
from meshcore._comm.connection import Performer
from meshcore._comm.reductions import meaningful_ops
from meshcore._comm.staging import flattened


class _Performers(dict[Any, Performer | None]):
    """One operation's performers, by dtype and reduction. None where it is not the backend's."""

    def __init__(self, channel: Channel, operation: str) -> None:
        self._channel = channel
        self._operation = operation
        channel.on_release.append(self.clear)  # Performers keep the backend alive.

    def __missing__(self, key: Any) -> Performer | None:
        dtype, op = key if isinstance(key, tuple) else (key, None)
        connection, operation = self._channel.connection, self._operation
        direct = (
            self._channel.ending is None
            and (op is None or op in meaningful_ops(dtype))
            and bool(meaningful_ops(dtype))
            and not dtype.is_complex
            and operation not in connection.cpu_only
            and connection.supports(operation, dtype, op)
        )
        self[key] = connection.performer(operation, dtype, op) if direct else None
        return self[key]


class Shortcuts:
    def __init__(self, channel: Channel, devices: Collection[torch.device] | None) -> None:
        connection = channel.connection
        self._run = channel.directly
        self._devices = devices or ()
        self._on_cpu = devices is None or torch.device("cpu") in devices
        self._size = connection.spec.size
        self._uses_pointers = connection.uses_pointers
        self._any_shape = connection.uses_pointers or connection.takes_any_shape
        self._all_reduce, self._broadcast, self._all_gather = (
            _Performers(channel, name) for name in ("all_reduce", "broadcast", "all_gather")
        )

    def all_reduce(self, t: Any, op: object) -> bool:
        if type(op) is str and self._address(t) and (perform := self._all_reduce[t.dtype, op]):
            return self._run("all_reduce", perform, t if self._any_shape else flattened(t), op)
        return False

    def broadcast(self, t: Any, src: object) -> bool:
        is_member = type(src) is int and 0 <= src < self._size
        if is_member and self._address(t) and (perform := self._broadcast[t.dtype]):
            return self._run("broadcast", perform, t if self._any_shape else flattened(t), src)
        return False

    def all_gather(self, out: Any, t: Any) -> bool:
        if not ((target := self._address(out)) and (source := self._address(t, False))):
            return False
        dtype, size, whole_size = t.dtype, t.nbytes, out.nbytes
        if (
            out.dtype is not dtype
            or whole_size != size * self._size
            or -size < source - target < whole_size
            or (len(self._devices) > 1 and out.is_cpu != t.is_cpu)
            or not ((flat := out.ndim == 1) or out.shape[1:] in (t.shape, t.shape[1:]))
            or not (perform := self._all_gather[dtype])
        ):
            return False
        if self._uses_pointers or (flat and t.ndim == 1 and self._any_shape):
            return self._run("all_gather", perform, out, t)
        return self._run("all_gather", perform, flattened(out), flattened(t))

    def _address(self, t: Any, written: bool = True) -> int:
        """Where a tensor's values lie, side by side. 0 if they do not, or there are none."""
        try:
            if (
                type(t) is Tensor
                and (self._on_cpu if t.is_cpu else t.device in self._devices)
                and t.is_contiguous()
                and not t.is_nested
                and not t.is_neg()
                and (self._uses_pointers or not t.requires_grad)
                and not (written and t.is_inference() and not is_inference_mode_enabled())
            ):
                return t.data_ptr()
        except RuntimeError:  # Sparse tensors and their kin have no answer.
            pass
        return 0
