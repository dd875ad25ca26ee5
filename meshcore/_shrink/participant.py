"""`Participant`: what a rank keeps from one world to the next, and its answers to the others."""

import copy
from dataclasses import dataclass

from meshcore._control.agreement import Agreement
from meshcore._control.file_limit import raise_own_limit
from meshcore._control.identity import Process
from meshcore._control.proposals import Proposal
from meshcore._control.server import HostedStore, host_successor
from meshcore._control.store import StoreClient
from meshcore._shrink.ballot import Ballot
from meshcore._shrink.listener import Listener, Peers
from meshcore._shrink.membership import Membership
from meshcore._shrink.questions import Answer, Dismissal, Question
from meshcore._shrink.roster import Contact, Outcome, Roster
from meshcore._util.threads import ThreadPool
from meshcore._util.wording import name_error
from meshcore.errors import CommError, LeftOutError

# For a ballot to tell its decision.
_TIME_TO_CLOSE = 5.0


@dataclass(frozen=True)
class _Enrolment:
    """A rank offers its address and gets the roster. One obstacle rules a shrink out for all."""

    address: str = ""
    port: int = 0
    roster: Roster | None = None
    obstacle: str | None = None


class Participant:
    def __init__(
        self, listener: Listener, roster: Roster, contacts: list[Contact], seconds: float
    ) -> None:
        process = listener.contact.process
        #: The world's timeout.
        self.seconds = seconds
        self.peers = Peers(roster.id, listener.store_host, process.host_id)
        self.membership = Membership(self, roster, process.rank, contacts)
        #: How each earlier roster ended, by its id.
        self.outcomes: dict[str, Outcome] = {}
        #: The port that a store on this host has had. Users know it.
        self.usual_port: int | None = None
        #: The address of the job's first store, if a launcher keeps that up.
        self.launchers_store: tuple[str, int] | None = None
        #: In the last world that the user has had.
        self.rank = process.rank
        #: Once it is set, this rank takes part in no further world.
        self.dismissal: CommError | None = None
        self.shrinking = self.closed = False
        self.threads = ThreadPool("shrink")
        self._listener = listener
        listener.serve(roster.id, self._answer)

    def host_store(self, size: int) -> HostedStore:
        raise_own_limit(size)
        return host_successor(self._listener.address, self.usual_port, self.seconds)

    def note_store(self, port: int) -> None:
        """It is the present world's, and in its rank 0."""
        if self.membership.roster.candidates[0].process.host_id == self.peers.host_id:
            self.usual_port = port

    def dismiss(self, dismissal: Dismissal) -> None:
        self.dismissal = self.dismissal or _as_error(dismissal, self.rank)
        self.membership.interrupt(self.dismissal)

    def require_no_dismissal(self) -> None:
        if self.dismissal is not None:
            raise copy.copy(self.dismissal)

    def close(self) -> None:
        """To the others, this rank is dead from now on."""
        self.closed = True
        self.threads.close(_TIME_TO_CLOSE)
        self._listener.close()
        self.membership.close()

    def _answer(self, question: Question) -> Answer:
        membership = self.membership
        current = question.roster == membership.roster.id
        waiting = self.shrinking or (current and membership.is_waiting())  # A notice ends that.
        if current:
            membership.hear(question)
        # A rank that was frozen may be a roster behind, or have decided one that nobody confirmed.
        past = not current and question.roster in self.outcomes and not membership.unconfirmed
        if question.dismissal and not past:
            self.dismiss(question.dismissal)
        if not current:
            return Answer(False, waiting, self.outcomes.get(question.roster))
        ballot = self._ballot(membership) if question.opens_ballot else None
        ports = ballot.port if ballot else None, membership.world_port
        return Answer(True, waiting, membership.outcome, membership.attempt, *ports)

    def _ballot(self, membership: Membership) -> Ballot | None:
        """That of the latest attempt, if it is this rank's to hold and is not over."""
        attempt, ballot = membership.attempt, membership.ballot
        if ballot and ballot.attempt == attempt:
            return None if ballot.ended.is_set() else ballot
        holds = membership.contacts and membership.roster.candidate(attempt).rank == membership.rank
        if not holds or membership.outcome or self.closed:
            return None
        try:
            ballot = Ballot(membership, attempt, self.host_store(membership.roster.size))
        except (OSError, RuntimeError):  # As when it is out of descriptors. The next may do.
            return None
        membership.ballot = ballot
        self.threads.submit(ballot.run)
        return ballot


def _as_error(dismissal: Dismissal, rank: int) -> CommError:
    if dismissal.refusal:
        return CommError(dismissal.refusal.message, ranks=dismissal.refusal.ranks or ())
    assert dismissal.outcome
    size = dismissal.outcome.successor.size
    return LeftOutError(
        f"rank {rank} was left out ({dismissal.reason}): the world has shrunk to {size} rank(s), "
        "and goes on without it. Let this process end.",
        ranks=[rank],
    )


def enrol(
    agreement: Agreement, client: StoreClient, process: Process, seconds: float, *, one_host: bool
) -> Participant | str:
    """Collective over a new world. Returns the reason, if that world could not shrink."""
    try:
        listener = Listener(client.address and client.address[0], process, one_host=one_host)
    except OSError as error:
        obstacle = f"{process} has no port for the others ({name_error(error)})"
        return str(agreement.conclude(_Enrolment(obstacle=obstacle), _make_roster).obstacle)
    agreement.rollback.callback(listener.close)
    own = _Enrolment(listener.contact.address, listener.contact.port)
    enrolled = agreement.conclude(own, _make_roster)
    if enrolled.roster is None:
        listener.close()
        return str(enrolled.obstacle)
    is_candidate = enrolled.roster.is_candidate(process.rank)
    contacts = _contacts(agreement.last_proposals(_Enrolment)) if is_candidate else []
    participant = Participant(listener, enrolled.roster, contacts, seconds)
    if client.address and client.host_rank == 0:
        participant.note_store(client.address[1])
    participant.launchers_store = client.address if client.outlives_ranks else None
    return participant


def _contacts(proposals: list[Proposal[_Enrolment]]) -> list[Contact]:
    return [Contact(p.process, p.offer.address, p.offer.port) for p in proposals]


def _make_roster(proposals: list[Proposal[_Enrolment]]) -> _Enrolment:
    refusal = next((proposal.offer for proposal in proposals if proposal.offer.obstacle), None)
    return refusal or _Enrolment(roster=Roster.of(_contacts(proposals)))
