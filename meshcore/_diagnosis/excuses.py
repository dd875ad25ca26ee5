"""Which waits `expected_wait` covers, also through other ranks. It needs no store and no clock."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from meshcore._diagnosis.status import Status, Statuses
from meshcore._diagnosis.wait_graph import WaitGraph, waits_for_any
from meshcore._store.liveness import Liveness


def seconds_unexcused(
    statuses: Statuses, known: Mapping[int, float] | None = None
) -> dict[int, float]:
    """For how long each rank has had no excuse. Ranks that never had one are left out.

    A rank has one in its own block, and while it waits only for ranks that have one. It has none
    while it waits for a rank that is gone, since that wait cannot end. `known` has the times that
    earlier surveys give for ranks that still wait.
    """
    own = {
        status.rank: status.since_expected
        for status in statuses.values()
        if status.since_expected is not None and not _is_gone(status)
    }
    if not (own or known):
        return {}
    waiting = [status.rank for status in statuses.values() if status.is_waiting]
    graph = WaitGraph(waiting, statuses)
    by_call = defaultdict(list)
    for rank in waiting:
        by_call[id(graph.awaited[rank])].append(rank)
    calls = [(waiters, graph.awaited[waiters[0]]) for waiters in by_call.values()]
    doomed = _waiting_for_the_gone(calls, statuses)
    seconds = {rank: since for rank, since in own.items() if rank not in doomed}
    for rank, since in (known or {}).items():
        seconds[rank] = min(since, seconds.get(rank, math.inf))
    has_changed = True
    while has_changed:
        has_changed = False
        for waiters, awaited in calls:
            # If all have made the call, any of them may be the one that it takes long for.
            combine = min if not awaited or waits_for_any(statuses[waiters[0]]) else max
            since = combine(seconds.get(rank, math.inf) for rank in awaited or waiters)
            for rank in waiters:
                if since < seconds.get(rank, math.inf) and not _is_gone(statuses[rank]):
                    seconds[rank], has_changed = since, True
    return seconds


def mark_excused(statuses: Statuses, unexcused: Mapping[int, float], seconds: float) -> Statuses:
    """Mark the ranks that have had an excuse within the last `seconds`."""
    excused = (rank for rank, since in unexcused.items() if since <= seconds)
    return statuses | {rank: replace(statuses[rank], excused=True) for rank in excused}


def _is_gone(status: Status) -> bool:
    return status.departure is not None or status.silence == Liveness.NO_ANSWER


def _waiting_for_the_gone(calls: list[tuple[list[int], list[int]]], statuses: Statuses) -> set[int]:
    doomed = {status.rank for status in statuses.values() if _is_gone(status)}
    known = 0
    while len(doomed) > known:
        known = len(doomed)
        for waiters, awaited in calls:
            combine = all if waits_for_any(statuses[waiters[0]]) else any
            if awaited and combine(rank in doomed for rank in awaited):
                doomed.update(waiters)
    return doomed
