"""The commonest calls, when nothing needs staging or deriving. Each says whether it made the call.

It takes only what the general path would take, and leaves anything doubtful to that path, which
also words the errors. Each question put to a tensor costs as much as a function call.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_inference_mode_enabled

from meshcore._comm.connections.base import Connection, Direct
from meshcore._comm.derived.reductions import meaningful_ops

if TYPE_CHECKING:
    from meshcore._comm.group import Group


class _Directs(dict[Any, Direct | None]):
    """One operation's direct calls, by dtype, or by dtype and reduction."""

    def __init__(self, group: "Group", operation: str) -> None:
        self._group = group
        self._operation = operation

    def __missing__(self, key: Any) -> Direct | None:
        dtype, op = key if isinstance(key, tuple) else (key, None)
        group, connection, operation = self._group, self._group.connection, self._operation
        plain = (
            not (group.refusal or group.checked or dtype.is_complex)
            and ("sum" if op is None else op) in meaningful_ops(dtype)
            and operation not in connection.cpu_only
            and connection.is_native(operation, dtype, op)
        )
        self[key] = connection.direct(operation, dtype, op, lambda: group.call) if plain else None
        return self[key]


class FastPath:
    def __init__(self, group: "Group") -> None:
        self._group = group
        self._connection = connection = group.connection
        self._plain_bytes = _plain_bytes(connection)
        self._by_address = connection.uses_addresses
        self._mixes_devices = len(connection.devices or ()) > 1
        self._size = connection.spec.size
        self._all_reduce, self._broadcast, self._all_gather = (
            _Directs(group, name) for name in ("all_reduce", "broadcast", "all_gather")
        )

    def clear(self) -> None:
        """The direct calls keep the backend alive."""
        for directs in (self._all_reduce, self._broadcast, self._all_gather):
            directs.clear()

    def all_reduce(self, t: Any, op: object) -> bool:
        if type(op) is str and (size := self._plain_bytes(t)):
            buffer = t.data_ptr() if self._by_address else t
            return self._run("all_reduce", self._all_reduce[t.dtype, op], buffer, 0, size)
        return False

    def broadcast(self, t: Any, src: object) -> bool:
        if type(src) is int and 0 <= src < self._size and (size := self._plain_bytes(t)):
            buffer = t.data_ptr() if self._by_address else t
            return self._run("broadcast", self._broadcast[t.dtype], buffer, src, size)
        return False

    def all_gather(self, out: Any, t: Any) -> bool:
        size = self._plain_bytes(t)
        if not size or (whole_size := self._plain_bytes(out)) != size * self._size:
            return False
        dtype, target, source = t.dtype, out.data_ptr(), t.data_ptr()
        if (
            out.dtype is not dtype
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
        group, connection = self._group, self._connection
        if direct is None or group.refusal or connection.backlog or connection.failure:
            return False
        group.collectives = number = group.collectives + 1
        group.call = call = (operation, number, None, None)
        try:
            direct(first, second, size, connection.seconds)
        except BaseException as error:
            if type(error) is not NotImplementedError:
                group.fail(call, error)
            group.collectives, group.call = (
                number - 1,
                None,
            )  # Declined. The general path counts it.
            return False
        group.call = None
        return True


def _plain_bytes(connection: Connection) -> Callable[[Any], int]:
    devices, by_address = connection.devices or (), connection.uses_addresses
    on_cpu = connection.devices is None or torch.device("cpu") in devices

    def plain_bytes(t: Any) -> int:
        """The size of a tensor whose values lie side by side in its storage, and otherwise 0."""
        try:
            if (
                type(t) is Tensor
                and (on_cpu if t.is_cpu else t.device in devices)
                and t.is_contiguous()
                and not (t.is_neg() or t.is_nested)
                # These trouble only torch's own operations on it.
                and (
                    by_address
                    or not (
                        t.requires_grad or (t.is_inference() and not is_inference_mode_enabled())
                    )
                )
            ):
                size, offset = t.nbytes, t.storage_offset()
                if t.untyped_storage().nbytes() >= (size + offset * t.itemsize if offset else size):
                    return size
        except RuntimeError:  # Sparse tensors and their kin have no answer.
            pass
        return 0

    return plain_bytes
