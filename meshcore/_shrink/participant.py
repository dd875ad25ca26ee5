"""`Participant`: holds a rank's current membership, and answers the other ranks' questions."""

import threading
from dataclasses import replace

from meshcore._shrink.ballot import Ballot
from meshcore._shrink.endpoint import Endpoint
from meshcore._shrink.lobby import Lobby
from meshcore._shrink.membership import Membership, RankState
from meshcore._shrink.messages import Answer, Question, Vote
from meshcore._shrink.signposts import Signpost
from meshcore._store.codec import decode, encode
from meshcore._util.timeouts import TIMEOUTS


class Participant:
    def __init__(self, endpoint: Endpoint) -> None:
        self.shared = RankState(endpoint)
        rank = endpoint.contact.rank
        self.membership = Membership(self.shared, endpoint.job.roster, rank, endpoint.contacts)
        self.lobby = Lobby()
        #: Whether this is a newcomer that has not been admitted. Its roster then has only itself.
        self.is_applicant = False
        self.was_asked = threading.Event()
        #: Set if an election counts on such a newcomer. Closing its port shows that it cannot vote.
        self.must_withdraw = False
        self._signpost = Signpost(endpoint)
        #: The last that this rank has held. Its voters may still ask after this rank has moved on.
        self._ballot: Ballot | None = None

    def answer(self, line: bytes) -> bytes:
        """Runs on the listener's thread."""
        question, membership = decode(line, Question), self.membership
        answer = self._answer(question, membership)
        if question.vote:
            answer = self._take_vote(question, question.vote, membership, answer)
        if self.is_applicant:
            self.must_withdraw |= bool(question.vote or question.notice)
            self.was_asked.set()
            answer = replace(answer, is_applicant=True)
        elif question.application:
            answer = replace(answer, reception=self.lobby.receive(question.application, membership))
        return encode(answer).encode()

    def put_up_signpost(self) -> None:
        """The first candidate of each host does it."""
        membership, shared = self.membership, self.shared
        first = next(filter(shared.peers.is_on_this_host, membership.roster.candidates), None)
        if first and first.rank == membership.rank:
            self._signpost.show(membership.job_address, shared.threads)

    def close(self) -> None:
        self.shared.is_closed = True
        self._signpost.close()
        self.shared.threads.close(TIMEOUTS.shrink_close)
        self.membership.close()

    def _answer(self, question: Question, membership: Membership) -> Answer:
        shared = self.shared
        is_current = question.roster == membership.roster.id
        # This is read first, since a notice ends the wait.
        is_waiting = shared.is_shrinking or (is_current and membership.is_waiting())
        if is_current:
            membership.note_question(question)
        # A rank that was frozen may be a roster behind, or in one that was never confirmed. So an
        # exclusion is ignored only if this rank has since reached a confirmed world.
        is_past = not is_current and question.roster in shared.outcomes
        if question.exclusion and not (is_past and membership.unconfirmed is None):
            membership.exclude_self(question.exclusion)
        answer = Answer(is_current, is_waiting, shared.outcomes.get(question.roster))
        if not is_current:
            return answer
        return replace(
            answer,
            attempt=membership.attempt,
            is_confirmed=question.confirmation is not None and membership.is_confirmed(),
            store_port=membership.store_port,
        )

    def _take_vote(
        self, question: Question, vote: Vote, membership: Membership, answer: Answer
    ) -> Answer:
        """The first vote of an attempt opens its ballot."""
        ballot = self._ballot
        is_same_roster = ballot and ballot.membership.roster.id == question.roster
        if ballot and is_same_roster and ballot.attempt == question.attempt:
            return ballot.answer(vote, answer)
        is_latest = answer.is_current and question.attempt == membership.attempt
        is_coordinator = membership.roster.coordinator(question.attempt).rank == membership.rank
        is_over = membership.outcome or self.shared.is_closed
        if is_over or not (is_latest and is_coordinator and membership.contacts):
            return answer
        ballot = Ballot(membership, question.attempt)
        answer = ballot.answer(vote, answer)
        self.shared.threads.submit(ballot.run)
        self._ballot = ballot
        return answer
