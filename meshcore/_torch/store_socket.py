"""A client of torch's TCPStore that speaks its protocol itself, and so needs no torch.

torch's own client has no timeout for a server that is frozen, cannot be woken from a wait, and
logs a C++ stack when the server closes, as rank 0's does at the end of every job.
"""

import socket
import struct
from collections.abc import Iterable, Sequence
from enum import IntEnum

from meshcore._util.sockets import readable

_MAGIC = 0x3C85F7CE
_READY, _WAIT_CANCELLED = b"\0", b"\1"
# The server parses a request anew with each packet, and may not read on while answers pile up.
_KEYS_IN_A_BATCH = 500


class _Query(IntEnum):
    VALIDATE = 0
    SET = 1
    COMPARE_SET = 2
    ADD = 4
    CHECK = 5
    WAIT = 6
    DELETE_KEY = 8
    APPEND = 9
    MULTI_GET = 10
    CANCEL_WAIT = 12


class StoreSocket:
    """A call that raises `OSError`, as at the socket's timeout, leaves it unusable."""

    def __init__(self, connected: socket.socket, prefix: str = "") -> None:
        self._prefix = f"/{prefix}/" if prefix else "/"
        self._waiting = False
        self._socket = connected
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # It goes with the first request, so that making this cannot fail.
        self._greeting = struct.pack("=BI", _Query.VALIDATE, _MAGIC)

    def close(self) -> None:
        self._socket.close()

    def set_many(self, keys: Sequence[str], value: bytes) -> None:
        self.set_each((key, value) for key in keys)

    def set_each(self, items: Iterable[tuple[str, bytes]]) -> None:
        """The server acknowledges no write, but serves one client's calls in order."""
        self._send(b"".join(self._request(_Query.SET, key, value) for key, value in items))

    def append(self, key: str, value: bytes) -> None:
        self._send(self._request(_Query.APPEND, key, value))

    def add(self, key: str, amount: int) -> int:
        self._send(self._request(_Query.ADD, key) + struct.pack("=q", amount))
        return self._integer()

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        self._send(self._request(_Query.COMPARE_SET, key, expected, value))
        return self._read(self._integer())

    def delete_key(self, key: str) -> None:
        self._send(self._request(_Query.DELETE_KEY, key))
        self._integer()

    def check(self, keys: Sequence[str]) -> bool:
        self._send(self._about(_Query.CHECK, keys))
        return self._read(1) == _READY

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        """Of keys that exist."""
        self._send(self._about(_Query.MULTI_GET, keys))
        return [self._read(self._integer()) for _ in keys]

    def get_many(self, keys: Sequence[str]) -> list[bytes]:
        """Empty for keys that do not exist. None of them may ever be deleted."""
        found: dict[str, bytes] = {}
        for start in range(0, len(keys), _KEYS_IN_A_BATCH):
            batch = keys[start : start + _KEYS_IN_A_BATCH]
            self._send(b"".join(self._about(_Query.CHECK, [key]) for key in batch))
            answers = zip(batch, self._read(len(batch)), strict=True)
            if present := [key for key, answer in answers if answer == _READY[0]]:
                found.update(zip(present, self.multi_get(present), strict=True))
        return [found.get(key, b"") for key in keys]

    def wait(self, key: str, seconds: float, interrupt: socket.socket | None) -> bool:
        """Whether the key exists. Calls in a row send one request, and must name one key."""
        if not self._waiting:
            self.begin_wait(key)
            self._waiting = True
        if self._socket in readable([self._socket, interrupt], seconds):
            self.end_wait()
            self._waiting = False
        return not self._waiting

    def begin_wait(self, key: str) -> None:
        """Until `end_wait` has returned, only writes may follow."""
        self._send(self._about(_Query.WAIT, [key]))

    def end_wait(self) -> None:
        self._read(1)

    def _send(self, request: bytes) -> None:
        if self._waiting:
            self._socket.sendall(bytes([_Query.CANCEL_WAIT]), socket.MSG_NOSIGNAL)
            while self._read(1) != _WAIT_CANCELLED:
                pass
            self._waiting = False
        greeting, self._greeting = self._greeting, b""
        self._socket.sendall(greeting + request, socket.MSG_NOSIGNAL)

    def _request(self, query: _Query, key: str, *values: bytes) -> bytes:
        return bytes([query]) + _sized((self._prefix + key).encode(), *values)

    def _about(self, query: _Query, keys: Sequence[str]) -> bytes:
        names = ((self._prefix + key).encode() for key in keys)
        return struct.pack("=BQ", query, len(keys)) + _sized(*names)

    def _integer(self) -> int:
        return int(struct.unpack("=q", self._read(8))[0])

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (part := self._socket.recv(min(count - len(data), 2**20))):
                raise ConnectionResetError("the store closed the connection")
            data += part
        return bytes(data)


def _sized(*values: bytes) -> bytes:
    return b"".join(struct.pack("=Q", len(value)) + value for value in values)
