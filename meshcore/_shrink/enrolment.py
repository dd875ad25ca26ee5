"""`Enrolment`: opens a rank's port as it joins a world. Its failures never fail that world."""

import contextlib
import os
import socket
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from meshcore._shrink.endpoint import ADDRESS_KEY, RESPAWN_VARIABLE, Endpoint, JobAddress
from meshcore._shrink.listener import Listener
from meshcore._shrink.local_socket import LocalSocket
from meshcore._shrink.roster import Contact, Roster
from meshcore._store.client import StoreClient, StoreOwner
from meshcore._store.codec import decode, encode
from meshcore._store.identity import Process
from meshcore._store.interface import Store
from meshcore._util.formatting import format_error
from meshcore._util.signals import reraise_from_signal_handler
from meshcore._util.sockets import LOOPBACK, is_loopback
from meshcore.errors import CommError

if TYPE_CHECKING:
    from meshcore._shrink.membership import Calls
    from meshcore._shrink.participant import Participant

_UNKNOWN_ADDRESS = "?"


class Enrolment:
    """`offer` and `combine` run during the join, and `finish` after it."""

    def __init__(self, host_id: str, calls: "Calls") -> None:
        #: Why this rank cannot shrink, if it cannot.
        self.obstacle: str | None = None
        self._calls: Calls | None = calls
        self.local_socket = LocalSocket(host_id)
        # Only the join shows whether loopback is enough, so until then the port is just reserved.
        self._reservation: socket.socket | None = None
        self._port, self._address, self._store_host = 0, _UNKNOWN_ADDRESS, LOOPBACK
        self._listener: Listener | None = None
        self._endpoint: Endpoint | None = None
        self._participant: Participant | None = None
        self._lock = threading.Lock()

    def offer(self, store_host: str | None) -> str:
        self._release_port()
        self._port, self._address = 0, _UNKNOWN_ADDRESS
        with contextlib.suppress(OSError):
            self._reservation = socket.socket()
            self._reservation.bind(("", 0))
            self._port = self._reservation.getsockname()[1]
            if store_host:
                own, self._store_host = route_to(store_host)
                self._address = "" if is_loopback(own) else own
        return f"{self._port},{self._address},{self.local_socket.name}"

    def combine(self, offers: list[tuple[Process, str]]) -> dict[str, str]:
        """If the world cannot shrink, the key "roster" holds the reason."""
        one_host = len({process.host_id for process, _ in offers}) == 1
        contacts = []
        for process, offer in offers:
            port, address, local_name = offer.split(",")
            if port == "0":
                return {"roster": encode(f"{process} could not open a port for the other ranks")}
            if address == _UNKNOWN_ADDRESS and not one_host:
                obstacle = "its store is not a TCPStore, so the hosts' addresses are unknown"
                return {"roster": encode(obstacle)}
            address = LOOPBACK if one_host else address
            contacts.append(Contact(process, address, int(port), local_name))
        return {"roster": encode(Roster.of(contacts)), "contacts": encode(contacts)}

    def finish(self, client: StoreClient, process: Process, seconds: float) -> None:
        try:
            roster, contacts = client.call(lambda store: _read(store, process.rank), seconds)
            self._release_port()
            if isinstance(roster, str):
                self.obstacle = roster
                return
            address = LOOPBACK if roster.one_host else self._address
            self.listen(address, self._port)
        except (CommError, OSError) as error:
            reraise_from_signal_handler(error)
            cause = format_error(error)
            self.obstacle = f"{process} could not open a port for the other ranks ({cause})"
            return
        store_port = None
        is_on_rank_zeros_host = roster.candidates[0].process.host_id == process.host_id
        if client.address and client.is_in_rank_zero and is_on_rank_zeros_host:
            store_port = client.address[1]
        contact = Contact(process, address, self._port, self.local_socket.name)
        job = JobAddress(roster.id, roster, self._store_host, client.address and client.address[1])
        in_launcher = client.address if client.owner is StoreOwner.LAUNCHER else None
        self.serve(
            Endpoint(contact, job, contacts, self.local_socket, seconds, store_port, in_launcher)
        )

    def listen(self, address: str, port: int) -> int:
        self._listener = Listener(address or None, port)
        return self._listener.port

    def serve(self, endpoint: Endpoint) -> None:
        assert self._listener
        self._endpoint = endpoint
        self._listener.serve(endpoint.job.secret, lambda line: self.participant().answer(line))

    def publish(self, client: StoreClient) -> None:
        """For the default world, which is the one that other processes can join."""
        if endpoint := self._endpoint:
            publish_address(client, endpoint.job, endpoint.contact, endpoint.seconds)

    @property
    def is_candidate(self) -> bool:
        return bool(self._endpoint and self._endpoint.contacts)

    def find_dead(self, ranks: Sequence[int]) -> list[int]:
        """On a candidate: those of the first world's `ranks` that are proved dead."""
        assert self._endpoint
        return self.local_socket.find_dead(self._endpoint.contacts, ranks)

    def participant(self) -> "Participant":
        """The first call loads the election."""
        from meshcore._shrink.participant import Participant

        with self._lock:
            if self._participant is None:
                if not (self._endpoint and self._calls):
                    raise ConnectionAbortedError("this rank has closed its world")
                self._participant = Participant(self._endpoint)
                self._participant.membership.attach(self._calls)
                self._calls = None
            return self._participant

    def close(self) -> None:
        """From now on, this rank counts as dead."""
        with self._lock:
            self._calls = None
        if self._participant:
            self._participant.close()
        self._release_port()
        self.local_socket.close()
        if self._listener:
            self._listener.close()

    def _release_port(self) -> None:
        if self._reservation:
            self._reservation.close()


def publish_address(client: StoreClient, job: JobAddress, own: Contact, seconds: float) -> None:
    if RESPAWN_VARIABLE in os.environ:
        from meshcore._shrink.whereabouts import Whereabouts, tell_respawner

        tell_respawner(Whereabouts(job, own, seconds))
    if own.rank == 0 and client.address:
        with contextlib.suppress(CommError):
            client.publish(ADDRESS_KEY, encode(job))


def _read(store: Store, rank: int) -> tuple[Roster | str, list[Contact]]:
    roster: Roster | str = decode(store.get("roster"), Roster | str)  # type: ignore[arg-type]
    if isinstance(roster, str) or not roster.is_candidate(rank):
        return roster, []
    if len(roster.candidates) == roster.size:
        return roster, sorted(roster.candidates, key=lambda contact: contact.rank)
    return roster, decode(store.get("contacts"), list[Contact])


def route_to(host: str) -> tuple[str, str]:
    """Return this host's address and the other's. Connecting a UDP socket sends nothing."""
    # Given as text, even a numeric address makes Python load its IDNA tables.
    family, kind, _, _, target = socket.getaddrinfo(host.encode(), 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0]), str(target[0])
