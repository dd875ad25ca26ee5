"""Which rank each process that has joined gets."""

from collections import Counter
from dataclasses import dataclass

from meshcore._store.identity import Process
from meshcore._util.formatting import format_list
from meshcore.errors import LaunchError


@dataclass(frozen=True)
class RankAssignment:
    #: The rank after placement.
    rank: int
    #: How many ranks before this one are on its host.
    index_on_host: int = 0
    #: Whether the whole world is on that host.
    one_host: bool = True
    #: Whether all ranks are to join once more, on a store that listens on loopback alone.
    move_to_loopback: bool = False


def assign_ranks(
    processes: list[Process], placement: str, prefer_loopback: bool
) -> dict[int, RankAssignment]:
    """The result is keyed by the rank that each process came with."""
    ordered = sorted(processes, key=lambda process: process.rank)
    first_rank = {process.host_id: process.rank for process in reversed(ordered)}
    if placement == "host":
        ordered.sort(key=lambda process: first_rank[process.host_id])
    one_host, assigned = len(first_rank) == 1, {}
    on_host: Counter[str] = Counter()
    for rank, process in enumerate(ordered):
        index = on_host[process.host_id]
        assigned[process.rank] = RankAssignment(rank, index, one_host, one_host and prefer_loopback)
        on_host[process.host_id] += 1
    return assigned


def duplicate_rank_error(processes: list[Process]) -> LaunchError | None:
    counts = Counter(process.rank for process in processes)
    rank = min((rank for rank, count in counts.items() if count > 1), default=None)
    if rank is None:
        return None
    claimants = format_list(f"({p.host}, pid {p.pid})" for p in processes if p.rank == rank)
    return LaunchError(
        f"{counts[rank]} processes claim rank {rank}: {claimants}. Give each process its own "
        "rank. If they are of different jobs, give each job its own MASTER_PORT."
    )
