"""`Listener`: the port on which a rank answers the other ranks, when the store may be gone.

A connection carries the job's secret and one question, each on a line, and then one answer. The
kernel accepts connections for a frozen rank, which reads their questions when it wakes.
"""

import contextlib
import hmac
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from meshcore._util.fork import register_for_fork
from meshcore._util.sockets import NO_SIGPIPE, listen_on, readable
from meshcore._util.threads import ThreadPool
from meshcore._util.timeouts import TIMEOUTS

WRONG_SECRET = b"wrong secret\n"
MAX_LINE_BYTES = 2**24
# Beyond this many unanswered connections, the oldest is closed. A rank then connects again.
MAX_CONNECTIONS = 64
# A client without the secret can make this rank hold only about this much.
_READ_BYTES = 4096


@dataclass
class _Request:
    expires: float
    data: bytearray = field(default_factory=bytearray)


class Listener:
    """One thread serves all connections, and never waits for a client to send."""

    def __init__(self, address: str | None, port: int) -> None:
        """With no `address`, listen on all."""
        self._socket = listen_on(address, port, socket.SOMAXCONN)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._stop_reader, self._stop_writer = socket.socketpair()
        #: The oldest first.
        self._requests: dict[socket.socket, _Request] = {}
        self._threads = ThreadPool("listener")
        register_for_fork(self)

    def serve(self, secret: str, answer: Callable[[bytes], bytes]) -> None:
        self._secret, self._answer = f"{secret}\n".encode(), answer
        self._threads.submit(self._run)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._stop_writer.send(b"!", NO_SIGPIPE)
        self._threads.close(2 * TIMEOUTS.listener_send)
        self._close_sockets()

    def after_fork(self) -> None:
        """A child that kept the port would make its dead parent look frozen."""
        self._close_sockets()

    def _close_sockets(self) -> None:
        for each in [self._socket, self._stop_reader, self._stop_writer, *self._requests]:
            each.close()

    def _run(self) -> None:
        while True:
            seconds = TIMEOUTS.listener_idle if self._requests else 3600
            ready = set(readable([self._stop_reader, self._socket, *self._requests], seconds))
            if self._stop_reader in ready:
                return
            for connection, request in list(self._requests.items()):
                if connection in ready:
                    self._serve(connection)
                elif time.monotonic() >= request.expires:
                    self._drop(connection)
            if self._socket in ready:
                self._accept()

    def _accept(self) -> None:
        for _ in range(MAX_CONNECTIONS // 4):
            try:
                connection, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # The process is out of descriptors.
                if self._requests:
                    self._drop_oldest()
                else:
                    time.sleep(0.1)
                return
            connection.setblocking(False)
            self._requests[connection] = _Request(time.monotonic() + TIMEOUTS.listener_idle)
            # After a freeze, this answers the waiting questions in the order in which they came.
            self._serve(connection)
            if len(self._requests) > MAX_CONNECTIONS:
                self._drop_oldest()

    def _serve(self, connection: socket.socket) -> None:
        try:
            question = self._read(connection)
            if question is None:
                connection.send(WRONG_SECRET, NO_SIGPIPE)
            else:
                connection.settimeout(TIMEOUTS.listener_send)
                connection.sendall(self._answer(question), NO_SIGPIPE)
        except BlockingIOError:
            return  # The rest of the request has yet to come.
        except (OSError, ValueError, RuntimeError):
            pass  # The client has left or sent nonsense, or no thread could be started.
        self._drop(connection)

    def _read(self, connection: socket.socket) -> bytes | None:
        """Return the question, or None if the secret is wrong."""
        data, start = self._requests[connection].data, len(self._secret)
        while len(data) <= start or not data.endswith(b"\n"):
            part = connection.recv(_READ_BYTES)
            if not part or len(data) > MAX_LINE_BYTES:
                raise ConnectionAbortedError
            data += part
            if len(data) >= start and not hmac.compare_digest(data[:start], self._secret):
                return None
        return bytes(data[start:])

    def _drop_oldest(self) -> None:
        self._drop(next(iter(self._requests)))

    def _drop(self, connection: socket.socket) -> None:
        del self._requests[connection]
        connection.close()
