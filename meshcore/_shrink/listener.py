"""Each rank's own port. It answers while the rank lives, and is refused once the rank is dead.

A frozen rank's host still takes what is sent there, so the rank reads it when it wakes.
"""

import contextlib
import hmac
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from meshcore._control.codec import decode, encode
from meshcore._control.identity import Process
from meshcore._control.server import listen_on
from meshcore._shrink.questions import Absence, Answer, Question, Reply
from meshcore._shrink.roster import Contact
from meshcore._util.fork import disown_in_children
from meshcore._util.sockets import is_loopback
from meshcore._util.threads import ThreadPool

_LOOPBACK = "127.0.0.1"
_STRANGER = b"stranger\n"
_LONGEST_LINE = 2**24
# Questions are read in the order in which they came, so one that stalls holds up the rest.
_READING_TIME = 0.5
_MOST_AT_ONCE = 64


class Listener:
    def __init__(self, store_host: str | None, process: Process, *, one_host: bool) -> None:
        """It listens on the way to `store_host`, and so no more widely than the store."""
        #: None stands for all addresses.
        self.address: str | None
        if one_host:
            #: How this rank reaches the host of the job's first store.
            self.store_host = store_host if store_host and is_loopback(store_host) else _LOOPBACK
            self.address = self.store_host
        else:
            own, self.store_host = _route_to(store_host)
            # A store that other hosts reach, and this rank by loopback, listens on all.
            self.address = None if is_loopback(own) else own
        self._socket = listen_on(self.address, 0, socket.SOMAXCONN)
        self._socket.settimeout(None)
        self.contact = Contact(process, self.address or "", self._socket.getsockname()[1])
        self._threads, self._closed = ThreadPool("listener"), False
        disown_in_children(self)

    def serve(self, secret: str, answer: Callable[[Question], Answer]) -> None:
        self._threads.submit(partial(self._accept, f"{secret}\n".encode(), answer))

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._threads.close(2 * _READING_TIME)
        self._socket.close()

    def disown(self) -> None:
        """A child that kept the port would make its dead parent look frozen."""
        self._socket.close()

    def _accept(self, secret: bytes, answer: Callable[[Question], Answer]) -> None:
        while not self._closed:
            try:
                connection = self._socket.accept()[0]
            except OSError:  # Closed, or out of descriptors.
                time.sleep(0 if self._closed else _READING_TIME)
                continue
            connection.settimeout(_READING_TIME)
            with contextlib.suppress(OSError, ValueError), connection:
                _answer_one(connection, secret, answer)


def _answer_one(
    connection: socket.socket, secret: bytes, answer: Callable[[Question], Answer]
) -> None:
    with connection.makefile("rb") as stream:
        if hmac.compare_digest(stream.read(len(secret)), secret):
            question = decode(stream.readline(_LONGEST_LINE), Question)
            connection.sendall(encode(answer(question)).encode(), socket.MSG_NOSIGNAL)
        else:
            connection.sendall(_STRANGER, socket.MSG_NOSIGNAL)


@dataclass(frozen=True)
class Peers:
    """The asking side."""

    #: Only the job's ranks know it.
    secret: str
    store_host: str
    host_id: str

    def address_of(self, contact: Contact) -> str:
        return contact.address or self.store_host

    def ask(self, contact: Contact, question: Question, seconds: float) -> Reply:
        address = self.address_of(contact)
        if is_loopback(address) and contact.process.host_id != self.host_id:
            return Absence.SILENT  # As through a tunnel. A refusal would not be its own host's.
        # A connection also breaks when a live rank gives up on it, so only a refusal is proof.
        for _ in range(2):
            try:
                with socket.create_connection((address, contact.port), seconds) as connection:
                    line = f"{self.secret}\n{encode(question)}".encode()
                    connection.sendall(line, socket.MSG_NOSIGNAL)
                    with connection.makefile("rb") as stream:
                        reply = stream.readline(_LONGEST_LINE)
                return Absence.DEAD if reply == _STRANGER else decode(reply, Answer)
            except ConnectionRefusedError:
                return Absence.DEAD
            except (ConnectionError, ValueError):
                continue
            except OSError:
                break
        return Absence.SILENT

    def ask_all(
        self, contacts: Sequence[Contact], question: Question, seconds: float
    ) -> dict[int, Reply]:
        def ask_some(first: int) -> dict[int, Reply]:
            return {c.rank: self.ask(c, question, seconds) for c in contacts[first::_MOST_AT_ONCE]}

        with contextlib.closing(ThreadPool("ask")) as threads:
            firsts = range(min(len(contacts), _MOST_AT_ONCE))
            parts = [threads.submit(partial(ask_some, first)) for first in firsts]
            return {rank: reply for part in parts for rank, reply in part.result().items()}


def _route_to(host: str | None) -> tuple[str, str]:
    """The addresses of both ends. Connecting a UDP socket sends nothing."""
    if host is None:
        raise OSError("its store is no TCPStore, so the hosts' addresses are unknown")
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0]), str(target[0])
