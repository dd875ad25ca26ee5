"""A rank's way from its call of `shrink` to the outcome."""

import contextlib
from dataclasses import replace

from meshcore._control.codec import decode, encode
from meshcore._control.proposals import Decision
from meshcore._shrink.ballot import GRACE_FOR_CALLS
from meshcore._shrink.forming import confirm_as_excluded
from meshcore._shrink.membership import Membership, shrink_has_begun
from meshcore._shrink.participant import Participant
from meshcore._shrink.questions import Answer, Dismissal, Notice, Question
from meshcore._shrink.roster import Contact, Outcome, Reason, renumbered
from meshcore._shrink.tally import Vote
from meshcore._torch.store_socket import StoreSocket
from meshcore._util.deadline import Deadline
from meshcore._util.signals import reraise_from_signal_handler
from meshcore._util.wording import name_ranks
from meshcore.errors import CommError

# Where reach is one-sided, candidates could take the ballot from one another for ever.
_MOST_ATTEMPTS_EACH = 3


def elect(participant: Participant, vote: Vote) -> Outcome:
    """Find the next roster, and make it this rank's. Raises `CommError` if it is in none."""
    old = participant.membership
    voter = _Voter(old, vote)
    outcome = voter.await_outcome()
    old.interrupt(shrink_has_begun(Notice(old.rank)))
    if old.rank in outcome.excluded_voters:
        confirm_as_excluded(Membership(participant, outcome.successor, -1, []), outcome)
        # Once this rank has ended, those that the ballot could not reach have one less to outvote.
        if old.contacts and (silent := outcome.left_out.get(Reason.SILENT)):
            old.tell(silent, Dismissal(Reason.SILENT, outcome))
    if reason := outcome.reason(old.rank):  # The thread that heard it may not have got this far.
        participant.dismiss(Dismissal(reason, outcome))
    participant.require_no_dismissal()
    rank = outcome.survivors().index(old.rank)
    contacts = voter.contacts(outcome) if outcome.successor.is_candidate(rank) else []
    new = Membership(participant, outcome.successor, rank, contacts)
    new.unconfirmed = outcome
    if rank == 0:
        new.host_world()
    participant.membership = new
    old.close()
    return outcome


class _Voter:
    def __init__(self, membership: Membership, vote: Vote) -> None:
        self._membership, self._vote = membership, vote
        self._deadline = Deadline(vote.seconds)
        self._contacts: list[Contact] = []

    def await_outcome(self) -> Outcome:
        """Raises `CommError` if there is to be no new world."""
        membership = self._membership
        candidates = membership.roster.candidates
        last = membership.attempt + _MOST_ATTEMPTS_EACH * len(candidates)
        while (outcome := membership.outcome) is None:
            membership.participant.require_no_dismissal()
            if (attempt := membership.attempt) >= last:
                ranks = [candidate.rank for candidate in candidates]
                raise CommError(
                    f"The world cannot shrink: none of {name_ranks(ranks)}, which could count the "
                    f"calls, is alive and in reach of rank {membership.rank}. Restart the job.",
                    ranks=ranks,
                )
            try:
                self._vote_in(attempt)
            except OSError as error:
                reraise_from_signal_handler(error)
            membership.move_to(attempt + 1)
        return outcome

    def contacts(self, outcome: Outcome) -> list[Contact]:
        """The new world's, for one of its candidates. Without them it holds no ballot."""
        if known := self._membership.contacts:
            return renumbered(known, outcome.survivors())
        return self._contacts

    def _vote_in(self, attempt: int) -> None:
        membership = self._membership
        if (port := self._port_of(attempt)) is None:
            return
        with contextlib.closing(membership.connect_to_ballot(attempt, port)) as store:
            vote = replace(self._vote, elapsed=self._deadline.elapsed)
            store.set_many([f"vote/{store.add('votes', 1)}"], encode(vote).encode())
            while not store.wait("decision", membership.interval, None):
                dismissed = membership.participant.dismissal
                if dismissed or membership.attempt != attempt or self._port_of(attempt) is None:
                    break
            if raw := store.get_many(["decision"])[0]:
                self._take(decode(raw, Decision[Outcome]), store)

    def _port_of(self, attempt: int) -> int | None:
        """None once that attempt is over, as far as this rank can tell."""
        membership = self._membership
        if self._deadline.elapsed >= GRACE_FOR_CALLS and not membership.interruption:
            membership.interrupt(shrink_has_begun(Notice(membership.rank)))
        question = Question(membership.roster.id, attempt, opens_ballot=True)
        candidate, waited = membership.roster.candidate(attempt), Deadline(self._vote.seconds)
        while True:
            reply = membership.participant.peers.ask(candidate, question, membership.patience)
            if not isinstance(reply, Answer):
                raise ConnectionAbortedError("the candidate is dead or silent")
            membership.learn(reply)
            if reply.current or reply.outcome or not (reply.waiting and waited.remaining):
                return reply.ballot_port if reply.attempt == attempt else None
            waited.back_off()  # It has yet to finish the shrink before this one.

    def _take(self, decision: Decision[Outcome], store: StoreSocket) -> None:
        membership, outcome = self._membership, decision.value
        if outcome:
            membership.decide(outcome)
        with contextlib.suppress(OSError):  # The decision stands.
            if outcome and not (membership.contacts or outcome.reason(membership.rank)):
                rank = outcome.survivors().index(membership.rank)
                if outcome.successor.is_candidate(rank):
                    self._contacts = decode(store.get_many(["contacts"])[0], list[Contact])
            store.add("readers", 1)
        decision.unwrap()
