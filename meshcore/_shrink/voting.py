"""A rank's part in an election, from its call of `shrink` to the outcome."""

from dataclasses import replace

from meshcore._shrink.forming import confirm_as_excluded
from meshcore._shrink.membership import Membership, shrink_has_begun
from meshcore._shrink.messages import Answer, Exclusion, Notice, Question, Vote
from meshcore._shrink.outcome import Outcome, Reason
from meshcore._shrink.participant import Participant
from meshcore._shrink.roster import Contact
from meshcore._util.deadline import REAL_CLOCK, Clock, Deadline
from meshcore._util.formatting import format_error, format_ranks
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommError

# If connections work in one direction only, candidates could supersede each other for ever.
_MAX_ATTEMPTS_PER_CANDIDATE = 3


def elect(participant: Participant, vote: Vote) -> Outcome:
    """Move this rank to the next roster. Raises `CommError` if it is left out or there is none."""
    old, shared = participant.membership, participant.shared
    voter = _Voter(old, vote)
    outcome = voter.await_outcome()
    old.interrupt(shrink_has_begun(Notice(old.rank)))
    reason = outcome.reason(old.rank)
    if reason is None or old.rank in outcome.excluded_voters:
        _warn_left_out(old, outcome)
    if old.rank in outcome.excluded_voters:
        confirm_as_excluded(old, outcome)
        # This rank may reach some that the coordinator could not.
        silent = outcome.left_out.get(Reason.SILENT)
        if old.contacts and silent:
            old.send_exclusion(silent, Exclusion(Reason.SILENT, outcome))
    if reason:  # The thread that adopted the outcome may not have done this yet.
        old.exclude_self(Exclusion(reason, outcome))
    shared.check_not_excluded()
    rank = outcome.previous_ranks().index(old.rank)
    contacts = voter.new_contacts(outcome) if outcome.successor.is_candidate(rank) else []
    new = Membership(shared, outcome.successor, rank, contacts)
    new.made_by, new.is_provisional, new.previous_rank = outcome, True, old.rank
    new.gets_warnings = old.gets_warnings and old.roster.is_candidate(old.rank)
    participant.membership = new
    old.close()
    return outcome


def _warn_left_out(membership: Membership, outcome: Outcome) -> None:
    """A rank must do this before it confirms. Only candidates decide, so only they are warned."""
    left_out = [each for each in membership.roster.candidates if outcome.reason(each.rank)]
    try:
        membership.shared.endpoint.local_socket.warn(left_out)
    except OSError as error:
        raise CommError(
            f"rank {membership.rank} cannot go on, since it could not warn the ranks on its host "
            f"that were left out ({format_error(error)}). Restart the job.",
            ranks=[membership.rank],
        ) from error


class _Voter:
    def __init__(self, membership: Membership, vote: Vote, clock: Clock = REAL_CLOCK) -> None:
        self._membership, self._vote = membership, vote
        self._deadline = Deadline(vote.seconds, clock)
        self._received_contacts: list[Contact] = []

    def await_outcome(self) -> Outcome:
        """Raises `CommError` if there will be no new world."""
        membership = self._membership
        candidates = [candidate.rank for candidate in membership.roster.candidates]
        last_attempt = membership.attempt + _MAX_ATTEMPTS_PER_CANDIDATE * len(candidates)
        while membership.outcome is None:
            membership.shared.check_not_excluded()
            attempt = membership.attempt
            if attempt >= last_attempt:
                raise CommError(
                    f"The world cannot shrink: no coordinator ({format_ranks(candidates)}) is "
                    f"reachable from rank {membership.rank}. Restart the job.",
                    ranks=candidates,
                )
            self._vote_in(attempt)
            membership.advance_to(attempt + 1)
        return membership.outcome

    def new_contacts(self, outcome: Outcome) -> list[Contact]:
        """For a candidate of the new world. If it did not get them, it will not coordinate."""
        if self._membership.contacts:
            return outcome.contacts(self._membership.contacts)
        return self._received_contacts

    def _vote_in(self, attempt: int) -> None:
        """Returns when there is an outcome, or when the attempt is over."""
        membership = self._membership
        waited = Deadline(self._vote.seconds, self._deadline.clock)
        while answer := self._send_vote(attempt):
            self._take(answer)
            if membership.outcome or membership.shared.exclusion or membership.attempt != attempt:
                return
            # The coordinator may have yet to finish the shrink before this one.
            is_behind = not answer.is_current and answer.is_waiting and waited.remaining
            if not (answer.is_counting or is_behind):
                return
            membership.pause(waited)

    def _send_vote(self, attempt: int) -> Answer | None:
        membership, elapsed = self._membership, self._deadline.elapsed
        if elapsed >= TIMEOUTS.shrink_grace and not membership.interruption:
            membership.interrupt(shrink_has_begun(Notice(membership.rank)))
        question = Question(membership.roster.id, attempt, replace(self._vote, elapsed=elapsed))
        coordinator = membership.roster.coordinator(attempt)
        reply = membership.shared.peers.ask(coordinator, question, membership.answer_timeout)
        return reply if isinstance(reply, Answer) else None

    def _take(self, answer: Answer) -> None:
        self._membership.note_answer(answer)
        if answer.outcome is None and answer.error:
            raise answer.error.rebuild()
        if answer.outcome == self._membership.outcome:
            self._received_contacts = list(answer.contacts)
