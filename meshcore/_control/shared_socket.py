"""One TCPStore connection that carries a rank's calls, and between them its responder's wait.

torch's client cannot do that: while it waits, it serves no other thread.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from meshcore._torch.store_socket import StoreSocket

# Calls come in bursts, and ending a wait costs the store more than a call does.
_PAUSE_AFTER_GIVING_WAY = 0.01


class SharedSocket:
    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)  # Each caller has a deadline of its own.
        self._connected, self._socket = connected, StoreSocket(connected)
        self._lock = threading.Lock()
        self._awaited: str | None = None
        self._woken = threading.Event()

    @contextlib.contextmanager
    def turn(self) -> Iterator[StoreSocket]:
        with self._lock:
            if key := self._awaited:
                # To cancel a wait, the server would search those of all ranks.
                self._socket.set_many([key], b"1")
                self._awaited = None
                self._woken.wait()
            yield self._socket

    def wait(self, key: str) -> None:
        """For one thread only. Another's turn ends the wait early, by setting the key."""
        with self.turn():
            self._socket.begin_wait(key)
            self._awaited = key
            self._woken.clear()
        try:
            self._socket.end_wait()
        finally:
            self._woken.set()
        with self._lock:
            gave_way, self._awaited = self._awaited is None, None
        if gave_way:
            time.sleep(_PAUSE_AFTER_GIVING_WAY)

    def close(self) -> None:
        """Calls that are stuck on it raise `OSError`."""
        with contextlib.suppress(OSError):
            self._connected.shutdown(socket.SHUT_RDWR)
        with self._lock:
            self._connected.close()


@dataclass(frozen=True)
class SocketStore:
    """As torch's `PrefixStore`, as far as meshcore uses one."""

    prefix: str
    shared: SharedSocket

    def set(self, key: str, value: str) -> None:
        self.multi_set([key], [value])

    def multi_set(self, keys: Sequence[str], values: Sequence[str]) -> None:
        with self.shared.turn() as store:
            store.set_each(zip(map(self._full, keys), map(str.encode, values), strict=True))

    def append(self, key: str, value: str) -> None:
        with self.shared.turn() as store:
            store.append(self._full(key), value.encode())

    def add(self, key: str, amount: int) -> int:
        with self.shared.turn() as store:
            return store.add(self._full(key), amount)

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        with self.shared.turn() as store:
            return store.compare_set(self._full(key), expected.encode(), value.encode())

    def delete_key(self, key: str) -> None:
        with self.shared.turn() as store:
            store.delete_key(self._full(key))

    def check(self, keys: Sequence[str]) -> bool:
        with self.shared.turn() as store:
            return store.check([self._full(key) for key in keys])

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        with self.shared.turn() as store:
            return store.multi_get([self._full(key) for key in keys])

    def wait(self, keys: Sequence[str], timeout: timedelta) -> None:
        """For one key, with no timeout. See `SharedSocket.wait`."""
        self.shared.wait(self._full(*keys))

    def _full(self, key: str) -> str:
        return f"{self.prefix}/{key}"
