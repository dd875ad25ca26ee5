"""`Roster`: who is in a world and where each listens, and `Outcome`, which leads to the next."""

import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from meshcore._control.identity import Process, RankSet
from meshcore._util.wording import name_ranks

# Only these hear where all ranks listen, so that the store's work stays linear.
_MOST_CANDIDATES = 16


@dataclass(frozen=True)
class Contact:
    process: Process
    #: Empty on the host of the job's first store, which each rank reaches in its own way.
    address: str
    port: int

    @property
    def rank(self) -> int:
        return self.process.rank


@dataclass(frozen=True)
class Roster:
    id: str
    size: int
    one_host: bool
    #: Those that may hold a ballot, in the order in which they are tried. Rank 0 is the first.
    candidates: tuple[Contact, ...]

    @classmethod
    def of(cls, contacts: Sequence[Contact]) -> "Roster":
        """Hosts fail whole, so each gives one candidate before any gives a second."""
        seen: Counter[str] = Counter()
        places = []
        for contact in contacts:
            places.append((seen[contact.process.host_id], contact.rank))
            seen[contact.process.host_id] += 1
        candidates = tuple(contacts[rank] for _, rank in sorted(places)[:_MOST_CANDIDATES])
        return cls(secrets.token_hex(16), len(contacts), len(seen) == 1, candidates)

    def is_candidate(self, rank: int) -> bool:
        return any(candidate.rank == rank for candidate in self.candidates)

    def candidate(self, attempt: int) -> Contact:
        return self.candidates[attempt % len(self.candidates)]


class Reason(StrEnum):
    """Why a rank was left out."""

    DEAD = "died or ended"
    SILENT = "did not answer"
    LATE = "did not call shrink in time"
    EXCLUDED = "excluded"


@dataclass(frozen=True)
class Outcome:
    successor: Roster
    left_out: dict[Reason, RankSet]
    #: The excluded ranks that voted. They confirm it, as the new world's own ranks do.
    excluded_voters: RankSet
    #: How many ranks outside it may be alive. Until it is confirmed, they could make another world.
    outsiders: int
    #: Of the ranks that were left out through a fault.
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
    parts = (f"{name_ranks(ranks)} ({reason})" for reason, ranks in left_out.items())
    return ", ".join(parts) or "any loss"


def renumbered(contacts: Sequence[Contact], survivors: Iterable[int]) -> list[Contact]:
    kept = (contacts[rank] for rank in survivors)
    return [replace(c, process=replace(c.process, rank=rank)) for rank, c in enumerate(kept)]
