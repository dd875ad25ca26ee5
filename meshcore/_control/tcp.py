"""From a launcher's address and port to a joined store."""

import contextlib
import ipaddress
import selectors
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from meshcore._control.assignment import RankAssignment
from meshcore._control.file_limit import (
    descriptor_cure,
    heed_refusal,
    raise_hosts_limit,
    raise_own_limit,
)
from meshcore._control.rendezvous import (
    GenerationOverError,
    JoinRequest,
    Rendezvous,
    join_store,
)
from meshcore._control.server import host_store
from meshcore._control.shared_socket import SharedSocket, SocketStore
from meshcore._control.store import PREFIX, STORE_PATIENCE, StoreClient
from meshcore._launch.launcher import Launch
from meshcore._torch.name_lookups import stop_name_lookups
from meshcore._util.deadline import Deadline
from meshcore._util.threads import WAIT_SLICE, ThreadPool
from meshcore._util.wording import name_error
from meshcore.errors import CommError, CommTimeoutError, LaunchError

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"


def join_launch(
    launch: Launch, request: JoinRequest, deadline: Deadline
) -> tuple[StoreClient, RankAssignment]:
    stop_name_lookups()
    with contextlib.closing(ThreadPool("dial")) as threads:
        while True:
            joined = _Attempt(launch, request, deadline, threads).join()
            if joined and not joined[1].move_to_loopback:
                return joined
            if joined:
                joined[0].close()
                launch = replace(launch, master_addr=_LOOPBACK)


class _Attempt:
    """One try at the store that has the port now."""

    def __init__(
        self, launch: Launch, request: JoinRequest, deadline: Deadline, threads: ThreadPool
    ) -> None:
        assert launch.master_addr
        assert launch.master_port
        self._launch, self._request, self._deadline = launch, request, deadline
        self._threads = threads
        self._address, self._port = launch.master_addr, launch.master_port
        self._ip = None
        with contextlib.suppress(ValueError):
            self._ip = ipaddress.ip_address(self._address)
        name = self._address.lower()
        self._on_host = self._ip.is_loopback if self._ip else launch.one_host or name == "localhost"
        # Where a name can only mean this host, it is not looked up: it often does not resolve.
        if not self._ip and (self._on_host or name == socket.gethostname().lower()):
            self._address = _LOOPBACK

    def join(self) -> tuple[StoreClient, RankAssignment] | None:
        """None if the store turned out to be an earlier world's, or had no room."""
        request, deadline = self._request, self._deadline
        must_host = request.rank == 0 and not self._launch.has_store
        if must_host:
            raise_own_limit(request.size)
            address = self._address if self._on_host else None
            if hosted := host_store(address, self._port, deadline.seconds):
                # Whether a job stays on one host may show only when all its ranks have come.
                undecided = not (self._on_host or self._ip)
                return join_store(hosted, request, deadline, prefer_loopback=undecided)
        elif request.rank == 0 and (shortage := raise_hosts_limit(self._port, request.size)):
            with contextlib.closing(StoreClient(None, SharedSocket(self._reach()))) as client:
                Rendezvous(client, request, deadline).refuse(shortage)
        probe = self._reach_rival() if must_host else self._reach()
        with contextlib.ExitStack() as on_failure:
            shared = on_failure.enter_context(contextlib.closing(SharedSocket(probe)))
            if not (must_host or self._is_admitted(shared)):
                return None
            store = self._connect(probe, STORE_PATIENCE if must_host else deadline.remaining)
            if self._launch.has_store:
                on_failure.pop_all()
                return join_store(
                    StoreClient(store, shared, outlives_ranks=True), request, deadline
                )
            client = StoreClient(store, shared, host_rank=0, hosted=True)
            del store  # A traceback must not keep the connection open.
            on_failure.callback(client.close)
            if must_host:
                self._require_meshcore(client)
            if (assignment := self._follow(client, probe)) is None:
                return None
            on_failure.pop_all()
            return client, assignment

    def _is_admitted(self, shared: SharedSocket) -> bool:
        """Asked on the first connection: a host that is short of descriptors may take no second."""
        store, size, deadline = SocketStore(PREFIX, shared), self._request.size, self._deadline
        error = self._ask(lambda: heed_refusal(store, size), deadline.remaining).exception()
        if not isinstance(error, OSError):
            if error:
                raise error
            return True
        obstacle = "it drops connections, as it does when it is out of open files: see ulimit -n"
        self._log_waiting(obstacle)
        deadline.back_off()
        if not deadline.remaining:
            raise self._unreachable(obstacle)
        return False

    def _follow(self, client: StoreClient, probe: socket.socket) -> RankAssignment | None:
        rendezvous, assignment = Rendezvous(client, self._request, self._deadline), None
        try:
            assignment = rendezvous.follow()
        except GenerationOverError:
            pass
        except CommError:
            if rendezvous.posted or not (client.loss and self._deadline.remaining):
                raise
        if assignment is None or assignment.move_to_loopback:
            self._await_end(rendezvous, probe)
        return assignment

    def _await_end(self, rendezvous: Rendezvous, probe: socket.socket) -> None:
        """The probe hears the server close, which a TCPStore would log as an error."""
        with selectors.DefaultSelector() as selector, contextlib.suppress(CommError):
            selector.register(probe, selectors.EVENT_READ)
            while not selector.select(WAIT_SLICE) and not rendezvous.has_successor():
                if not self._deadline.remaining:
                    break
                self._deadline.log_waiting(lambda: f"for the world on port {self._port} to end")
        # The listener may close a moment later. TCPStore recovers from reaching it, but noisily.
        time.sleep(0.05)
        if not self._deadline.remaining:
            raise CommTimeoutError(
                f"rank 0 still runs the previous world on port {self._port} after "
                f"{self._deadline.seconds:g} s. Every rank must shut it down before the next.",
                ranks=[0],
            )

    def _log_waiting(self, obstacle: str) -> None:
        where = f"{self._address}:{self._port}"
        self._deadline.log_waiting(lambda: f"for rank 0's store at {where} ({obstacle})")

    def _dial(self, seconds: float = 10) -> socket.socket:
        # Given as text, even a numeric address makes Python load its IDNA tables.
        numeric = self._ip or self._address == _LOOPBACK
        host: Any = self._address.encode() if numeric else self._address
        probe = socket.create_connection((host, self._port), seconds)
        # Dialling a free port of this host can connect the socket to itself.
        if probe.getsockname() == probe.getpeername():
            probe.close()
            raise ConnectionRefusedError
        return probe

    def _reach(self) -> socket.socket:
        """Wait for the server to listen. TCPStore's own retries are noisy, and ignore Ctrl-C."""
        deadline, obstacle = self._deadline, "no answer"
        while deadline.remaining:
            attempt = self._threads.submit(self._dial)
            while not deadline.wait_for(attempt) and deadline.remaining:
                self._log_waiting(obstacle)
            if attempt.done():
                if not isinstance(error := attempt.exception(), OSError | UnicodeError):
                    return attempt.result()
                self._refuse_without_descriptors(error)
                unknown = isinstance(error, socket.gaierror | UnicodeError)
                obstacle = "the name does not resolve" if unknown else name_error(error)
            self._log_waiting(obstacle)
            deadline.back_off()
        raise self._unreachable(obstacle)

    def _unreachable(self, obstacle: str) -> CommTimeoutError:
        holder = "torchrun's agent" if self._launch.has_store else "rank 0"
        return CommTimeoutError(
            f"rank {self._request.rank} could not reach the store of {holder} at {self._address}:"
            f"{self._port} within {self._deadline.seconds:g} s ({obstacle}).\nCheck that rank 0 "
            "is running, that MASTER_ADDR is its host, and that no firewall blocks MASTER_PORT.",
            ranks=[0],
        )

    def _reach_rival(self) -> socket.socket:
        attempt = self._threads.submit(lambda: self._dial(STORE_PATIENCE))
        if attempt.exception():
            raise self._port_taken()
        return attempt.result()

    def _connect(self, probe: socket.socket, seconds: float) -> Any:
        """Connect a TCPStore to the address that `probe` reached, which needs no second lookup."""
        address, port = probe.getpeername()[:2]
        timeout = timedelta(seconds=self._deadline.seconds)
        store = self._ask(lambda: dist.TCPStore(address, port, timeout=timeout), seconds)
        if (error := store.exception()) is None:
            return store.result()
        self._refuse_without_descriptors(error)
        raise self._port_taken()

    def _ask(self, question: Callable[[], T], seconds: float) -> Future[T]:
        """Returns once whatever has the port has answered, well or badly."""
        answer, patience = self._threads.submit(question), Deadline(max(seconds, STORE_PATIENCE))
        while patience.remaining and not patience.wait_for(answer):
            self._log_waiting("something listens there, but does not answer")
        if not answer.done():
            raise self._port_taken()
        return answer

    def _require_meshcore(self, client: StoreClient) -> None:
        """Rank 0 goes on as a follower only to hear why a meshcore world has its port."""
        patience = Deadline(1.0)
        while not client.call(lambda store: store.check(["1/open"])):
            if not patience.remaining:
                raise self._port_taken()
            time.sleep(0.05)

    def _refuse_without_descriptors(self, error: BaseException) -> None:
        if cure := descriptor_cure(error):
            raise LaunchError(f"rank {self._request.rank} cannot open a socket. {cure}")

    def _port_taken(self) -> LaunchError:
        return LaunchError(
            f"Port {self._port} on rank 0's host is in use by another job or program. "
            "Set MASTER_PORT to a free port on every rank."
        )
