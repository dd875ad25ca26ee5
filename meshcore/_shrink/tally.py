"""`Tally`: turns votes and replies into an outcome. It uses neither the network nor a clock."""

import math
from collections.abc import Iterable, Sequence

from meshcore._shrink.messages import Vote
from meshcore._shrink.outcome import Outcome, Reason, at_fault, describe, numbered
from meshcore._shrink.roster import Contact, Roster
from meshcore._store.identity import RankSet
from meshcore._util.formatting import format_ranks
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommError

_MAX_HOSTS_LISTED = 64


class Tally:
    def __init__(self, contacts: Sequence[Contact], outsiders: int, longest_call: float) -> None:
        """A rank that an abort does not free from its call gets `longest_call` seconds more."""
        self.votes: dict[int, Vote] = {}
        #: The ranks that are proved dead, and those whose ports have refused a connection.
        self.dead: set[int] = set()
        self.refused: set[int] = set()
        #: False if the dead ranks may have confirmed another world before they ended.
        self.can_discount_dead = True
        #: The shortest of the votes' timeouts.
        self.seconds = math.inf
        self._contacts, self._outsiders, self._longest_call = contacts, outsiders, longest_call
        self._excluded: set[int] = set()
        self._deadline = self._deadline_if_alive = math.inf
        #: For each rank that was told to abort its calls, whether it answered the last time.
        self._has_answered: dict[int, bool] = {}
        self._own_deadlines: dict[int, float] = {}

    @property
    def gone(self) -> set[int]:
        return self.dead | self.refused

    def add_vote(self, vote: Vote, now: float) -> None:
        self.votes[vote.rank] = vote
        self._excluded.update(vote.exclude)
        self.seconds = min(self.seconds, max(vote.seconds, TIMEOUTS.shrink_after_abort))
        deadline = now + vote.seconds - vote.elapsed
        self._deadline = min(self._deadline, deadline)
        if vote.waits_for_live_ranks:
            # A live rank may be in one of torch's own calls, which meshcore does not see.
            deadline += self._longest_call
        self._deadline_if_alive = min(self._deadline_if_alive, deadline)

    def add_silence(self, rank: int) -> None:
        self._has_answered[rank] = False

    def add_answer(self, rank: int, now: float, *, is_waiting: bool) -> None:
        """The timeout of a rank that waits in a call begins when that call ends."""
        self._has_answered[rank] = True
        self._own_deadlines.setdefault(rank, now + TIMEOUTS.shrink_after_abort)
        if is_waiting:
            call_ends = min(now, self._deadline + self._longest_call)
            self._own_deadlines[rank] = call_ends + self.seconds

    def missing(self) -> list[int]:
        """The ranks that may yet vote. Excluded ranks count only while there is no majority."""
        done = self.votes.keys() | self.gone
        if self._has_majority():
            done |= self._excluded
        return [rank for rank in range(len(self._contacts)) if rank not in done]

    def awaited(self, now: float) -> list[int]:
        return [rank for rank in self.missing() if not self._is_overdue(rank, now)]

    def excluded_voters(self) -> list[int]:
        return sorted(self._excluded & self._voters())

    def bound_by_failure(self) -> dict[Reason, RankSet]:
        """The other ranks that must fail with the voters. After a minority, late ones may retry."""
        left_out = self._left_out()
        reasons = Reason if self._has_majority() else [Reason.SILENT]
        return {reason: left_out[reason] for reason in reasons if reason in left_out}

    def outcome(self) -> Outcome:
        """Raises `CommError` if there must be no new world."""
        survivors = sorted(self._voters() - self._excluded)
        left_out = self._left_out()
        if not self._has_majority():
            raise self._no_majority_error(left_out)
        check_size(len(survivors), 1 if self._accepts_fewer() else self._min_size(), left_out)
        members = [self._contacts[rank] for rank in survivors]
        newcomers = self._newcomers(survivors)
        contacts = _by_host(members, newcomers)
        hosts = sorted({self._contacts[rank].process.host for rank in at_fault(left_out)})
        return Outcome(
            Roster.of(numbered(contacts)),
            left_out,
            RankSet.of(self.excluded_voters()),
            self._electorate() - len(survivors),
            tuple(hosts[:_MAX_HOSTS_LISTED]),
            tuple(c.renumbered(rank) for rank, c in enumerate(contacts) if c in newcomers),
        )

    def _min_size(self) -> int:
        return max(vote.min_size or 1 for vote in self.votes.values())

    def _accepts_fewer(self) -> bool:
        return all(vote.accepts_fewer for vote in self.votes.values())

    def _newcomers(self, survivors: list[int]) -> dict[Contact, None]:
        """An ordered set. Only rank 0 can tell them of the outcome, and `shrink` expects none."""
        if survivors[0] != 0 or any(vote.newcomers is None for vote in self.votes.values()):
            return {}
        return dict.fromkeys(self.votes[0].newcomers or ())

    def _voters(self) -> set[int]:
        return self.votes.keys() - self.gone

    def _discounted(self) -> set[int]:
        """The ranks that the majority is not counted against."""
        all_give_size = all(vote.min_size is not None for vote in self.votes.values())
        if all_give_size and not (self._accepts_fewer() and len(self._voters()) < self._min_size()):
            return self.gone
        return self.dead if self.can_discount_dead else set()

    def _electorate(self) -> int:
        return len(self._contacts) - len(self._discounted()) + self._outsiders

    def _has_majority(self) -> bool:
        return 2 * len(self._voters()) > self._electorate()

    def _left_out(self) -> dict[Reason, RankSet]:
        by_reason: dict[Reason, list[int]] = {}
        for rank in range(len(self._contacts)):
            if reason := self._reason(rank):
                by_reason.setdefault(reason, []).append(rank)
        return {reason: RankSet.of(ranks) for reason, ranks in by_reason.items()}

    def _reason(self, rank: int) -> Reason | None:
        if rank in self.dead:
            return Reason.DEAD
        if rank in self.refused:
            return Reason.REFUSED
        if rank in self._excluded:
            return Reason.EXCLUDED
        if rank in self.votes:
            return None
        return Reason.LATE if self._has_answered.get(rank) else Reason.SILENT

    def _is_overdue(self, rank: int, now: float) -> bool:
        if rank not in self._has_answered:
            return False
        deadline = self._deadline_if_alive if self._has_answered[rank] else self._deadline
        return now >= max(deadline, self._own_deadlines.get(rank, 0))

    def _no_majority_error(self, left_out: dict[Reason, RankSet]) -> CommError:
        unproved = self.gone - self._discounted()
        lines = [
            f"The world cannot shrink without a majority: of the {self._electorate()} ranks that "
            f"count, only {format_ranks(self._voters())} called shrink. "
            f"Missing: {describe(left_out)}.",
            "The missing ranks may have formed a world of their own. Restart the job.",
        ]
        if self.missing():
            lines.append("If they were only slow, raise shrink's timeout.")
        if unproved:
            lines.append(
                f"To count {format_ranks(unproved)} as dead, at the risk of a second job, pass "
                "min_size to shrink on every rank."
            )
        return CommError("\n".join(lines), ranks=sorted({*self.missing(), *unproved}))


def _by_host(members: list[Contact], newcomers: Iterable[Contact]) -> list[Contact]:
    """A newcomer comes after the last rank of its host, so that a mesh's rows stay on one host."""
    new_on: dict[str, list[Contact]] = {}
    for newcomer in newcomers:
        new_on.setdefault(newcomer.process.host_id, []).append(newcomer)
    last_on = {member.process.host_id: member for member in members}
    contacts = []
    for member in members:
        contacts.append(member)
        if last_on[member.process.host_id] is member:
            contacts += new_on.pop(member.process.host_id, [])
    return contacts + [newcomer for of_host in new_on.values() for newcomer in of_host]


def check_size(size: int, min_size: int, left_out: dict[Reason, RankSet]) -> None:
    if size < min_size:
        raise CommError(
            f"The world cannot shrink: without {describe(left_out)}, its size would be {size}, and "
            f"min_size is {min_size}. Restart the job.",
            ranks=at_fault(left_out),
        )
