"""`Membership`: one rank's place in one roster, and what it knows of that roster's end."""

import copy
import random
import socket
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

from meshcore._control.server import HostedStore
from meshcore._control.store import PREFIX, poll_interval
from meshcore._shrink.ballot import ANSWER_TIME, Ballot
from meshcore._shrink.questions import Absence, Answer, Dismissal, Notice, Question
from meshcore._shrink.roster import Contact, Outcome, Roster
from meshcore._torch.store_socket import StoreSocket
from meshcore._util.wording import name_ranks
from meshcore.errors import CommError

if TYPE_CHECKING:
    from meshcore._shrink.participant import Participant

# A candidate that is silent for longer is passed over.
_PATIENCE, _PATIENCE_PER_RANK = 2.0, 0.001
_MOST_SAMPLED = 32


class Calls(Protocol):
    """A world's calls, as far as a shrink knows them. Any thread may use it."""

    def is_waiting(self) -> bool: ...

    def interrupt(self, error: CommError) -> None:
        """Make those in flight, and all later ones, fail."""


class Membership:
    def __init__(
        self, participant: "Participant", roster: Roster, rank: int, contacts: list[Contact]
    ) -> None:
        self.participant, self.roster, self.rank = participant, roster, rank
        #: All ranks', on a candidate.
        self.contacts = contacts
        #: The outcome that led here, until all have confirmed it.
        self.unconfirmed: Outcome | None = None
        #: The latest that this rank has heard of.
        self.attempt = 0
        self.ballot: Ballot | None = None
        self.interruption: CommError | None = None
        #: On rank 0 of a world that came of a shrink. The world takes the store over.
        self.world_store: HostedStore | None = None
        self.world_port: int | None = None
        #: Seconds: for an answer, and between one rank's questions to the same other rank.
        self.patience = _PATIENCE + _PATIENCE_PER_RANK * roster.size
        self.interval = max(0.5, poll_interval(roster.size))
        self._calls: Calls | None = None
        self._lock = threading.Lock()

    @property
    def outcome(self) -> Outcome | None:
        return self.participant.outcomes.get(self.roster.id)

    @property
    def world_prefix(self) -> str:
        return f"{PREFIX}/shrunk/{self.roster.id}"

    def host_world(self) -> None:
        self.world_store = self.participant.host_store(self.roster.size)
        self.world_port = self.world_store.port

    def attach(self, calls: Calls) -> None:
        self._calls = calls
        if self.interruption:
            calls.interrupt(self.interruption)

    def is_waiting(self) -> bool:
        calls = self._calls
        return bool(calls and calls.is_waiting())

    def interrupt(self, error: CommError) -> None:
        """The first error stands, unless this rank is then dismissed."""
        self.interruption = self.participant.dismissal or self.interruption or error
        if calls := self._calls:
            self.participant.threads.submit(partial(calls.interrupt, self.interruption))

    def require_uninterrupted(self) -> None:
        if self.interruption is not None:
            raise copy.copy(self.interruption)

    def hear(self, question: Question) -> None:
        self.move_to(question.attempt)
        if question.dismissal and question.dismissal.outcome:
            self.decide(question.dismissal.outcome)
        elif question.notice:
            self.interrupt(shrink_has_begun(question.notice))

    def learn(self, answer: Answer) -> None:
        if answer.outcome:
            self.decide(answer.outcome)
        elif answer.current:
            self.move_to(answer.attempt)

    def move_to(self, attempt: int) -> None:
        with self._lock:
            self.attempt = max(self.attempt, attempt)

    def decide(self, outcome: Outcome, attempt: int | None = None) -> None:
        """The first outcome stands. That of this rank's own `attempt` counts if none is later."""
        with self._lock:
            if self.outcome or attempt not in (None, self.attempt):
                return
            self.participant.outcomes[self.roster.id] = outcome
        if reason := outcome.reason(self.rank):
            self.participant.dismiss(Dismissal(reason, outcome))

    def tell(self, ranks: Iterable[int], dismissal: Dismissal) -> None:
        """A frozen rank that woke after the job's end would else find all dead, and go on alone."""
        contacts = [self.contacts[rank] for rank in ranks]
        question = Question(self.roster.id, dismissal=dismissal)
        self.participant.peers.ask_all(contacts, question, ANSWER_TIME)

    def find_dead(self, ranks: Sequence[int]) -> list[int]:
        """Only a candidate can tell. Among many ranks, it looks at a few."""
        sample = random.Random().sample(ranks, min(len(ranks), _MOST_SAMPLED))
        contacts = [self.contacts[rank] for rank in sample]
        replies = self.participant.peers.ask_all(contacts, Question(self.roster.id), ANSWER_TIME)
        return [rank for rank, reply in replies.items() if reply is Absence.DEAD]

    def connect(self, host: Contact, port: int) -> socket.socket:
        address = self.participant.peers.address_of(host), port
        return socket.create_connection(address, self.patience)

    def connect_to_ballot(self, attempt: int, port: int) -> StoreSocket:
        connected = self.connect(self.roster.candidate(attempt), port)
        return StoreSocket(connected, f"{PREFIX}/ballot/{self.roster.id}/{attempt}")

    def close(self) -> None:
        self._calls = self.ballot = None
        store, self.world_store = self.world_store, None
        if store:
            store.close()


def shrink_has_begun(notice: Notice) -> CommError:
    dead = list(notice.dead)
    return CommError(
        f"rank {notice.first_caller} has begun to shrink the world, so its groups were aborted."
        + f"\n  Dead or ended: {name_ranks(dead)}." * bool(dead)
        + "\nCall shrink() on this rank too, and make new meshes.",
        ranks=dead,
    )
