"""`Agreement`: one collective call, whose members compare proposals and share one outcome."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol, TypeVar

from meshcore._control.codec import convert, decode, encode
from meshcore._control.identity import Process, digest, name_with_hosts
from meshcore._control.proposals import Decision, Proposal, decode_proposals, mismatch
from meshcore._control.store import StoreClient, peek, read
from meshcore._util.deadline import Deadline
from meshcore._util.signals import reraise_from_signal_handler
from meshcore._util.threads import finishes
from meshcore._util.wording import name_error, name_ranks
from meshcore.errors import CommError, CommTimeoutError, MeshcoreError

T = TypeVar("T")

#: Makes one offer of all the members', or raises a meshcore error for all. One member runs it.
Combine = Callable[[list[Proposal[T]]], T]

#: Those among some ranks that are proved dead. Only a few members have one.
FindDead = Callable[[Sequence[int]], list[int]]

_LAST_ROUND = "done"
# The store's own timer must not fire while a timeout of ours is being explained.
_STORE_MARGIN = 60.0
# At scale, every member reading who is absent would swamp the store.
_MOST_WHO_LOG = 8


class Explain(Protocol):
    def __call__(self, headline: str, subject: str | None, *, timed_out: bool) -> CommError:
        """Find who holds this rank up. Ranks that name one `subject` share one answer."""


@dataclass(frozen=True)
class Wait:
    what: str
    members: Sequence[int]
    #: The round's key. None while a backend connects.
    round: str | None = None


def first_offer(proposals: list[Proposal[T]]) -> T:
    return proposals[0].offer


def _by_rank(raw: bytes, offer: type[T]) -> list[Proposal[T]]:
    return sorted(decode_proposals(raw, offer), key=lambda proposal: proposal.process.rank)


def run_round(
    store: Any, wait: Wait, own: Proposal[T], combine: Combine[T], seconds: float
) -> bytes:
    """The decision, in four store calls however many members there are."""
    key = wait.round
    store.append(f"{key}/proposals", encode(own))
    if store.add(f"{key}/count", 1) < len(wait.members):
        store.wait([f"{key}/decision"], timedelta(seconds=seconds + _STORE_MARGIN))
        return read(store, f"{key}/decision")
    proposals = _by_rank(read(store, f"{key}/proposals"), type(own.offer))
    try:
        if error := mismatch(proposals, f", in {wait.what}"):
            raise error
        decision = Decision(combine(proposals))
    except MeshcoreError as error:
        decision = Decision.failure(error)
    return bytes(store.compare_set(f"{key}/decision", "", encode(decision)))


class Agreement:
    """With no `client` there is nobody to agree with, as in a simulated world."""

    def __init__(
        self,
        client: StoreClient | None,
        key: str,
        process: Process,
        members: Sequence[int],
        purpose: str,
        timeout: timedelta,
        explain: Explain,
        find_dead: FindDead | None = None,
    ) -> None:
        self.key = key
        self.members = members
        #: Undo steps, which run if the call fails.
        self.rollback = contextlib.ExitStack()
        #: What this member is waiting for now.
        self.wait: Wait | None = None
        self._client = client if len(members) > 1 else None
        self._process = process
        self._purpose = purpose
        self._seconds = timeout.total_seconds()
        self._explain, self._find_dead = explain, find_dead

    def round(
        self,
        name: str,
        offer: T,
        combine: Combine[T] = first_offer,
        *,
        same: dict[str, str] | None = None,
        among: Sequence[int] | None = None,
    ) -> T:
        """Wait for the members, or those `among` them; check `same`; return what `combine` makes.

        An offer is a dataclass or a scalar, of one type on all members.
        """
        own, client = Proposal(self._process, same or {}, offer), self._client
        members = self.members if among is None else among
        if client is None or len(members) == 1:
            return combine([own])
        key = f"{self.key}/{name}" if among is None else f"{self.key}/{name}/{digest(among)}"
        self.wait = wait = Wait(self._purpose, members, key)
        outcome = client.start(lambda store: run_round(store, wait, own, combine, self._seconds))
        try:
            self._await(client, outcome, wait)
            decision = client.result(outcome)
        except BaseException as error:
            # This also ends the round's thread. A decision that came just in time stands.
            decision = self._propose_failure(key, error)
            if not (decision and isinstance(error, MeshcoreError)):
                raise
        self.wait = None
        return convert(decode(decision, Decision[Any]).unwrap(), type(offer))

    def conclude(self, offer: T, combine: Combine[T] = first_offer, **same: str) -> T:
        """The last round, after which every member knows that all have succeeded."""
        return self.round(_LAST_ROUND, offer, combine, same=same)

    def last_proposals(self, offer: type[T]) -> list[Proposal[T]]:
        """By rank, after `conclude`. They are long, so only a few members may ask."""
        assert self._client
        key = f"{self.key}/{_LAST_ROUND}/proposals"
        return _by_rank(self._client.call(lambda store: read(store, key), self._seconds), offer)

    def perform(
        self, what: str, among: Sequence[int], job: Callable[[], T], undo: Callable[[T], object]
    ) -> T:
        """Run a backend's blocking `job`, and stop waiting for it if another member fails."""
        self.wait = wait = Wait(what, among)
        try:
            result = job() if self._client is None else self._watch(self._client, wait, job, undo)
        except MeshcoreError:
            raise
        except (RuntimeError, OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            reraise_from_signal_handler(error)
            headline = f"{what} failed on {name_with_hosts([self._process])} ({name_error(error)})."
            own = CommError(headline, ranks=[self._process.rank])
            # A backend's error here may only be the echo of another member's.
            raise self._blame(headline, own, timed_out=False) from error
        self.wait = None
        self.rollback.callback(undo, result)
        return result

    def absent(self, store: Any, wait: Wait) -> list[int]:
        """Who has not come to the round."""
        posted = decode_proposals(peek(store, f"{wait.round}/proposals"), object)
        return sorted(set(wait.members) - {proposal.process.rank for proposal in posted})

    def abandon(self, cause: BaseException) -> None:
        """Let the other members know, and undo what was done."""
        self.wait = None
        with self.rollback:
            self._propose_failure(f"{self.key}/{_LAST_ROUND}", cause)

    def _watch(
        self, client: StoreClient, wait: Wait, job: Callable[[], T], undo: Callable[[T], object]
    ) -> T:
        outcome = client.threads.submit(job)
        try:
            self._await(client, outcome, wait)
        except BaseException:
            client.abandon_wait()
            outcome.add_done_callback(lambda late: late.exception() or undo(late.result()))
            raise
        return outcome.result()

    def _await(self, client: StoreClient, outcome: Future[Any], wait: Wait) -> None:
        deadline = Deadline(self._seconds)

        def name_awaited() -> str:
            if wait.round is None:
                return f"in {wait.what}"
            absent = client.call(lambda store: self.absent(store, wait), deadline.remaining)
            return f"for {name_ranks(absent)} in {wait.what}"

        while not deadline.wait_for(outcome, client.poll_interval, lambda: client.interruption):
            client.require_uninterrupted()
            if departed := client.departed(deadline.remaining):
                departed = departed.intersection(self.members)
            departed = departed or self._dead(client, wait, deadline.remaining)
            # Members may have left because all is done.
            if not self._concluded(client, deadline.remaining) and departed:
                if finishes(outcome, 0.1):
                    return
                self.wait = Wait(wait.what, sorted(departed))
                raise self._stuck(f"{wait.what} cannot finish.", timed_out=False)
            if not deadline.remaining and not outcome.done():
                raise self._stuck(
                    f"{wait.what} timed out after {self._seconds:g} s.", timed_out=True
                )
            if self._process.rank in wait.members[:_MOST_WHO_LOG]:
                deadline.log_waiting(name_awaited)

    def _dead(self, client: StoreClient, wait: Wait, patience: float) -> set[int]:
        if self._find_dead is None:
            return set()
        absent = wait.round and client.call(lambda store: self.absent(store, wait), patience)
        return set(self._find_dead(absent or wait.members))

    def _stuck(self, headline: str, *, timed_out: bool) -> MeshcoreError:
        assert self.wait
        if self.wait.round is not None:
            return self._explain(headline, self.wait.round, timed_out=timed_out)
        unreachable = CommTimeoutError(
            f"{headline}\n  {name_ranks(self.wait.members)} are alive, but did not all connect.\n"
            "Check that they can reach each other: firewalls, and the network interface."
        )
        return self._blame(headline, unreachable, timed_out=timed_out)

    def _blame(self, headline: str, otherwise: CommError, *, timed_out: bool) -> CommError:
        if self._client is None:
            return otherwise
        found = self._explain(headline, None, timed_out=timed_out)
        self._concluded(self._client)
        return found if found.ranks else otherwise

    def _concluded(self, client: StoreClient, patience: float = 0) -> bool:
        """Whether the last round is decided. If a member has failed it, that error is raised."""
        found = client.call(lambda s: peek(s, f"{self.key}/{_LAST_ROUND}/decision"), patience)
        if found:
            decode(found, Decision[Any]).unwrap()
        return bool(found)

    def _propose_failure(self, key: str, cause: BaseException) -> bytes:
        """Returns the round's decision that stands, or nothing if the store is down."""
        if isinstance(cause, MeshcoreError) and hasattr(cause, "ranks"):
            error = cause
        else:
            who, why = name_with_hosts([self._process]), f"{type(cause).__name__}: {cause}"
            error = CommError(
                f"{who} gave up on {self._purpose}: {why}", ranks=[self._process.rank]
            )
        failure = encode(Decision.failure(error))
        with contextlib.suppress(CommError):
            if self._client is not None:
                return bytes(
                    self._client.call(lambda s: s.compare_set(f"{key}/decision", "", failure))
                )
        return b""


def delete_last_round(store: Any, key: str) -> None:
    """Only once every member has read its decision."""
    for name in ("proposals", "count", "decision"):
        store.delete_key(f"{key}/{_LAST_ROUND}/{name}")
