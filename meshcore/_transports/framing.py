"""`Framing`: a header before each message, so that a receiver can read unexpected messages."""

import struct
import threading
import time
from collections import defaultdict

import torch
from torch import Tensor

from meshcore.backend import Transport

#: A magic value, whether the data is on the CPU, its tag, and its size.
_HEADER = struct.Struct("<3s?iq")
_MAGIC = b"msg"


def time_left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left


class _Header:
    """A header buffer, which is reused for all messages to or from one peer."""

    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self.memory = bytearray(_HEADER.size)
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(self.memory, dtype=torch.uint8)


class Framing:
    def __init__(self, transport: Transport, device: torch.device, takes_cpu: bool) -> None:
        self._transport, self._device, self._takes_cpu = transport, device, takes_cpu
        self._outgoing: dict[int, _Header] = {}
        self._incoming: dict[int, _Header] = defaultdict(_Header)

    def send(self, data: Tensor, dst: int, tag: int, deadline: float) -> None:
        header = self._outgoing.get(dst) or self._outgoing.setdefault(dst, _Header())
        if not header.in_use.acquire(True, time_left(deadline)):
            raise TimeoutError
        try:
            size = data.nbytes
            _HEADER.pack_into(header.memory, 0, _MAGIC, data.is_cpu, tag, size)
            packed = header.tensor if self._takes_cpu else header.tensor.to(self._device)
            self._transport.send(packed, dst, time_left(deadline))
            if size:
                self._transport.send(data, dst, time_left(deadline))
        finally:
            header.in_use.release()

    def read_header(self, src: int, deadline: float) -> tuple[int, int, bool]:
        """The next message's tag and size, and whether it is on the CPU. `read` must follow."""
        header = self._incoming[src]
        header.memory[0] = 0
        packed = header.tensor if self._takes_cpu else header.tensor.to(self._device)
        self._transport.recv(packed, src, time_left(deadline))
        if packed is not header.tensor:
            header.tensor.copy_(packed)
        magic, on_cpu, tag, size = _HEADER.unpack(header.memory)
        if magic != _MAGIC or size < 0:
            raise RuntimeError(
                f"the transport damaged or reordered a message from member {src}: "
                f"its header reads {header.memory.hex()}"
            )
        return tag, size, on_cpu

    def read(self, data: Tensor, src: int, deadline: float) -> None:
        if data.nbytes:
            self._transport.recv(data, src, time_left(deadline))

    def new_buffer(self, size: int, on_cpu: bool) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu" if on_cpu else self._device)
