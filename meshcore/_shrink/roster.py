"""`Roster`: a world's size, and the addresses of the ranks that may coordinate its shrink."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshcore._store.identity import Process

# Only the candidates read all ranks' contacts, so that the store's work stays linear.
_MAX_CANDIDATES = 16


@dataclass(frozen=True)
class Contact:
    process: Process
    #: Empty on the host of the job's first store, which each rank reaches by its own address.
    address: str
    port: int
    #: The name of its `LocalSocket`, or empty if it has none.
    local_name: str = ""

    @property
    def rank(self) -> int:
        return self.process.rank

    def renumbered(self, rank: int) -> "Contact":
        return replace(self, process=replace(self.process, rank=rank))


@dataclass(frozen=True)
class Roster:
    id: str
    size: int
    one_host: bool
    #: The ranks that may coordinate, in the order in which they are tried. Rank 0 is the first.
    candidates: tuple[Contact, ...]

    @classmethod
    def of(cls, contacts: Sequence[Contact]) -> "Roster":
        """A host may fail as a whole, so each gets one candidate before any gets a second."""
        ranks_on: Counter[str] = Counter()
        order = []
        for contact in contacts:
            order.append((ranks_on[contact.process.host_id], contact.rank))
            ranks_on[contact.process.host_id] += 1
        candidates = tuple(contacts[rank] for _, rank in sorted(order)[:_MAX_CANDIDATES])
        return cls(os.urandom(16).hex(), len(contacts), len(ranks_on) == 1, candidates)

    def is_candidate(self, rank: int) -> bool:
        return any(candidate.rank == rank for candidate in self.candidates)

    def coordinator(self, attempt: int) -> Contact:
        return self.candidates[attempt % len(self.candidates)]
