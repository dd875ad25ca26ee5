"""`Agreement`: one collective call, whose members compare proposals and share one outcome."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Protocol, TypeVar

from meshcore._store.client import StoreClient
from meshcore._store.codec import convert, decode, encode
from meshcore._store.identity import Process, digest, format_ranks_with_hosts
from meshcore._store.interface import Store
from meshcore._store.proposals import Decision, Proposal, decode_proposals, mismatch
from meshcore._util.deadline import MAX_RANKS_THAT_LOG, Deadline
from meshcore._util.formatting import format_error, format_ranks
from meshcore._util.signals import reraise_from_signal_handler
from meshcore._util.threads import wait_for_future
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommError, CommTimeoutError, MeshcoreError

T = TypeVar("T")
#: Merges all members' offers into one, or raises a meshcore error for all. One member runs it.
Combine = Callable[[list[Proposal[T]]], T]
#: Returns those of the given ranks that this process can prove dead.
FindDead = Callable[[Sequence[int]], list[int]]

_LAST_ROUND = "done"
_ROUND_KEYS = ("proposals", "count", "decision")


class Explain(Protocol):
    def __call__(self, headline: str, subject: str | None, *, timed_out: bool) -> CommError:
        """Find the ranks that hold this one up. Callers with one `subject` share one answer."""


@dataclass
class Series:
    """The agreements of one set of members. All make them in one order, so a count names each."""

    key: str
    count: int = 0
    #: The rounds that this rank has decided, and whose keys it has yet to delete.
    decided: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Wait:
    what: str
    members: Sequence[int]
    #: The round's key. None while a backend connects.
    round: str | None = None


def first_offer(proposals: list[Proposal[T]]) -> T:
    return proposals[0].offer


def run_round(
    store: Store, wait: Wait, own: Proposal[T], combine: Combine[T], seconds: float
) -> tuple[bytes, bool]:
    """Return the decision, and whether this rank made it, as the last to arrive does.

    This takes four store calls, however many members there are.
    """
    key = wait.round
    store.append(f"{key}/proposals", encode(own))
    if store.add(f"{key}/count", 1) < len(wait.members):
        return store.wait_and_get(f"{key}/decision", seconds + TIMEOUTS.store_wait_margin), False
    proposals = decode_proposals(store.get(f"{key}/proposals"), type(own.offer))
    proposals.sort(key=lambda proposal: proposal.process.rank)
    try:
        if error := mismatch(proposals, f", in {wait.what}"):
            raise error
        decision = Decision(combine(proposals))
    except MeshcoreError as error:
        decision = Decision.failure(error)
    return store.set_once(f"{key}/decision", encode(decision)), True


class Agreement:
    """The next of a `Series`. With no `client` there are no peers, as in a simulated world."""

    def __init__(
        self,
        client: StoreClient | None,
        series: Series,
        process: Process,
        members: Sequence[int],
        purpose: str,
        timeout: timedelta,
        explain: Explain,
        find_dead: FindDead | None = None,
    ) -> None:
        series.count += 1
        self.key, self.members = f"{series.key}/{series.count}", members
        #: Steps that undo the call. They run if it fails.
        self.rollback = contextlib.ExitStack()
        #: What this member is waiting for now.
        self.wait: Wait | None = None
        self._client = client if len(self.members) > 1 else None
        self._series, self._process, self._purpose = series, process, purpose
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
        """Wait for the members, or those `among` them, check `same`, and return `combine`'s result.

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
            decision, is_decider = client.result(outcome)
        except BaseException as error:
            # This also ends the round's thread. A decision that came just in time still counts.
            decision, is_decider = self._propose_failure(key, error), False
            if not (decision and isinstance(error, MeshcoreError)):
                raise
        self.wait = None
        result = convert(decode(decision, Decision[Any]).unwrap(), type(offer))
        if among is None:
            self._delete_earlier_rounds(client)
        if is_decider:
            self._series.decided.append(key)
        return result

    def conclude(self, offer: T, combine: Combine[T] = first_offer, **same: str) -> T:
        """The last round, after which every member knows that all have succeeded."""
        return self.round(_LAST_ROUND, offer, combine, same=same)

    def perform(
        self, what: str, among: Sequence[int], job: Callable[[], T], undo: Callable[[T], object]
    ) -> T:
        """Run a backend's blocking `job`, and stop waiting for it if another member fails."""
        self.wait = wait = Wait(what, among)
        try:
            result = self._run_on_thread(self._client, wait, job, undo) if self._client else job()
        except MeshcoreError:
            raise
        except (RuntimeError, OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            reraise_from_signal_handler(error)
            who = format_ranks_with_hosts([self._process])
            headline = f"{what} failed on {who} ({format_error(error)})."
            own = CommError(headline, ranks=[self._process.rank])
            # The backend's error may only follow from another member's.
            raise self._blame(headline, own, timed_out=False) from error
        self.wait = None
        self.rollback.callback(undo, result)
        return result

    def absent(self, store: Store, wait: Wait) -> list[int]:
        """The members that have not come to the round."""
        posted = decode_proposals(store.get_if_set(f"{wait.round}/proposals"), object)
        return sorted(set(wait.members) - {proposal.process.rank for proposal in posted})

    def abandon(self, cause: BaseException) -> None:
        """Tell the other members that the call has failed, and undo it."""
        self.wait = None
        with self.rollback:
            self._propose_failure(f"{self.key}/{_LAST_ROUND}", cause)

    def _delete_earlier_rounds(self, client: StoreClient) -> None:
        """All members have come to this round, so none still reads an earlier one."""
        keys = [f"{key}/{name}" for key in self._series.decided for name in _ROUND_KEYS]
        self._series.decided.clear()
        if keys:
            client.call_in_background(lambda store: store.delete(keys))

    def _run_on_thread(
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

        def describe_wait() -> str:
            if wait.round is None:
                return f"in {wait.what}"
            absent = client.call(lambda store: self.absent(store, wait), deadline.remaining)
            return f"for {format_ranks(absent)} in {wait.what}"

        while not deadline.wait_for(outcome, client.poll_interval, lambda: client.interruption):
            client.check_interrupted()
            gone = self._find_gone(client, wait, deadline.remaining)
            # Members may have left because the call is complete.
            if not self._is_concluded(client, deadline.remaining) and gone:
                if wait_for_future(outcome, 0.1):
                    return
                self.wait = Wait(wait.what, sorted(gone))
                raise self._stuck_error(f"{wait.what} cannot finish.", timed_out=False)
            if not deadline.remaining and not outcome.done():
                headline = f"{wait.what} timed out after {self._seconds:g} s."
                raise self._stuck_error(headline, timed_out=True)
            if self._process.rank in wait.members[:MAX_RANKS_THAT_LOG]:
                deadline.log_waiting(describe_wait)

    def _find_gone(self, client: StoreClient, wait: Wait, timeout: float) -> set[int]:
        """The members that have closed their world, or else those that are proved dead."""
        departed = client.departed(timeout)
        gone = departed.intersection(self.members) if departed else departed
        if gone or self._find_dead is None:
            return gone
        absent = client.call(lambda store: self.absent(store, wait), timeout) if wait.round else []
        return set(self._find_dead(absent or wait.members))

    def _stuck_error(self, headline: str, *, timed_out: bool) -> MeshcoreError:
        assert self.wait
        if self.wait.round is not None:
            return self._explain(headline, self.wait.round, timed_out=timed_out)
        unreachable = CommTimeoutError(
            f"{headline}\n  {format_ranks(self.wait.members)} are alive, but did not all connect.\n"
            "Check that they can reach each other: firewalls, and the network interface."
        )
        return self._blame(headline, unreachable, timed_out=timed_out)

    def _blame(self, headline: str, otherwise: CommError, *, timed_out: bool) -> CommError:
        if self._client is None:
            return otherwise
        found = self._explain(headline, None, timed_out=timed_out)
        self._is_concluded(self._client)  # Another member's error takes precedence.
        return found if found.ranks else otherwise

    def _is_concluded(self, client: StoreClient, timeout: float = 0) -> bool:
        """Whether the last round is decided. If a member has failed it, this raises that error."""
        key = f"{self.key}/{_LAST_ROUND}/decision"
        found = client.call(lambda store: store.get_if_set(key), timeout)
        if found:
            decode(found, Decision[Any]).unwrap()
        return bool(found)

    def _propose_failure(self, key: str, cause: BaseException) -> bytes:
        """Returns the round's first decision, or nothing if the store is down."""
        if isinstance(cause, MeshcoreError) and hasattr(cause, "ranks"):
            error = cause
        else:
            who = format_ranks_with_hosts([self._process])
            message = f"{who} gave up on {self._purpose}: {type(cause).__name__}: {cause}"
            error = CommError(message, ranks=[self._process.rank])
        failure = encode(Decision.failure(error))
        if self._client is not None:
            with contextlib.suppress(CommError):
                return self._client.call(lambda s: s.set_once(f"{key}/decision", failure))
        return b""
