"""`Tally`: votes and signs of life go in and an outcome comes out, with no store and no clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from meshcore._control.identity import RankSet
from meshcore._shrink.roster import Contact, Outcome, Reason, Roster, at_fault, describe, renumbered
from meshcore._util.wording import name_ranks
from meshcore.errors import CommError

#: Seconds that a rank gets to come out of an aborted call, however short the timeout is.
_LEAST_NOTICE = 1.0
_MOST_HOSTS = 64


@dataclass(frozen=True)
class Vote:
    """One rank's call of `shrink`."""

    rank: int
    exclude: RankSet
    min_size: int
    #: Its timeout, and how much of that has passed.
    seconds: float
    elapsed: float = 0


class Tally:
    def __init__(self, contacts: Sequence[Contact], outsiders: int, longest_call: float) -> None:
        """A rank that stays in a call, though it was aborted, is given `longest_call` seconds."""
        self.votes: dict[int, Vote] = {}
        self.dead: set[int] = set()
        #: The shortest of the votes' timeouts.
        self.seconds = math.inf
        self._contacts, self._outsiders, self._longest_call = contacts, outsiders, longest_call
        self._excluded: set[int] = set()
        self._deadline = math.inf
        #: For each rank that was told to leave its calls, whether it answered the last time.
        self._answers: dict[int, bool] = {}
        self._extended: dict[int, float] = {}

    def add_vote(self, vote: Vote, now: float) -> None:
        self.votes[vote.rank] = vote
        self._excluded.update(vote.exclude)
        self._deadline = min(self._deadline, now + vote.seconds - vote.elapsed)
        self.seconds = min(self.seconds, max(vote.seconds, _LEAST_NOTICE))

    def add_silence(self, rank: int) -> None:
        self._answers[rank] = False

    def add_answer(self, rank: int, now: float, *, waiting: bool) -> None:
        """The time of a rank that waits for others begins when that wait ends."""
        self._answers[rank] = True
        self._extended.setdefault(rank, now + _LEAST_NOTICE)
        if waiting:
            self._extended[rank] = min(now, self._deadline + self._longest_call) + self.seconds

    def needed(self) -> list[int]:
        """Those that may yet vote. Excluded ranks are needed only to make a majority."""
        done = self.votes.keys() | self.dead | (self._excluded if self._has_majority() else set())
        return [rank for rank in range(len(self._contacts)) if rank not in done]

    def awaited(self, now: float) -> list[int]:
        return [rank for rank in self.needed() if not self._is_overdue(rank, now)]

    def excluded_voters(self) -> list[int]:
        return sorted(self._excluded.intersection(self.votes) - self.dead)

    def refused(self) -> dict[Reason, RankSet]:
        """Those that a failure binds, besides the voters. A minority cannot bind the late."""
        left_out = self._left_out()
        binding = Reason if self._has_majority() else [Reason.SILENT]
        return {reason: left_out[reason] for reason in binding if reason in left_out}

    def outcome(self) -> Outcome:
        """Raises `CommError` if there may be no new world."""
        survivors = [rank for rank in sorted(self.votes) if not self._reason(rank)]
        left_out = self._left_out()
        if not self._has_majority():
            raise self._no_majority(left_out)
        require_size(len(survivors), max(vote.min_size for vote in self.votes.values()), left_out)
        hosts = sorted({self._contacts[rank].process.host for rank in at_fault(left_out)})
        return Outcome(
            Roster.of(renumbered(self._contacts, survivors)),
            left_out,
            RankSet.of(self.excluded_voters()),
            self._electorate() - len(survivors),
            tuple(hosts[:_MOST_HOSTS]),
        )

    def _left_out(self) -> dict[Reason, RankSet]:
        by_reason: dict[Reason, list[int]] = {}
        for rank in range(len(self._contacts)):
            if reason := self._reason(rank):
                by_reason.setdefault(reason, []).append(rank)
        return {reason: RankSet.of(ranks) for reason, ranks in by_reason.items()}

    def _reason(self, rank: int) -> Reason | None:
        if rank in self.dead:
            return Reason.DEAD
        if rank in self._excluded:
            return Reason.EXCLUDED
        if rank in self.votes:
            return None
        return Reason.LATE if self._answers.get(rank) else Reason.SILENT

    def _is_overdue(self, rank: int, now: float) -> bool:
        return rank in self._answers and now >= max(self._deadline, self._extended.get(rank, 0))

    def _electorate(self) -> int:
        return len(self._contacts) - len(self.dead) + self._outsiders

    def _has_majority(self) -> bool:
        return 2 * len(self.votes.keys() - self.dead) > self._electorate()

    def _no_majority(self, left_out: dict[Reason, RankSet]) -> CommError:
        voters = self.votes.keys() - self.dead
        return CommError(
            f"The world cannot shrink without a majority: of the {self._electorate()} ranks that "
            f"may be alive, only {name_ranks(voters)} called shrink. Missing: {describe(left_out)}."
            "\nThe others may be going on beyond a split in the network. Restart the job, or if "
            "they were only slow, raise shrink's timeout.",
            ranks=self.needed(),
        )


def require_size(size: int, least: int, left_out: dict[Reason, RankSet]) -> None:
    if size < least:
        raise CommError(
            f"The world cannot shrink: without {describe(left_out)}, its size would be {size}, and "
            f"min_size is {least}. Restart the job.",
            ranks=at_fault(left_out),
        )
