"""`Outcome`: a coordinator's decision on which ranks form the next world."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from meshcore._shrink.roster import Contact, Roster
from meshcore._store.identity import RankSet
from meshcore._util.formatting import format_ranks


class Reason(StrEnum):
    """Why a rank was left out."""

    DEAD = "died or ended"
    REFUSED = "refused connections, and has probably died"
    SILENT = "did not answer"
    LATE = "did not call shrink in time"
    EXCLUDED = "excluded"


@dataclass(frozen=True)
class Outcome:
    successor: Roster
    left_out: dict[Reason, RankSet]
    #: The excluded ranks that voted. They confirm the outcome, as the new world's own ranks do.
    excluded_voters: RankSet
    #: How many ranks outside the successor may be alive. Until the outcome is confirmed, they
    #: could still form another world, so a further election must count them.
    outsiders: int
    #: The hosts of the ranks that were left out because of a fault.
    hosts: tuple[str, ...]
    #: The processes that join, with their new ranks. They have no part in confirming the outcome.
    newcomers: tuple[Contact, ...] = ()

    @property
    def confirmations(self) -> int:
        return self.successor.size - len(self.newcomers) + len(list(self.excluded_voters))

    def reason(self, rank: int) -> Reason | None:
        return next((reason for reason, ranks in self.left_out.items() if rank in ranks), None)

    def previous_ranks(self) -> list[int | None]:
        """For each rank of the successor. A newcomer has None."""
        gone = {rank for ranks in self.left_out.values() for rank in ranks}
        survivors = (rank for rank in itertools.count() if rank not in gone)
        new = {newcomer.rank for newcomer in self.newcomers}
        return [None if rank in new else next(survivors) for rank in range(self.successor.size)]

    def contacts(self, old: Sequence[Contact]) -> list[Contact]:
        """The successor's contacts, given those of the roster before it."""
        newcomers = iter(self.newcomers)
        return numbered(next(newcomers) if r is None else old[r] for r in self.previous_ranks())


def at_fault(left_out: dict[Reason, RankSet]) -> tuple[int, ...]:
    faults = (ranks for reason, ranks in left_out.items() if reason != Reason.EXCLUDED)
    return tuple(sorted(rank for ranks in faults for rank in ranks))


def describe(left_out: dict[Reason, RankSet]) -> str:
    """Text to follow the word "without"."""
    parts = (f"{format_ranks(ranks)} ({reason})" for reason, ranks in left_out.items())
    return ", ".join(parts) or "any loss"


def numbered(contacts: Iterable[Contact]) -> list[Contact]:
    return [contact.renumbered(rank) for rank, contact in enumerate(contacts)]
