"""Confirms an outcome, and connects the new world's ranks to their store."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from meshcore._shrink.membership import Membership
from meshcore._shrink.messages import Answer, Question
from meshcore._shrink.outcome import Outcome
from meshcore._shrink.peers import is_gone
from meshcore._store.client import PREFIX, StoreClient, StoreOwner, poll_interval
from meshcore._store.file_limit import raise_own_limit
from meshcore._store.server import open_tcp_store, start_server_on_any_port
from meshcore._store.socket_store import SocketStore
from meshcore._util.deadline import Deadline
from meshcore._util.formatting import format_error, format_ranks
from meshcore._util.signals import reraise_from_signal_handler
from meshcore._util.threads import ThreadPool, wait_for_future
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommError


def confirm(membership: Membership) -> None:
    """Wait until all voters have confirmed the new roster to its rank 0."""
    if not membership.is_provisional:
        return
    # After this time, another election finds out which rank is missing.
    deadline = Deadline(3 * membership.answer_timeout)
    with _as_comm_error():
        for answer in _ask_rank_zero(membership, deadline):
            if answer.is_confirmed:
                break
    membership.is_provisional, membership.gets_warnings = False, True


def confirm_as_excluded(old: Membership, outcome: Outcome) -> None:
    """An excluded rank's vote must count toward only one world, like any other."""
    rank_zero = outcome.successor.candidates[0]
    question = Question(outcome.successor.id, confirmation=old.rank)
    deadline = Deadline(2 * old.answer_timeout)
    while deadline.remaining:
        reply = old.shared.peers.ask(rank_zero, question, old.answer_timeout)
        if is_gone(reply) or (isinstance(reply, Answer) and (reply.is_current or reply.outcome)):
            return
        old.pause(deadline)


def find_store(membership: Membership) -> int:
    """Rank 0 starts the new store, and the other ranks wait for it. Returns its port.

    TCPStore looks up names, so this may take as long as DNS does.
    """
    shared, endpoint = membership.shared, membership.shared.endpoint
    with _as_comm_error():
        if membership.rank == 0:
            raise_own_limit(membership.roster.size)
            address = endpoint.contact.address or None
            server = start_server_on_any_port(address, shared.store_port, endpoint.seconds)
            membership.server = server
            port = membership.store_port = server.port
        else:
            answers = _ask_rank_zero(membership, _store_deadline(membership))
            port = next(answer.store_port for answer in answers if answer.store_port)
    if shared.peers.is_on_this_host(membership.roster.candidates[0]):
        shared.store_port = port
    return port


def join_store(membership: Membership, port: int) -> StoreClient:
    server, membership.server = membership.server, None
    if server:
        client = StoreClient.of_server(server)
    else:
        address = membership.shared.peers.address_of(membership.roster.candidates[0])
        with _as_comm_error(), contextlib.ExitStack() as on_failure:
            connected = socket.create_connection((address, port), membership.answer_timeout)
            socket_store = SocketStore.over(on_failure.enter_context(connected))
            torch_store = _connect_torch_client(membership, connected.getpeername()[0], port)
            client = StoreClient(torch_store, StoreOwner.WORLD, socket_store)
            on_failure.pop_all()
    client.prefix = f"{PREFIX}/shrunk/{membership.roster.id}"
    client.poll_interval = poll_interval(membership.roster.size)
    return client


def final_barrier(client: StoreClient, membership: Membership) -> None:
    """Rank 0 returns last, so that its death afterwards cannot fail another rank's shrink."""
    deadline = Deadline(membership.answer_timeout)
    with contextlib.suppress(CommError):
        returned = client.call(lambda store: store.add("returned", 1))
        while membership.rank == 0 and returned < membership.roster.size and deadline.remaining:
            deadline.clock.sleep(0.001 + deadline.elapsed / 10)
            returned = client.call(lambda store: store.add("returned", 0))


@contextlib.contextmanager
def watching_for_faults(membership: Membership, seconds: float) -> Iterator[None]:
    """Rank 0 watches all other ranks, and they watch rank 0. A fault interrupts this rank."""
    done = threading.Event()
    membership.shared.threads.submit(partial(_watch, membership, seconds, done))
    try:
        yield
    finally:
        done.set()


def _watch(membership: Membership, seconds: float, done: threading.Event) -> None:
    watched = membership.contacts[1:] if membership.rank == 0 else membership.roster.candidates[:1]
    question, peers = Question(membership.roster.id), membership.shared.peers
    timeouts = {contact.rank: max(seconds, membership.answer_timeout) for contact in watched}
    for newcomer in membership.made_by.newcomers if membership.made_by else ():
        timeouts[newcomer.rank] = TIMEOUTS.newcomer_answer
    deadlines = {rank: Deadline(timeout) for rank, timeout in timeouts.items()}
    while not done.wait(membership.poll_interval):
        lost = []
        for rank, reply in peers.ask_all(watched, question, membership.answer_timeout).items():
            if isinstance(reply, Answer) and (reply.is_current or reply.is_waiting):
                deadlines[rank] = Deadline(timeouts[rank])
            elif is_gone(reply) or not deadlines[rank].remaining:
                lost.append(rank)
        if lost and not done.is_set():
            cause = f"{format_ranks(lost)} died or stopped answering while the new world was made."
            membership.interrupt(CommError(cause, ranks=lost))
            return


def _ask_rank_zero(membership: Membership, deadline: Deadline) -> Iterator[Answer]:
    """Send this rank's confirmation again and again, and yield the answers."""
    rank_zero = membership.roster.candidates[0]
    question = Question(membership.roster.id, confirmation=membership.previous_rank)
    while True:
        reply = membership.shared.peers.ask(rank_zero, question, membership.answer_timeout)
        if is_gone(reply):
            raise ConnectionRefusedError("its rank 0 has died")
        if isinstance(reply, Answer):
            if reply.outcome:
                raise ConnectionAbortedError("the other ranks have already shrunk it again")
            yield reply
        _check_deadline(membership, deadline)
        membership.pause(deadline)


def _connect_torch_client(membership: Membership, address: str, port: int) -> Any:
    """torch retries a dead server until its timeout, so each try is short, and on a thread."""
    seconds = membership.answer_timeout + TIMEOUTS.store_call
    deadline = _store_deadline(membership)
    with contextlib.closing(ThreadPool("connect")) as threads:
        while True:
            connecting = threads.submit(lambda: open_tcp_store(address, port, seconds))
            is_done = wait_for_future(
                connecting, deadline.remaining, lambda: membership.interruption
            )
            if is_done and not isinstance(connecting.exception(), dist.DistError):
                break
            _check_deadline(membership, deadline)
            deadline.back_off()
    store = connecting.result()
    store.set_timeout(timedelta(seconds=membership.shared.endpoint.seconds))
    return store


def _store_deadline(membership: Membership) -> Deadline:
    """It can be long, because `watching_for_faults` notices if rank 0 dies or freezes."""
    return Deadline(max(membership.shared.endpoint.seconds, 3 * membership.answer_timeout))


def _check_deadline(membership: Membership, deadline: Deadline) -> None:
    membership.check_interrupted()
    if not deadline.remaining:
        raise TimeoutError(f"its ranks did not meet within {deadline.seconds:g} s")


@contextlib.contextmanager
def _as_comm_error() -> Iterator[None]:
    try:
        yield
    except CommError:
        raise
    except (OSError, dist.DistError) as error:
        reraise_from_signal_handler(error)
        raise CommError(f"The new world could not be made ({format_error(error)}).") from error
