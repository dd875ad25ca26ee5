"""From an outcome to a store that all of the new world's ranks have joined."""

import contextlib
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from meshcore._control.shared_socket import SharedSocket
from meshcore._control.store import STORE_PATIENCE, StoreClient, poll_interval
from meshcore._shrink.membership import Membership
from meshcore._shrink.questions import Absence, Answer, Question
from meshcore._shrink.roster import Outcome
from meshcore._torch.name_lookups import stop_name_lookups
from meshcore._torch.store_socket import StoreSocket
from meshcore._util.deadline import Deadline
from meshcore._util.signals import reraise_from_signal_handler
from meshcore._util.threads import WAIT_SLICE, ThreadPool, finishes
from meshcore._util.wording import name_error, name_ranks
from meshcore.errors import CommError


def confirm(membership: Membership, outcome: Outcome) -> int:
    """Wait until all who voted for the new world have said so on its store. Returns its port."""
    deadline = Deadline(3 * membership.patience)  # After that, the next ballot finds out why not.
    with _as_comm_error():
        port = _find_store(membership, deadline)
        with contextlib.closing(_confirmed_on(membership, outcome, port)) as store:
            while not store.wait("confirmed", WAIT_SLICE, None):
                _require_hope(membership, deadline)
    membership.unconfirmed = None
    membership.participant.note_store(port)
    return port


def confirm_as_excluded(successor: Membership, outcome: Outcome) -> None:
    """An excluded rank's vote must count toward one world only, like any other."""
    with contextlib.suppress(CommError), _as_comm_error():
        port = _find_store(successor, Deadline(2 * successor.patience))
        _confirmed_on(successor, outcome, port).close()


def join_store(membership: Membership, port: int) -> StoreClient:
    client: StoreClient | None
    client, membership.world_store = membership.world_store, None
    if client is None:
        with _as_comm_error(), contextlib.ExitStack() as on_failure:
            connected = membership.connect(membership.roster.candidates[0], port)
            shared = on_failure.enter_context(contextlib.closing(SharedSocket(connected)))
            store = _connect_torchs_client(membership, connected.getpeername()[0], port)
            client = StoreClient(store, shared, host_rank=0, hosted=True)
            on_failure.pop_all()
    client.prefix = membership.world_prefix
    client.poll_interval = poll_interval(membership.roster.size)
    return client


def see_off(client: StoreClient, membership: Membership) -> None:
    """The store's host returns last, so that its death after that cannot undo another's shrink."""
    deadline = Deadline(membership.patience)
    with contextlib.suppress(CommError):
        done = client.call(lambda store: store.add("returned", 1))
        while membership.rank == 0 and done < membership.roster.size and deadline.remaining:
            time.sleep(0.001 + deadline.elapsed / 10)
            done = client.call(lambda store: store.add("returned", 0))


@contextlib.contextmanager
def watching_for_faults(membership: Membership, seconds: float) -> Iterator[None]:
    """Meanwhile rank 0 watches all, and all watch it. A fault interrupts this rank."""
    done = threading.Event()
    membership.participant.threads.submit(partial(_watch, membership, seconds, done))
    try:
        yield
    finally:
        done.set()


def _watch(membership: Membership, seconds: float, done: threading.Event) -> None:
    watched = membership.roster.candidates[:1] if membership.rank else membership.contacts[1:]
    question, longest = Question(membership.roster.id), max(seconds, membership.patience)
    heard = dict.fromkeys((contact.rank for contact in watched), time.monotonic())
    while not done.wait(membership.interval):
        replies = membership.participant.peers.ask_all(watched, question, membership.patience)
        now = time.monotonic()
        heard |= {r: now for r, reply in replies.items() if _takes_part(reply)}
        lost = [r for r in replies if replies[r] is Absence.DEAD or now - heard[r] > longest]
        if lost and not done.is_set():
            cause = f"{name_ranks(lost)} died or fell silent while the new world was being made."
            membership.interrupt(CommError(cause, ranks=lost))
            return


def _takes_part(reply: Answer | Absence) -> bool:
    return isinstance(reply, Answer) and (reply.current or reply.waiting)


def _find_store(membership: Membership, deadline: Deadline) -> int:
    host, question = membership.roster.candidates[0], Question(membership.roster.id)
    while True:
        reply = membership.participant.peers.ask(host, question, membership.patience)
        if reply is Absence.DEAD:
            raise ConnectionRefusedError("its host has died")
        if isinstance(reply, Answer) and reply.outcome:
            raise ConnectionAbortedError("the others have gone on from it")
        if isinstance(reply, Answer) and reply.world_port:
            return reply.world_port
        _require_hope(membership, deadline)
        deadline.back_off()


def _confirmed_on(membership: Membership, outcome: Outcome, port: int) -> StoreSocket:
    connected = membership.connect(membership.roster.candidates[0], port)
    with contextlib.ExitStack() as on_failure:
        store = StoreSocket(on_failure.enter_context(connected), membership.world_prefix)
        if store.add("confirmations", 1) == outcome.confirmations:
            store.add("confirmed", 1)
        on_failure.pop_all()
    return store


def _connect_torchs_client(membership: Membership, address: str, port: int) -> Any:
    """On a thread: it goes on trying a server that has died."""
    stop_name_lookups()
    seconds = membership.patience + STORE_PATIENCE
    timeout = timedelta(seconds=seconds)
    with contextlib.closing(ThreadPool("dial")) as threads:
        connecting = threads.submit(lambda: dist.TCPStore(address, port, timeout=timeout))
        if not finishes(connecting, seconds, lambda: membership.interruption):
            membership.require_uninterrupted()
            raise TimeoutError("it does not answer")
    store = connecting.result()
    store.set_timeout(timedelta(seconds=membership.participant.seconds))
    return store


def _require_hope(membership: Membership, deadline: Deadline) -> None:
    membership.require_uninterrupted()
    if not deadline.remaining:
        raise TimeoutError(f"not all ranks came within {deadline.seconds:g} s")


@contextlib.contextmanager
def _as_comm_error() -> Iterator[None]:
    try:
        yield
    except CommError:
        raise
    except (OSError, dist.DistError) as error:
        reraise_from_signal_handler(error)
        raise CommError(f"The new world's store failed ({name_error(error)}).") from error
