"""The fast path: calls on plain tensors, where nothing needs copying or deriving.

It accepts only what the general path accepts, and leaves doubtful cases and all errors to that
path. The most common blocking calls go straight to the backend, and other calls are staged here.
The code is dense on purpose: each query of a tensor costs as much as a function call.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled

from meshcore._comm.connections.base import Direct
from meshcore._comm.reductions import OPS, meaningful_ops
from meshcore._comm.staging import Staging
from meshcore._comm.state import GroupState
from meshcore._torch.intercept import recording
from meshcore._torch.profiling import is_profiling
from meshcore._util.signals import reraise_from_signal_handler


def _is_plain(group: GroupState, operation: str, dtype: torch.dtype, op: str | None) -> bool:
    connection = group.connection
    return (
        not (group.checked or dtype.is_complex)
        and (op or "sum") in meaningful_ops(dtype)
        and operation not in connection.cpu_only
        and connection.is_native(operation, dtype, op)
    )


class _DirectCalls(dict[torch.dtype, Direct | None]):
    """A cache, by dtype, of the direct calls for one operation and reduction."""

    __slots__ = ("_group", "_op", "operation")

    def __init__(self, group: GroupState, operation: str, op: str | None = None) -> None:
        self._group, self.operation, self._op = group, operation, op

    def __missing__(self, dtype: torch.dtype) -> Direct | None:
        group, operation, op = self._group, self.operation, self._op
        connection = group.connection
        plain = (
            not group.error
            and operation in connection.direct_operations
            and _is_plain(group, operation, dtype, op)
        )
        self[dtype] = connection.direct(operation, dtype, op, lambda: group.call) if plain else None
        return self[dtype]


class FastPath:
    def __init__(self, group: GroupState) -> None:
        self.run = _runner(group)
        self._reductions = {op: _DirectCalls(group, "all_reduce", op) for op in OPS}
        self._unchecked = None if group.checked else group.connection.unchecked_all_reduce()
        self._group = group
        self._reduce_scatters = {op: _DirectCalls(group, "reduce_scatter", op) for op in OPS}
        self._broadcast = _DirectCalls(group, "broadcast")
        self._all_gather = _DirectCalls(group, "all_gather")
        self._is_plain = cache(partial(_is_plain, group))
        self._by_address = group.connection.uses_addresses
        self._mixes_devices = len(group.connection.devices or ()) > 1
        self._size = len(group.ranks)

    def clear(self) -> None:
        """Drop the direct calls, which keep the backend alive."""
        reducing = *self._reductions.values(), *self._reduce_scatters.values()
        for directs in (*reducing, self._broadcast, self._all_gather):
            directs.clear()
        self._unchecked = None

    def all_reduce(self, t: Any, op: Any) -> int:
        """This repeats the end of `run`, since a further frame would cost a tenth of the call."""
        group, unchecked = self._group, self._unchecked
        if unchecked is None:
            is_known = type(op) is str and op in self._reductions
            return is_known and self.run(t, self._reductions[op], 0, 0)
        connection = group.connection
        if group.error or connection.backlog or connection.failure:
            return 0
        if recording.recorder or is_profiling():
            return 0
        group.collectives = number = group.collectives + 1
        group.call = call = ("all_reduce", number, None, None)
        try:
            if not (is_done := unchecked(t, op, connection.seconds)):
                group.collectives = number - 1
        except BaseException as error:
            group.fail(call, error)
        group.call = None
        return is_done

    def broadcast(self, t: Any, src: object) -> int:
        return type(src) is int and 0 <= src < self._size and self.run(t, self._broadcast, src, 0)

    def all_gather(self, out: Any, t: Any) -> int:
        if not (size := self.run(t, None, 0, 0)) or not self._is_whole(out, t, size):
            return 0
        source = t.data_ptr()
        if -size < source - out.data_ptr() < size * self._size:  # FSDP gathers in place.
            t = t.detach().clone()
            source = t.data_ptr()
        if self._by_address:
            return self.run(out, self._all_gather, source, size)
        if out.ndim != 1 or t.ndim != 1:
            if not self.run(out, None, 0, 0):
                return 0
            out, t = out.view(-1), t.view(-1)
        return self.run(out, self._all_gather, t, size)

    def reduce_scatter(self, out: Any, t: Any, op: object) -> int:
        return (
            type(op) is str
            and op in self._reduce_scatters
            and type(out) is Tensor
            and (size := self.run(t, None, 0, 0) // self._size)
            and self._is_whole(t, out, size)
            and not -size < out.data_ptr() - (source := t.data_ptr()) < size * self._size
            and self.run(out, self._reduce_scatters[op], source, 0)
        )

    def stage(self, operation: str, op: object, t: Any, *more: object) -> Staging | None:
        """Stage the step `(operation, t, *more)`. `op` is None unless the operation reduces."""
        known = type(op) is str and op in OPS if "reduce" in operation else True
        if not (known and self.run(t, None, 0, 0) and self._is_plain(operation, t.dtype, op)):
            return None
        staging = Staging()
        staging.step = (operation, staging.dense(t), *more)
        return staging

    def stage_pair(
        self, operation: str, op: object, out: Any, t: Any, *more: object
    ) -> Staging | None:
        """Stage `(operation, out, t, *more)`, where one tensor has a part for each member."""
        whole, part = (out, t) if operation.endswith("gather") else (t, out)
        if self._is_whole(whole, part, self.run(part, None, 0, 0)):
            return self.stage_exchange(operation, op, out, t, *more)
        return None

    def stage_exchange(
        self, operation: str, op: object, out: Any, t: Any, *more: object
    ) -> Staging | None:
        """Like `stage_pair`, for two tensors of any sizes."""
        if (
            (size := self.run(t, None, 0, 0))
            and (staging := self.stage(operation, op, out)) is not None
            and out.dtype is t.dtype
            and not (self._mixes_devices and out.is_cpu != t.is_cpu)
            and not -size < t.data_ptr() - out.data_ptr() < out.nbytes
        ):
            staging.step += (staging.dense(t), *more)
            return staging
        return None

    def _is_whole(self, whole: Any, part: Any, size: int) -> bool:
        """Whether `whole` has a `part` of `size` bytes for each member. One has passed `run`."""
        try:
            return (
                size > 0
                and type(whole) is Tensor
                and whole.dtype is part.dtype
                and whole.nbytes == size * self._size
                and part.nbytes == size
                and not (self._mixes_devices and whole.is_cpu != part.is_cpu)
                and (whole.ndim == 1 or whole.shape[1:] in (part.shape[1:], part.shape))
            )
        except RuntimeError as error:
            reraise_from_signal_handler(error)
            return False


def _runner(group: GroupState) -> Callable[[Any, _DirectCalls | None, Any, int], int]:
    connection = group.connection
    devices, by_address = connection.devices or (), connection.uses_addresses
    on_cpu = connection.devices is None or torch.device("cpu") in devices
    backlog = connection.backlog

    def run(t: Any, directs: _DirectCalls | None, second: Any, part_size: int) -> int:
        """Make the call and return the bytes of `t`, or return 0 to leave it to the general path.

        Without `directs`, only check `t`. This is a single function because, on shared memory, a
        Python frame costs more than the sum itself.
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
        except RuntimeError as error:  # Sparse and similar tensors do not support these queries.
            reraise_from_signal_handler(error)
            return 0
        if by_address:
            first: Any = t.data_ptr()
            if not first or (offset and first == offset * t.itemsize):  # The storage has no memory.
                return 0
        # These two properties matter only if torch's own operations get the tensor.
        elif (first := t).requires_grad or (t.is_inference() and not is_inference_mode_enabled()):
            return 0
        if directs is None or not size:
            return size
        direct = directs[t.dtype]
        if direct is None or group.error or backlog or connection.failure or is_profiling():
            return 0
        if recording.recorder:  # The general path records the call.
            return 0
        group.collectives = number = group.collectives + 1
        group.call = call = (directs.operation, number, None, None)
        try:
            direct(first, second, part_size or size, connection.seconds)
        except NotImplementedError:  # The backend declined. The general path counts the call again.
            group.collectives, size = number - 1, 0
        except BaseException as error:
            group.fail(call, error)
        group.call = None
        return size

    return run
