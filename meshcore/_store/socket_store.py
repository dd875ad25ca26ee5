"""`SocketStore`: a client that speaks TCPStore's protocol itself, and so needs no torch.

torch's own client has no timeout for a frozen server, and serves no other thread while it waits.
It also logs a C++ stack when the server closes, as rank 0's does at the end of every job.
"""

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from meshcore._store.interface import Store, Value
from meshcore._util.sockets import NO_SIGPIPE, readable

_MAGIC = 0x3C85F7CE
_READY, _WAIT_CANCELLED = b"\0", b"\1"
# The server parses a request again with each packet, and may stop reading while answers pile up.
_BATCH_SIZE = 500
# Calls come in bursts, and ending a wait costs the server more than a call does.
_PAUSE_BEFORE_LISTENING_AGAIN = 0.01


class Query(IntEnum):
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


class Connection:
    """A socket that threads use in turn. After an `OSError`, as at its timeout, it is unusable."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self._lock = threading.Lock()
        # The handshake goes with the first request, so that this constructor cannot fail.
        self._handshake = struct.pack("=BI", Query.VALIDATE, _MAGIC)
        #: The key of a `wait` that has returned, but that the server has not answered.
        self._pending_wait: str | None = None
        #: The key that a thread is blocked on in `listen`.
        self._listening_for: str | None = None
        self._listener_woke = threading.Event()

    @contextlib.contextmanager
    def request(self, data: bytes) -> Iterator[None]:
        """Send `data`, and hold the connection while the caller reads the answer."""
        with self._lock:
            self._end_waits()
            self._send(data)
            yield

    def read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            part = self.socket.recv(min(count - len(data), 2**20))
            if not part:
                raise ConnectionResetError("the store closed the connection")
            data += part
        return bytes(data)

    def read_integer(self) -> int:
        return int(struct.unpack("=q", self.read(8))[0])

    def wait(self, key: str, seconds: float, interrupt: socket.socket | None) -> bool:
        with self._lock:
            if self._pending_wait != key:  # Repeated waits for one key send one request.
                self._end_waits()
                self._send(_about_keys(Query.WAIT, [key]))
                self._pending_wait = key
            if self.socket not in readable([self.socket, interrupt], seconds):
                return False
            self.read(1)
            self._pending_wait = None
            return True

    def listen(self, key: str) -> None:
        with self.request(_about_keys(Query.WAIT, [key])):
            self._listening_for = key
            self._listener_woke.clear()
        try:
            self.read(1)
        finally:
            self._listener_woke.set()
        with self._lock:
            was_interrupted = self._listening_for is None
            self._listening_for = None
        if was_interrupted:
            time.sleep(_PAUSE_BEFORE_LISTENING_AGAIN)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # Calls that are stuck raise `OSError`.
        with self._lock:
            self.socket.close()

    def _end_waits(self) -> None:
        if self._listening_for:
            # Setting the key is cheap. To cancel a wait, the server searches those of all ranks.
            self._send(_about_key(Query.SET, self._listening_for, "1"))
            self._listening_for = None
            self._listener_woke.wait()
        if self._pending_wait:
            self._send(bytes([Query.CANCEL_WAIT]))
            while self.read(1) != _WAIT_CANCELLED:
                pass
            self._pending_wait = None

    def _send(self, data: bytes) -> None:
        handshake, self._handshake = self._handshake, b""
        self.socket.sendall(handshake + data, NO_SIGPIPE)


@dataclass(frozen=True)
class SocketStore(Store):
    connection: Connection
    _prefix: str = "/"

    @classmethod
    def over(cls, connected: socket.socket) -> "SocketStore":
        return cls(Connection(connected))

    def with_prefix(self, prefix: str) -> "SocketStore":
        return SocketStore(self.connection, f"{self._prefix}{prefix}/")

    def close(self) -> None:
        self.connection.close()

    def set(self, key: str, value: Value) -> None:
        self.set_many({key: value})

    def set_many(self, values: Mapping[str, Value]) -> None:
        requests = (_about_key(Query.SET, self._prefix + k, value) for k, value in values.items())
        with self.connection.request(b"".join(requests)):
            pass

    def append(self, key: str, value: Value) -> None:
        with self.connection.request(_about_key(Query.APPEND, self._prefix + key, value)):
            pass

    def add(self, key: str, amount: int) -> int:
        data = _about_key(Query.ADD, self._prefix + key) + struct.pack("=q", amount)
        with self.connection.request(data):
            return self.connection.read_integer()

    def compare_set(self, key: str, expected: Value, value: Value) -> bytes:
        data = _about_key(Query.COMPARE_SET, self._prefix + key, expected, value)
        with self.connection.request(data):
            return self._read_value()

    def delete(self, keys: Sequence[str]) -> None:
        requests = (_about_key(Query.DELETE_KEY, self._prefix + key) for key in keys)
        with self.connection.request(b"".join(requests)):
            self.connection.read(8 * len(keys))

    def contains(self, key: str) -> bool:
        return bool(self._existing([self._prefix + key]))

    def get_many(self, keys: Sequence[str]) -> list[bytes]:
        names = [self._prefix + key for key in keys]
        found: dict[str, bytes] = {}
        for start in range(0, len(names), _BATCH_SIZE):
            if existing := self._existing(names[start : start + _BATCH_SIZE]):
                with self.connection.request(_about_keys(Query.MULTI_GET, existing)):
                    found |= {name: self._read_value() for name in existing}
        return [found.get(name, b"") for name in names]

    def wait(self, key: str, seconds: float, interrupt: socket.socket | None = None) -> bool:
        """It also returns as soon as `interrupt` is readable."""
        return self.connection.wait(self._prefix + key, seconds, interrupt)

    def listen(self, key: str) -> None:
        self.connection.listen(self._prefix + key)

    def _existing(self, names: Sequence[str]) -> list[str]:
        with self.connection.request(b"".join(_about_keys(Query.CHECK, [n]) for n in names)):
            answers = self.connection.read(len(names))
        return [name for name, answer in zip(names, answers, strict=True) if answer == _READY[0]]

    def _read_value(self) -> bytes:
        return self.connection.read(self.connection.read_integer())


def _about_key(query: Query, key: str, *values: Value) -> bytes:
    return bytes([query]) + _with_lengths(key, *values)


def _about_keys(query: Query, keys: Sequence[str]) -> bytes:
    return struct.pack("=BQ", query, len(keys)) + _with_lengths(*keys)


def _with_lengths(*values: Value) -> bytes:
    encoded = (value.encode() if isinstance(value, str) else value for value in values)
    return b"".join(struct.pack("=Q", len(value)) + value for value in encoded)
