"""Two ordered streams over a transport's one: users' messages, and derived collectives'.

Without it, a receive posted ahead of time would swallow part of a later collective.
"""

import contextlib
import threading
import time
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from meshcore.backend import Transport

MESSAGE, COLLECTIVE = 0, 1

_HEADER_BYTES = 16


def time_left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left


class _Peer:
    def __init__(self) -> None:
        self.sending = threading.Lock()
        self.changed = threading.Condition()
        self.being_read = False
        #: By stream, what was read on the way to a frame of the other stream.
        self.early: tuple[deque[Tensor], deque[Tensor]] = (deque(), deque())


class Framing:
    def __init__(self, transport: Transport, size: int) -> None:
        self._transport = transport
        self._peers = [_Peer() for _ in range(size)]

    def send(self, stream: int, data: Tensor, dst: int, deadline: float) -> None:
        header = torch.tensor([stream, data.numel()], dtype=torch.int64, device="cpu")
        sending = self._peers[dst].sending
        if not sending.acquire(timeout=time_left(deadline)):
            raise TimeoutError
        try:
            self._transport.send(header.view(torch.uint8).to(data.device), dst, time_left(deadline))
            self._transport.send(data, dst, time_left(deadline))
        finally:
            sending.release()

    def recv(self, stream: int, data: Tensor, src: int, deadline: float) -> None:
        peer = self._peers[src]
        while True:
            with peer.changed:
                while peer.being_read and not peer.early[stream]:
                    peer.changed.wait(time_left(deadline))
                if peer.early[stream]:
                    frame = peer.early[stream].popleft()
                    _check_size(frame.numel(), data, src)
                    data.copy_(frame)
                    return
                peer.being_read = True
            try:
                if self._read_frame(stream, data, src, deadline):
                    return
            finally:
                with peer.changed:
                    peer.being_read = False
                    peer.changed.notify_all()

    def _read_frame(self, stream: int, data: Tensor, src: int, deadline: float) -> bool:
        """Read the next frame, and say whether it was the one for `data`."""
        header = data.new_full((_HEADER_BYTES,), 0xFF)
        self._transport.recv(header, src, time_left(deadline))
        found, size = header.cpu().view(torch.int64).tolist()
        if found not in (MESSAGE, COLLECTIVE) or size <= 0:
            raise RuntimeError(
                f"the transport damaged or reordered a message from member {src}: "
                f"its header reads {(found, size)}"
            )
        if found == stream:
            _check_size(size, data, src)
            self._transport.recv(data, src, time_left(deadline))
            return True
        frame = data.new_empty(size)
        self._transport.recv(frame, src, time_left(deadline))
        self._peers[src].early[found].append(frame)
        return False


@dataclass(frozen=True, slots=True)
class CollectiveLink:
    """What one derived collective moves its bytes through."""

    framing: Framing
    deadline: float
    together = contextlib.nullcontext

    def send(self, t: Tensor, dst: int) -> None:
        self.framing.send(COLLECTIVE, t, dst, self.deadline)

    def recv(self, t: Tensor, src: int) -> None:
        self.framing.recv(COLLECTIVE, t, src, self.deadline)


def _check_size(size: int, data: Tensor, src: int) -> None:
    if size != data.numel():
        raise RuntimeError(f"member {src} sent {size} bytes where {data.numel()} were expected")
