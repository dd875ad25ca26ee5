"""The commonest calls, when nothing needs staging or deriving. Each says whether it made the call.

Anything doubtful is left to the general path, which also words the errors.
"""

from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from torch import Tensor, strided

from meshcore._comm.channel import Channel
from meshcore._comm.reductions import meaningful_ops


class Shortcuts:
    def __init__(self, channel: Channel, devices: Collection[torch.device] | None) -> None:
        connection = channel.connection
        self._run = channel.directly
        self._devices = devices
        self._on_cpu = devices is None or torch.device("cpu") in devices
        self._size = connection.spec.size

        @cache
        def direct(operation: str, dtype: torch.dtype, op: str | None) -> bool:
            return (
                (op is None or op in meaningful_ops(dtype))
                and not dtype.is_complex
                and operation not in connection.cpu_only
                and connection.supports(operation, dtype, op)
            )

        self._direct = direct

    def all_reduce(self, t: Any, op: object) -> bool:
        flat = self._flat(t)
        if flat is None or type(op) is not str or not self._direct("all_reduce", t.dtype, op):
            return False
        return self._run("all_reduce", flat, op)

    def broadcast(self, t: Any, src: object) -> bool:
        flat = self._flat(t)
        if flat is None or type(src) is not int or not 0 <= src < self._size:
            return False
        return self._direct("broadcast", t.dtype, None) and self._run("broadcast", flat, src)

    def all_gather(self, out: Any, t: Any) -> bool:
        whole, part = self._flat(out), self._flat(t)
        if whole is None or part is None or out.dtype is not t.dtype or out.is_cpu != t.is_cpu:
            return False
        size = t.nbytes
        fits = out.nbytes == size * self._size and (whole is out or out.shape[1:] == t.shape)
        apart = not -size < t.data_ptr() - out.data_ptr() < size * self._size
        return (
            fits
            and apart
            and self._direct("all_gather", t.dtype, None)
            and self._run("all_gather", whole, part)
        )

    def _flat(self, t: Any) -> Tensor | None:
        if (
            type(t) is not Tensor
            or t.layout is not strided
            or not (self._on_cpu if t.is_cpu else t.device in (self._devices or ()))
            or t.requires_grad
            or t.is_nested
            or t.is_inference()
            or t.is_neg()
            or not (count := t.numel())
        ):
            return None
        if t.stride() == (1,):
            return t
        return t.as_strided((count,), (1,)) if t.is_contiguous() else None
