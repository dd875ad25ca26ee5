"""`Membership`: a rank's place in one roster, and what it knows about that roster's election."""

import copy
import threading
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Protocol

from meshcore._shrink.endpoint import Endpoint, JobAddress
from meshcore._shrink.messages import Answer, Exclusion, Notice, Question
from meshcore._shrink.outcome import Outcome
from meshcore._shrink.peers import Peers
from meshcore._shrink.roster import Contact, Roster
from meshcore._store.client import poll_interval
from meshcore._store.server import StoreServer
from meshcore._util.deadline import Deadline
from meshcore._util.formatting import format_ranks
from meshcore._util.threads import ThreadPool
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommError, LeftOutError

_LONGEST_PAUSE = 0.5


class Calls(Protocol):
    """What a shrink needs to know of a world's calls. Any thread may use it."""

    def is_waiting(self) -> bool: ...

    def interrupt(self, error: CommError) -> None:
        """Make the calls in flight, and all later ones, fail."""


class RankState:
    """What a rank's successive memberships share."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self.peers = endpoint, Peers(endpoint)
        self.threads = ThreadPool("shrink")
        #: The outcome that this rank has adopted for each roster, by the roster's id.
        self.outcomes: dict[str, Outcome] = {}
        #: The port of the last store on this host. A new store keeps it, since users know it.
        self.store_port = endpoint.store_port
        #: Its rank in the last world that the user was given.
        self.rank = endpoint.contact.rank
        #: Once this is set, the rank takes part in no further world.
        self.exclusion: CommError | None = None
        self.is_shrinking = self.is_closed = False

    def check_not_excluded(self) -> None:
        if self.exclusion is not None:
            raise copy.copy(self.exclusion)


class Membership:
    def __init__(
        self, shared: RankState, roster: Roster, rank: int, contacts: list[Contact]
    ) -> None:
        self.shared, self.roster, self.rank = shared, roster, rank
        #: All ranks' contacts. Empty unless this rank is a candidate.
        self.contacts = contacts
        #: The outcome that made this roster, and whether some voter may not have confirmed it.
        self.made_by: Outcome | None = None
        self.is_provisional = False
        #: This rank's number in the roster before. None if it is a newcomer.
        self.previous_rank: int | None = rank
        #: Whether every rank on this host that goes on without this one will warn it. Only the
        #: candidates of the last confirmed roster are known to all of them.
        self.gets_warnings = True
        #: The latest attempt that this rank knows of.
        self.attempt = 0
        #: Whether some rank is known to have called `shrink` or `grow`.
        self.has_election = False
        self.interruption: CommError | None = None
        #: On rank 0: the previous ranks of the voters that have confirmed this roster.
        self.confirmations: set[int] = set()
        #: On rank 0: the new world's store until the world takes it over, and its port.
        self.server: StoreServer | None = None
        self.store_port: int | None = None
        self.answer_timeout = TIMEOUTS.shrink_answer + TIMEOUTS.shrink_answer_per_rank * roster.size
        #: The time between this rank's questions to another rank, during a long wait.
        self.poll_interval = max(_LONGEST_PAUSE, poll_interval(roster.size))
        self._calls: Calls | None = None
        self._lock = threading.Lock()

    @property
    def outcome(self) -> Outcome | None:
        return self.shared.outcomes.get(self.roster.id)

    @property
    def unconfirmed(self) -> Outcome | None:
        return self.made_by if self.is_provisional else None

    @property
    def job_address(self) -> JobAddress:
        return replace(self.shared.endpoint.job, roster=self.roster)

    def pause(self, waited: Deadline) -> None:
        """Sleep between two questions to the one rank that all ranks are asking."""
        seconds = min(0.003 + waited.elapsed / 10, _LONGEST_PAUSE)
        waited.clock.sleep(max(seconds, poll_interval(self.roster.size)))

    def attach(self, calls: Calls) -> None:
        self._calls = calls
        if self.interruption:
            calls.interrupt(self.interruption)

    def is_waiting(self) -> bool:
        calls = self._calls
        return calls is not None and calls.is_waiting()

    def interrupt(self, error: CommError) -> None:
        """The first error is kept, unless this rank is excluded later."""
        self.interruption = self.shared.exclusion or self.interruption or error
        if calls := self._calls:
            self.shared.threads.submit(partial(calls.interrupt, self.interruption))

    def check_interrupted(self) -> None:
        self.shared.check_not_excluded()
        if self.interruption is not None:
            raise copy.copy(self.interruption)

    def note_question(self, question: Question) -> None:
        self.has_election |= question.is_probe or question.vote is not None
        self.advance_to(question.attempt)
        if question.confirmation is not None:
            self.confirmations.add(question.confirmation)
        if question.exclusion and question.exclusion.outcome:
            self.adopt(question.exclusion.outcome)
        elif question.notice:
            self.interrupt(shrink_has_begun(question.notice))

    def note_answer(self, answer: Answer) -> None:
        if answer.outcome:
            self.adopt(answer.outcome)
        elif answer.is_current:
            self.advance_to(answer.attempt)

    def is_confirmed(self) -> bool:
        outcome = self.unconfirmed
        return outcome is None or len(self.confirmations) == outcome.confirmations

    def advance_to(self, attempt: int) -> None:
        with self._lock:
            self.attempt = max(self.attempt, attempt)

    def adopt(self, outcome: Outcome, own_attempt: int | None = None) -> None:
        """A rank adopts only one outcome. Its own counts only if no later attempt has begun."""
        with self._lock:
            if self.outcome or own_attempt not in (None, self.attempt):
                return
            self.shared.outcomes[self.roster.id] = outcome
        if reason := outcome.reason(self.rank):
            self.exclude_self(Exclusion(reason, outcome))

    def exclude_self(self, exclusion: Exclusion) -> None:
        shared = self.shared
        shared.exclusion = shared.exclusion or _as_error(exclusion, shared.rank)
        self.interrupt(shared.exclusion)

    def send_exclusion(self, ranks: Iterable[int], exclusion: Exclusion) -> None:
        contacts = [self.contacts[rank] for rank in ranks]
        question = Question(self.roster.id, exclusion=exclusion)
        self.shared.peers.ask_all(contacts, question, TIMEOUTS.shrink_probe)

    def close(self) -> None:
        self._calls = None
        server, self.server = self.server, None
        if server:
            server.close()


def shrink_has_begun(notice: Notice) -> CommError:
    dead = list(notice.dead)
    lines = [
        f"rank {notice.first_caller} has begun to shrink the world, so its groups were aborted."
    ]
    if dead:
        lines.append(f"  Dead or ended: {format_ranks(dead)}.")
    lines.append("Call shrink() on this rank too, and make new meshes.")
    return CommError("\n".join(lines), ranks=dead)


def _as_error(exclusion: Exclusion, rank: int) -> CommError:
    if exclusion.error:
        return CommError(exclusion.error.message, ranks=exclusion.error.ranks or ())
    assert exclusion.outcome
    size = exclusion.outcome.successor.size
    return LeftOutError(
        f"rank {rank} was left out ({exclusion.reason}): the world has shrunk to {size} rank(s), "
        "and goes on without it. Let this process end.",
        ranks=[rank],
    )
