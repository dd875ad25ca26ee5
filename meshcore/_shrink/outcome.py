"""`Outcome`: a coordinator's decision on which ranks form the next world."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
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

    @property
    def confirmations(self) -> int:
        return self.successor.size + len(list(self.excluded_voters))

    def reason(self, rank: int) -> Reason | None:
        return next((reason for reason, ranks in self.left_out.items() if rank in ranks), None)

    def survivors(self) -> list[int]:
        gone = {rank for ranks in self.left_out.values() for rank in ranks}
        return [rank for rank in range(self.successor.size + len(gone)) if rank not in gone]


def at_fault(left_out: dict[Reason, RankSet]) -> tuple[int, ...]:
    faults = (ranks for reason, ranks in left_out.items() if reason != Reason.EXCLUDED)
    return tuple(sorted(rank for ranks in faults for rank in ranks))


def describe(left_out: dict[Reason, RankSet]) -> str:
    """Text to follow the word "without"."""
    parts = (f"{format_ranks(ranks)} ({reason})" for reason, ranks in left_out.items())
    return ", ".join(parts) or "any loss"


def renumbered(contacts: Sequence[Contact], survivors: Iterable[int]) -> list[Contact]:
    result = []
    for new_rank, old_rank in enumerate(survivors):
        contact = contacts[old_rank]
        result.append(replace(contact, process=replace(contact.process, rank=new_rank)))
    return result
