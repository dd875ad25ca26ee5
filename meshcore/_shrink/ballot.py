"""`Ballot`: one attempt's coordinator, which counts the votes and probes the missing ranks."""

import contextlib
import queue
from collections.abc import Iterable
from dataclasses import replace

from meshcore._shrink.membership import Membership
from meshcore._shrink.messages import Answer, Exclusion, Notice, Question, Vote
from meshcore._shrink.outcome import Reason
from meshcore._shrink.peers import Reply
from meshcore._shrink.tally import Tally
from meshcore._store.identity import RankSet
from meshcore._store.liveness import Liveness
from meshcore._store.proposals import ErrorRecord
from meshcore._util.deadline import REAL_CLOCK, Clock, Deadline
from meshcore._util.formatting import format_ranks
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommError

# Each probe of a frozen rank stays in its listener's backlog, which must not fill up.
_MAX_PROBE_INTERVAL = 10.0


class Ballot:
    """`answer` runs on the listener's thread, and `run` on a thread of its own."""

    def __init__(self, membership: Membership, attempt: int, clock: Clock = REAL_CLOCK) -> None:
        self.membership, self.attempt = membership, attempt
        self._shared, self._clock = membership.shared, clock
        unconfirmed = membership.unconfirmed
        outsiders = unconfirmed.outsiders if unconfirmed else 0
        self._tally = Tally(membership.contacts, outsiders, self._shared.endpoint.seconds)
        self._new_votes: queue.SimpleQueue[Vote] = queue.SimpleQueue()
        #: The ranks that have voted, and those of them that have been given the decision.
        self._voters: set[int] = set()
        self._informed: set[int] = set()
        self._error: ErrorRecord | None = None
        self._has_ended = False

    def answer(self, vote: Vote, answer: Answer) -> Answer:
        """Take the vote, unless it is a repeat, and add this ballot's state to `answer`."""
        if vote.rank not in self._voters:
            self._voters.add(vote.rank)
            self._new_votes.put(vote)
        has_ended = self._has_ended  # It is set last, so it must be read first.
        outcome = self.membership.outcome
        error = self._error if vote.rank in self._tally.votes else None
        if not (outcome or error):
            return replace(answer, is_counting=not has_ended)
        self._informed.add(vote.rank)
        answer = replace(answer, outcome=outcome, error=error)
        if outcome and not self.membership.roster.is_candidate(vote.rank):
            contacts = self.membership.contacts
            voter = contacts[vote.rank]
            candidates = {(c.address, c.port) for c in outcome.successor.candidates}
            if (voter.address, voter.port) in candidates:
                return replace(answer, contacts=tuple(outcome.contacts(contacts)))
        return answer

    def run(self) -> None:
        try:
            if self._await_votes():
                self._decide()
        finally:
            self._has_ended = True
        if self.membership.outcome or self._error:
            self._publish()

    def _is_open(self) -> bool:
        if self.membership.attempt != self.attempt or self.membership.outcome:
            return False
        return not (self._shared.exclusion or self._shared.is_closed)

    def _await_votes(self) -> bool:
        """Returns False if the ballot was closed first, as by a later attempt."""
        tally, now = self._tally, self._clock.now
        self._count_votes(self.membership.answer_timeout)
        waited, next_probe = Deadline(tally.seconds, self._clock), 0.0
        while self._is_open():
            if waited.elapsed >= next_probe or not tally.awaited(now()):
                self._probe(waited.elapsed)
                interval = min(0.05 + waited.elapsed / 4, _MAX_PROBE_INTERVAL)
                next_probe = waited.elapsed + interval
                self._count_votes(0)
                if not tally.awaited(now()):
                    return True
            waited.log_waiting(lambda: f"for {format_ranks(tally.missing())} to call shrink")
            self._count_votes(min(0.01 + waited.elapsed / 50, 0.25))
        return False

    def _count_votes(self, seconds: float) -> None:
        """Wait at most `seconds` for a new vote, and count all that have come."""
        with contextlib.suppress(queue.Empty):
            vote = self._new_votes.get(timeout=seconds)
            while True:
                self._tally.add_vote(vote, self._clock.now())
                vote = self._new_votes.get_nowait()

    def _probe(self, elapsed: float) -> None:
        """After a grace period, this also tells the missing ranks to abort their calls."""
        tally, notice = self._tally, None
        if elapsed >= (TIMEOUTS.shrink_grace_after_death if tally.gone else TIMEOUTS.shrink_grace):
            notice = Notice(next(iter(tally.votes)), RankSet.of(tally.gone))
        for rank, reply in self._ask(tally.missing(), notice).items():
            if isinstance(reply, Answer):
                self.membership.note_answer(reply)
                if notice:
                    tally.add_answer(rank, self._clock.now(), is_waiting=reply.is_waiting)
            elif notice:
                tally.add_silence(rank)

    def _ask(self, ranks: Iterable[int], notice: Notice | None = None) -> dict[int, Reply]:
        """Also records the ranks that are gone."""
        membership, tally = self.membership, self._tally
        contacts = [membership.contacts[rank] for rank in ranks]
        question = Question(membership.roster.id, self.attempt, notice=notice, is_probe=True)
        replies = self._shared.peers.ask_all(contacts, question, TIMEOUTS.shrink_probe)
        for rank, reply in replies.items():
            if reply is Liveness.DEAD:
                tally.dead.add(rank)
            elif reply is Liveness.REFUSED:
                tally.refused.add(rank)
        # A rank sends its warning before it dies, so this must come after the proofs of death.
        is_warned = self._shared.endpoint.local_socket.is_warned()
        tally.can_discount_dead = membership.gets_warnings and not is_warned
        return replies

    def _decide(self) -> None:
        membership = self.membership
        # If this process was frozen, an exclusion may be waiting at its port. The listener reads
        # that before it answers this question.
        own, question = membership.contacts[membership.rank], Question(membership.roster.id)
        self._shared.peers.ask(own, question, membership.answer_timeout)
        # A dead excluded voter could not confirm the outcome, and no new rank watches it.
        self._ask(self._tally.excluded_voters())
        if not self._is_open():
            return
        try:
            membership.adopt(self._tally.outcome(), self.attempt)
        except CommError as error:
            self._error = ErrorRecord.of(error)

    def _publish(self) -> None:
        """Tell the ranks that are left out. Closing the world waits for this."""
        membership, outcome = self.membership, self.membership.outcome
        error = None if outcome else self._error
        left_out = outcome.left_out if outcome else self._tally.bound_by_failure()
        for reason, ranks in left_out.items():
            if reason not in (Reason.DEAD, Reason.REFUSED):
                membership.send_exclusion(ranks, Exclusion(reason, outcome, error))
        voters = self._tally.votes.keys() - self._tally.gone
        deadline = Deadline(membership.answer_timeout + membership.poll_interval, self._clock)
        while deadline.remaining and not voters <= self._informed:
            deadline.back_off()
