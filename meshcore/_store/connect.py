"""Connecting to the store at the launcher's address, or starting it there, and joining."""

import contextlib
import ipaddress
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from meshcore._launch.launcher import Launch
from meshcore._store.assignment import RankAssignment
from meshcore._store.client import PREFIX, StoreClient, StoreOwner
from meshcore._store.file_limit import file_limit_advice, raise_hosts_limit, raise_own_limit
from meshcore._store.rendezvous import (
    GenerationOverError,
    JoinRequest,
    Rendezvous,
    join_store,
    raise_if_rejected,
)
from meshcore._store.server import open_tcp_store, start_server
from meshcore._store.socket_store import SocketStore
from meshcore._util.deadline import Deadline
from meshcore._util.formatting import format_error
from meshcore._util.sockets import LOOPBACK, readable
from meshcore._util.threads import WAIT_SLICE, ThreadPool
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommError, CommTimeoutError, LaunchError

T = TypeVar("T")


def join_launch(
    launch: Launch, request: JoinRequest, deadline: Deadline
) -> tuple[StoreClient, RankAssignment]:
    with contextlib.closing(ThreadPool("connect")) as threads:
        while True:
            joined = _Attempt(launch, request, deadline, threads).join()
            if joined is None:
                continue
            client, assignment = joined
            if not assignment.move_to_loopback:
                return joined
            client.close()
            launch = replace(launch, master_addr=LOOPBACK)


class _Attempt:
    """One attempt to join the store that has the port now."""

    def __init__(
        self, launch: Launch, request: JoinRequest, deadline: Deadline, threads: ThreadPool
    ) -> None:
        assert launch.master_addr
        assert launch.master_port
        self._launch, self._request, self._deadline = launch, request, deadline
        self._threads = threads
        self._address, self._port = launch.master_addr, launch.master_port
        name = self._address.lower()
        try:
            self._is_local, self._is_name = ipaddress.ip_address(name).is_loopback, False
        except ValueError:
            self._is_local, self._is_name = launch.one_host or name == "localhost", True
            # A name that can only mean this host is not looked up, since it often does not resolve.
            if self._is_local or name == socket.gethostname().lower():
                self._address = LOOPBACK

    def join(self) -> tuple[StoreClient, RankAssignment] | None:
        """Returns None if the store was an earlier world's, or had no room for this rank."""
        request, deadline = self._request, self._deadline
        must_host = request.rank == 0 and not self._launch.has_store
        if must_host:
            raise_own_limit(request.size)
            address = self._address if self._is_local else None
            if server := start_server(address, self._port, deadline.seconds):
                # With a name, only the arrivals show whether the job stays on one host.
                may_be_local = self._is_name and not self._is_local
                client = StoreClient.of_server(server)
                return join_store(client, request, deadline, prefer_loopback=may_be_local)
        elif request.rank == 0 and (shortage := raise_hosts_limit(self._port, request.size)):
            store = SocketStore.over(self._await_server())
            with contextlib.closing(StoreClient(None, StoreOwner.LAUNCHER, store)) as client:
                Rendezvous(client, request, deadline).reject(shortage)
        connected = self._connect_to_port_holder() if must_host else self._await_server()
        with contextlib.ExitStack() as on_failure:
            store = on_failure.enter_context(contextlib.closing(SocketStore.over(connected)))
            if not (must_host or self._is_admitted(store)):
                return None
            owner = StoreOwner.LAUNCHER if self._launch.has_store else StoreOwner.WORLD
            if must_host:
                self._require_meshcore_store(store)
            client = StoreClient(self._open_torch_store(connected), owner, store)
            on_failure.callback(client.close)
            if self._launch.has_store:
                on_failure.pop_all()
                return join_store(client, request, deadline)
            assignment = self._follow(client, connected)
            if assignment is None:
                return None
            on_failure.pop_all()
            return client, assignment

    def _is_admitted(self, store: SocketStore) -> bool:
        """This uses the first connection, since a host short of descriptors may take no second."""
        size, deadline = self._request.size, self._deadline
        store.connection.socket.settimeout(None)  # The server may be waiting for DNS.
        answer = self._ask(lambda: raise_if_rejected(store.with_prefix(PREFIX), size), deadline)
        if not isinstance(answer.exception(), OSError):
            answer.result()
            return True
        reason = "it drops connections, as it does when it is out of open files: see ulimit -n"
        self._log_waiting(reason)
        deadline.back_off()
        if not deadline.remaining:
            raise self._unreachable_error(reason)
        return False

    def _follow(self, client: StoreClient, connected: socket.socket) -> RankAssignment | None:
        rendezvous, assignment = Rendezvous(client, self._request, self._deadline), None
        try:
            assignment = rendezvous.follow()
        except GenerationOverError:
            pass
        except CommError:
            # A store that ends before this rank has posted may have been the previous world's.
            if rendezvous.has_posted or not (client.error and self._deadline.remaining):
                raise
        if assignment is None or assignment.move_to_loopback:
            self._await_server_end(rendezvous, connected)
        return assignment

    def _await_server_end(self, rendezvous: Rendezvous, connected: socket.socket) -> None:
        """The plain socket sees the server close. torch's client would log that as an error."""
        with contextlib.suppress(CommError):
            while not readable([connected], WAIT_SLICE) and not rendezvous.has_later_generation():
                if not self._deadline.remaining:
                    break
                self._deadline.log_waiting(lambda: f"for the world on port {self._port} to end")
        # The listener may close a moment later. torch's client recovers from that, but noisily.
        time.sleep(0.05)
        if not self._deadline.remaining:
            raise CommTimeoutError(
                f"rank 0 still runs the previous world on port {self._port} after "
                f"{self._deadline.seconds:g} s. Every rank must shut it down before the next.",
                ranks=[0],
            )

    def _log_waiting(self, reason: str) -> None:
        where = f"{self._address}:{self._port}"
        self._deadline.log_waiting(lambda: f"for rank 0's store at {where} ({reason})")

    def _connect(self) -> socket.socket:
        # Given as text, even a numeric address makes Python load its IDNA tables.
        is_numeric = not self._is_name or self._address == LOOPBACK
        host: Any = self._address.encode() if is_numeric else self._address
        connected = socket.create_connection((host, self._port), TIMEOUTS.store_connect)
        # Connecting to a free port of this host can connect the socket to itself.
        if connected.getsockname() == connected.getpeername():
            connected.close()
            raise ConnectionRefusedError
        return connected

    def _await_server(self) -> socket.socket:
        """Wait for the server to listen. torch's own retries are noisy, and ignore Ctrl-C."""
        deadline, reason = self._deadline, "no answer"
        while deadline.remaining:
            attempt = self._threads.submit(self._connect)
            while not deadline.wait_for(attempt) and deadline.remaining:
                self._log_waiting(reason)
            if attempt.done():
                error = attempt.exception()
                if not isinstance(error, OSError | UnicodeError):
                    return attempt.result()
                self._raise_if_out_of_files(error)
                is_unknown = isinstance(error, socket.gaierror | UnicodeError)
                reason = "the name does not resolve" if is_unknown else format_error(error)
            self._log_waiting(reason)
            deadline.back_off()
        raise self._unreachable_error(reason)

    def _connect_to_port_holder(self) -> socket.socket:
        attempt = self._threads.submit(self._connect)
        if attempt.exception():
            raise self._port_taken_error()
        return attempt.result()

    def _open_torch_store(self, connected: socket.socket) -> Any:
        """Connect to the numeric address that the socket reached, which saves a name lookup."""
        address, port = connected.getpeername()[:2]
        deadline = self._deadline
        opening = self._ask(lambda: open_tcp_store(address, port, deadline.seconds), deadline)
        if error := opening.exception():
            self._raise_if_out_of_files(error)
            raise self._port_taken_error()
        return opening.result()

    def _ask(self, question: Callable[[], T], deadline: Deadline) -> Future[T]:
        """Returns once whatever has the port has answered, or has broken the connection."""
        answer = self._threads.submit(question)
        deadline = Deadline(max(deadline.remaining, TIMEOUTS.store_call))
        while deadline.remaining and not deadline.wait_for(answer):
            self._log_waiting("something listens there, but does not answer")
        if not answer.done():
            raise self._port_taken_error()
        return answer

    def _require_meshcore_store(self, store: SocketStore) -> None:
        """Rank 0 goes on as a follower only to learn why a meshcore world has its port."""
        keys = store.with_prefix(PREFIX)

        def is_opened() -> bool:
            # Any answer ends the wait, even another program's.
            return keys.wait("1/open", TIMEOUTS.port_holder) and keys.contains("1/open")

        opened = self._ask(is_opened, Deadline(0))
        if opened.exception() or not opened.result():
            raise self._port_taken_error()

    def _raise_if_out_of_files(self, error: BaseException) -> None:
        if advice := file_limit_advice(error):
            raise LaunchError(f"rank {self._request.rank} cannot open a socket. {advice}")

    def _unreachable_error(self, reason: str) -> CommTimeoutError:
        host = "torchrun's agent" if self._launch.has_store else "rank 0"
        return CommTimeoutError(
            f"rank {self._request.rank} could not reach the store of {host} at {self._address}:"
            f"{self._port} within {self._deadline.seconds:g} s ({reason}).\nCheck that rank 0 "
            "is running, that MASTER_ADDR is its host, and that no firewall blocks MASTER_PORT.",
            ranks=[0],
        )

    def _port_taken_error(self) -> LaunchError:
        return LaunchError(
            f"Port {self._port} on rank 0's host is in use by another job or program. "
            "Set MASTER_PORT to a free port on every rank."
        )
