"""`Peers`: sends questions to the other ranks' listeners."""

import contextlib
import socket
from collections.abc import Sequence
from functools import partial

from meshcore._shrink.endpoint import Endpoint
from meshcore._shrink.listener import MAX_LINE_BYTES, WRONG_SECRET
from meshcore._shrink.messages import Answer, Question
from meshcore._shrink.roster import Contact
from meshcore._store.codec import decode, encode
from meshcore._store.liveness import Liveness
from meshcore._util.deadline import REAL_CLOCK, Clock, Deadline
from meshcore._util.signals import reraise_from_signal_handler
from meshcore._util.sockets import NO_SIGPIPE, is_loopback
from meshcore._util.threads import ThreadPool
from meshcore._util.timeouts import TIMEOUTS

#: Without an answer, it is `DEAD`, `REFUSED` or `NO_ANSWER`.
Reply = Answer | Liveness

_MAX_THREADS = 64


def is_gone(reply: Reply) -> bool:
    """Whether waiting for the rank is pointless. Only `Liveness.DEAD` proves that it is dead."""
    return reply in (Liveness.DEAD, Liveness.REFUSED)


class Peers:
    def __init__(self, endpoint: Endpoint, clock: Clock = REAL_CLOCK) -> None:
        self._endpoint, self._clock = endpoint, clock

    def address_of(self, contact: Contact) -> str:
        return contact.address or self._endpoint.job.store_host

    def is_on_this_host(self, contact: Contact) -> bool:
        return contact.process.host_id == self._endpoint.contact.process.host_id

    def ask(self, contact: Contact, question: Question, seconds: float) -> Reply:
        local_socket = self._endpoint.local_socket
        if local_socket.is_dead(contact):
            return Liveness.DEAD
        reply = self._ask_port(contact, question, seconds)
        if isinstance(reply, Answer):
            return reply
        if local_socket.can_check(contact):
            return Liveness.DEAD if local_socket.is_dead(contact) else Liveness.NO_ANSWER
        if self._clock.now() < self._endpoint.joined_at + TIMEOUTS.listener_start:
            return Liveness.NO_ANSWER
        return reply

    def ask_all(
        self, contacts: Sequence[Contact], question: Question, seconds: float
    ) -> dict[int, Reply]:
        def ask_each(share: Sequence[Contact]) -> dict[int, Reply]:
            return {contact.rank: self.ask(contact, question, seconds) for contact in share}

        count = min(len(contacts), _MAX_THREADS)
        replies: dict[int, Reply] = {}
        with contextlib.closing(ThreadPool("ask")) as threads:
            parts = [threads.submit(partial(ask_each, contacts[i::count])) for i in range(count)]
            for part in parts:
                replies |= part.result()
        return replies

    def _ask_port(self, contact: Contact, question: Question, seconds: float) -> Reply:
        address = self.address_of(contact)
        if is_loopback(address) and not self.is_on_this_host(contact):
            return Liveness.NO_ANSWER  # The store is behind a tunnel, which has only its port.
        request = f"{self._endpoint.job.secret}\n{encode(question)}".encode()
        deadline = Deadline(seconds, self._clock)
        while deadline.remaining:
            try:
                line = _exchange((address, contact.port), request, seconds)
                # After the rank's death, a rank of another job may have got its port.
                return Liveness.REFUSED if line == WRONG_SECRET else decode(line, Answer)
            except (OSError, ValueError) as error:
                reraise_from_signal_handler(error)
                if isinstance(error, ConnectionRefusedError):
                    return Liveness.REFUSED
                if not isinstance(error, ConnectionError | ValueError):
                    break
            deadline.back_off()  # A listener with too many connections drops some.
        return Liveness.NO_ANSWER


def _exchange(address: tuple[str, int], request: bytes, seconds: float) -> bytes:
    with socket.create_connection(address, seconds) as connection:
        connection.sendall(request, NO_SIGPIPE)
        with connection.makefile("rb") as stream:
            return stream.readline(MAX_LINE_BYTES)
