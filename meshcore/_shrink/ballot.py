"""`Ballot`: a candidate's thread, which counts the votes on its store and looks for the rest."""

import contextlib
import threading
import time
from typing import TYPE_CHECKING

from meshcore._control.codec import decode, encode
from meshcore._control.identity import RankSet
from meshcore._control.proposals import Decision
from meshcore._control.server import HostedStore
from meshcore._shrink.questions import Absence, Answer, Dismissal, Notice, Question
from meshcore._shrink.roster import Outcome, Reason, renumbered
from meshcore._shrink.tally import Tally, Vote
from meshcore._torch.store_socket import StoreSocket
from meshcore._util.deadline import Deadline
from meshcore._util.wording import name_ranks
from meshcore.errors import CommError

if TYPE_CHECKING:
    from meshcore._shrink.membership import Membership

#: Seconds before ranks are thrown out of their calls. With no fault, these are about to end well.
GRACE_FOR_CALLS = 1.0
_GRACE_AFTER_DEATH = 0.1
#: For a rank that is asked whether it lives.
ANSWER_TIME = 1.0
# Each probe of a frozen rank stays in its listener's backlog, which must not fill up.
_LONGEST_PAUSE = 10.0


class Ballot:
    def __init__(self, membership: "Membership", attempt: int, host: HostedStore) -> None:
        self.attempt, self.port = attempt, host.port
        self.ended = threading.Event()
        self._membership, self._host = membership, host
        self._peers, longest_call = membership.participant.peers, membership.participant.seconds
        outsiders = membership.unconfirmed.outsiders if membership.unconfirmed else 0
        self._tally = Tally(membership.contacts, outsiders, longest_call)
        self._taken, self._unwritten = 0, list[int]()

    def run(self) -> None:
        membership = self._membership
        with contextlib.ExitStack() as stack:
            stack.callback(self._host.close)
            stack.callback(self.ended.set)
            store = membership.connect_to_ballot(self.attempt, self.port)
            stack.callback(store.close)
            if decision := self._decide(store):
                self._publish(store, decision)

    def _is_open(self) -> bool:
        membership, participant = self._membership, self._membership.participant
        superseded = membership.attempt != self.attempt
        return not (superseded or membership.outcome or participant.dismissal or participant.closed)

    def _decide(self, store: StoreSocket) -> Decision[Outcome] | None:
        """None if a later ballot has begun. The outcome may be one that another ballot found."""
        membership, tally = self._membership, self._tally
        idle = Deadline(membership.participant.seconds)
        while not self._count(store) and self._is_open():  # Whoever opened it may have moved on.
            _pause(idle)
        waited, next_probe = Deadline(tally.seconds), 0.0
        while self._is_open():
            if waited.elapsed >= next_probe or not tally.awaited(time.monotonic()):
                self._probe(waited.elapsed)
                next_probe = min(1.25 * waited.elapsed + 0.05, waited.elapsed + _LONGEST_PAUSE)
                self._count(store)
                if not tally.awaited(time.monotonic()):
                    return self._conclude()
            waited.log_waiting(lambda: f"for {name_ranks(tally.needed())} to call shrink")
            _pause(waited)
            self._count(store)
        return self._adopted()

    def _adopted(self) -> Decision[Outcome] | None:
        outcome = self._membership.outcome
        return Decision(outcome) if outcome else None

    def _count(self, store: StoreSocket) -> int:
        """A rank takes a number and then writes its vote, unless it dies in between."""
        taken = store.add("votes", 0)
        numbers = [*self._unwritten, *range(self._taken + 1, taken + 1)]
        found = store.get_many([f"vote/{number}" for number in numbers])
        self._taken = taken
        self._unwritten = [number for number, raw in zip(numbers, found, strict=True) if not raw]
        for raw in filter(None, found):
            self._tally.add_vote(decode(raw, Vote), time.monotonic())
        return len(self._tally.votes)

    def _probe(self, elapsed: float) -> None:
        membership, tally = self._membership, self._tally
        notice = None
        if elapsed >= (_GRACE_AFTER_DEATH if tally.dead else GRACE_FOR_CALLS):
            notice = Notice(next(iter(tally.votes)), RankSet.of(tally.dead))
        question = Question(membership.roster.id, self.attempt, notice=notice)
        contacts = [membership.contacts[rank] for rank in tally.needed()]
        for rank, reply in self._peers.ask_all(contacts, question, ANSWER_TIME).items():
            if reply is Absence.DEAD:
                tally.dead.add(rank)
            elif isinstance(reply, Answer):
                membership.learn(reply)
                if notice:
                    tally.add_answer(rank, time.monotonic(), waiting=reply.waiting)
            elif notice:
                tally.add_silence(rank)

    def _conclude(self) -> Decision[Outcome] | None:
        membership = self._membership
        # If this process was frozen, its voters have moved on, and its listener is about to hear.
        own = membership.roster.candidate(self.attempt)
        self._peers.ask(own, Question(membership.roster.id), membership.patience)
        if not self._is_open():
            return self._adopted()
        # A dead one could not confirm the outcome, and the new world would not notice.
        self._tally.dead.update(membership.find_dead(self._tally.excluded_voters()))
        try:
            outcome = self._tally.outcome()
        except CommError as error:
            return Decision.failure(error)
        membership.decide(outcome, self.attempt)
        return self._adopted()

    def _publish(self, store: StoreSocket, decision: Decision[Outcome]) -> None:
        membership, outcome = self._membership, decision.value
        if outcome:
            contacts = renumbered(membership.contacts, outcome.survivors())
            store.set_many(["contacts"], encode(contacts).encode())
        store.set_many(["decision"], encode(decision).encode())
        for reason, ranks in (outcome.left_out if outcome else self._tally.refused()).items():
            if reason != Reason.DEAD:
                membership.tell(ranks, Dismissal(reason, outcome, decision.error))
        # The store ends with this thread.
        deadline = Deadline(membership.patience)
        while store.add("readers", 0) < store.add("votes", 0) and deadline.remaining:
            deadline.back_off()


def _pause(waited: Deadline) -> None:
    time.sleep(min(0.002 + waited.elapsed / 50, 0.25))
