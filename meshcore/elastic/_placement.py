"""Which rank sends which bundle to which. These are pure functions."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from meshcore.elastic._bundles import Size

#: For each rank, the bundles that it holds of one snapshot.
Holdings = Sequence[Mapping[str, Size]]


@dataclass(frozen=True)
class Copy:
    bundle: str
    size: Size
    src: int
    dst: int


def holders_of(holdings: Holdings) -> dict[str, list[int]]:
    holders: dict[str, list[int]] = {}
    for rank, held in enumerate(holdings):
        for bundle in held:
            holders.setdefault(bundle, []).append(rank)
    return holders


def plan_copies(
    holdings: Holdings, hosts: Sequence[str], leaving: Collection[int] = ()
) -> list[Copy]:
    """Copies after which each bundle is on two hosts, or if there is only one, on two ranks.

    The ranks that are `leaving` only send.

    >>> [(c.src, c.dst) for c in plan_copies([{n: Size(1, 1)} for n in "wxyz"], "aabb")]
    [(0, 2), (1, 3), (2, 0), (3, 1)]
    """
    staying = [rank for rank in range(len(hosts)) if rank not in leaving]
    has_several_hosts = len({hosts[rank] for rank in staying}) > 1
    domains = {rank: hosts[rank] if has_several_hosts else str(rank) for rank in staying}
    backups, heirs = _backups(domains), itertools.cycle(staying)
    sent: Counter[int] = Counter()
    copies = []
    for bundle, holders in holders_of(holdings).items():
        kept = [rank for rank in holders if rank in domains]
        if len({domains[rank] for rank in kept}) > 1:
            continue
        src = min(kept or holders, key=sent.__getitem__)
        first = src if kept else next(heirs)
        size = holdings[src][bundle]
        for dst in {first, backups[first]}.difference(kept):
            copies.append(Copy(bundle, size, src, dst))
            sent[src] += size.data
    return copies


def _backups(domains: Mapping[int, str]) -> dict[int, int]:
    """For each rank, one in another domain. Unless a domain has most ranks, each is used once."""
    ring = sorted(domains, key=lambda rank: (domains[rank], rank))
    largest, shift = Counter(domains.values()).most_common(1)[0]
    others = itertools.cycle([rank for rank in ring if domains[rank] != largest] or ring)
    backups = {}
    for index, rank in enumerate(ring):
        backup = ring[(index + shift) % len(ring)]
        backups[rank] = backup if domains[backup] != domains[rank] else next(others)
    return backups
