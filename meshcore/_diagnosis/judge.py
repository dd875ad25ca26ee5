"""Finds the ranks at fault, for errors and for the watchdog. It needs no store and no clock."""

from collections.abc import Iterable
from dataclasses import replace

from meshcore._diagnosis.evidence import activity_of, gather, longest_wait, wait_key
from meshcore._diagnosis.mismatch import compare_calls, elsewhere, minority
from meshcore._diagnosis.status import Health, Status, Statuses
from meshcore._diagnosis.verdict import Activity, Cause, Evidence, Kind, Verdict
from meshcore._diagnosis.wait_graph import WaitGraph, waits_for_any
from meshcore._store.identity import RankSet
from meshcore._store.liveness import Liveness


def judge(graph: WaitGraph) -> Verdict:
    """Find the ranks that hold up the graph's starting ranks. The graph must be complete."""
    reached = graph.reached()
    timed_out = _has_timed_out(graph)
    verdict = compare_calls(reached, graph.statuses) or _follow_waits(graph, reached, timed_out)
    waiting = {rank for rank, awaited in graph.awaited.items() if awaited}
    waiting |= {s.rank for s in graph.statuses.values() if s.is_waiting and s.waited}
    waiting |= graph.starts | set(verdict.only_waiting)
    return replace(
        verdict,
        only_waiting=tuple(sorted(waiting - set(verdict.ranks))),
        timed_out=timed_out or verdict.timed_out,
    )


def without_unproved_waits(statuses: Statuses) -> Statuses:
    """Drop the waits that may have ended, unless a peer is known to be behind."""
    doubtful = [s.rank for s in statuses.values() if s.group and s.group.may_have_ended]
    awaited = WaitGraph(doubtful, statuses).awaited
    lists = {id(awaited[rank]): awaited[rank] for rank in doubtful}
    unknown = {status.rank for status in statuses.values() if status.is_unknown}
    proved = {key for key, ranks in lists.items() if any(r not in unknown for r in ranks)}
    unproved = (rank for rank in doubtful if id(awaited[rank]) not in proved)
    return statuses | {rank: replace(statuses[rank], waits_in=None) for rank in unproved}


def overdue(statuses: Statuses, seconds: float) -> list[int]:
    return [
        status.rank
        for status in statuses.values()
        if status.is_waiting and status.waited >= seconds
        if not (status.departure or status.has_failed or status.excused)
    ]


def judge_hang(statuses: Statuses, seconds: float) -> Verdict | None:
    """Judge the ranks that have waited for `seconds`. Returns None if it is too early to say."""
    if not (late := overdue(statuses, seconds)):
        return None
    verdict = judge(WaitGraph(late, statuses))
    if nan := judge_nan(statuses):
        return replace(nan, wait=verdict.wait)
    if verdict.kind == Kind.ALL_PRESENT and verdict.wait:
        waiter = statuses[next(iter(verdict.wait.ranks))]
        if any(s.waited < seconds for s in _last_to_arrive(waiter, statuses)):
            return None
    return verdict


def judge_nan(statuses: Statuses) -> Verdict | None:
    """Blame the ranks whose input held NaN first. If all did at once, no rank stands out."""
    found = {status.rank: status.nan for status in statuses.values() if status.nan}
    if not found:
        return None
    step = min(step for step, _ in found.values())
    first = sorted(rank for rank in found if found[rank][0] == step)
    evidence = gather(
        (statuses[rank] for rank in first),
        lambda status: Activity(where=found[status.rank][1] or None, nan_step=step),
    )
    return Verdict(Kind.NAN, tuple(first) if len(first) < len(statuses) else (), evidence)


def kind_of_absence(absent: Iterable[Status]) -> Kind:
    kinds = set(map(_kind_of, absent))
    return next((k for k in (Kind.DIED, Kind.ENDED, Kind.UNRESPONSIVE) if k in kinds), Kind.ABSENT)


def _kind_of(status: Status) -> Kind:
    if status.departure:
        return Kind.DIED if status.departure.cause == Cause.DIED else Kind.ENDED
    return Kind.ABSENT if status.silence in (None, Liveness.NEVER_JOINED) else Kind.UNRESPONSIVE


def _has_timed_out(graph: WaitGraph) -> bool:
    group_ids = {graph.statuses[rank].waits_in for rank in graph.starts}
    return any(
        group.health == Health.TIMED_OUT
        for status in graph.statuses.values()
        for group_id, group in status.groups.items()
        if group_id in group_ids or (group_id == status.waits_in and status.rank in graph.awaited)
    )


def _follow_waits(graph: WaitGraph, reached: list[Status], timed_out: bool) -> Verdict:
    ends = [status for status in reached if not graph.awaited[status.rank]]
    if absent := [status for status in ends if not _is_stuck_in_call(status, graph)]:
        gone = [status for status in absent if status.has_ended or status.has_failed]
        gone = [status for status in gone if status.silence != Liveness.UNWATCHED]
        # If a connection broke, ranks that are only late did not cause that.
        has_broken = bool(gone) and not timed_out and any(s.has_failed for s in _starts(graph))
        return _blame(graph, gone if has_broken else absent, timed_out=not has_broken)
    failed = [status for status in _starts(graph) if status.has_failed]
    if ends and (timed_out or not any(status.departure for status in failed)):
        wait = longest_wait(ends, graph.statuses.values())
        first = max(ends, key=lambda status: status.waited)
        present = gather(_partners(first, graph.statuses), lambda status: Activity())
        return Verdict(Kind.ALL_PRESENT, evidence=present, wait=wait)
    if failed and not timed_out:
        return Verdict(Kind.BACKEND, evidence=gather(s for s in failed if s.departure))
    return _blame_cycle(graph)


def _starts(graph: WaitGraph) -> list[Status]:
    return [graph.statuses[rank] for rank in sorted(graph.starts)]


def _is_stuck_in_call(status: Status, graph: WaitGraph) -> bool:
    """For a rank that waits for no other. If it has not waited long, its call may yet return."""
    if status.silence:
        return False
    has_waited = status.is_waiting and status.waited > 0
    return status.rank in graph.starts or (
        has_waited and not (status.departure or status.has_failed)
    )


def _blame(graph: WaitGraph, absent: list[Status], *, timed_out: bool) -> Verdict:
    """Blame the absent ranks. One that failed because of another passes the blame on."""
    certain, suspects = graph.certainly_awaited() | graph.starts, absent
    absent = [s for s in absent if s.rank in certain and s.silence != Liveness.UNWATCHED]
    ends = {status.rank for status in absent or suspects}
    reached = [status for status in graph.reached() if status.is_waiting]
    one_of_each_call = {id(graph.awaited[s.rank]): s for s in sorted(reached, key=_waited)}.values()
    direct = [s for s in one_of_each_call if not ends.isdisjoint(graph.awaited[s.rank])]
    wait = longest_wait(direct, graph.statuses.values())
    if not absent:
        return Verdict(Kind.UNDECIDED, evidence=gather(suspects), wait=wait, timed_out=timed_out)

    verdicts = {status.rank: _earlier_verdict(status, graph) for status in absent}
    earlier = {rank: verdict for rank, verdict in verdicts.items() if verdict}
    ranks = (ends - earlier.keys()).union(*(verdict.ranks for verdict in earlier.values()))
    evidence: list[Evidence] = []
    undescribed = set(ranks)
    for found in (found for verdict in earlier.values() for found in verdict.evidence):
        if undescribed.issuperset(found.ranks):
            evidence.append(found)
            undescribed.difference_update(found.ranks)
    evidence += gather(graph.statuses[rank] for rank in sorted(undescribed))
    kind = kind_of_absence(graph.statuses[rank] for rank in ranks)
    if len(earlier) == len(absent) and {v.kind for v in earlier.values()} == {Kind.DEADLOCK}:
        kind = Kind.DEADLOCK
    timed_out = timed_out or any(verdict.timed_out for verdict in earlier.values())
    return Verdict(kind, tuple(sorted(ranks)), tuple(evidence), tuple(earlier), wait, timed_out)


def _waited(status: Status) -> float:
    return status.waited


def _earlier_verdict(status: Status, graph: WaitGraph) -> Verdict | None:
    """A rank's own verdict, unless the ranks that it blamed have come back and now wait."""
    verdict = status.verdict
    if verdict is None or not verdict.ranks:
        return None
    if status.departure or verdict.kind in (Kind.DEADLOCK, Kind.MISMATCH):
        return verdict
    for blamed in (graph.statuses[rank] for rank in verdict.ranks):
        waits = blamed.is_waiting and not (blamed.has_ended or blamed.has_failed)
        if not (waits or blamed.rank in graph.starts):
            return verdict
    return None


def _blame_cycle(graph: WaitGraph) -> Verdict:
    """Blame a minority that is at another line or in another collective, or else all ranks."""
    cycle = [graph.statuses[rank] for rank in graph.on_cycles()]
    ranks = {status.rank for status in cycle}
    handling = {status.rank for status in cycle if status.handling}
    kind = Kind.MISMATCH
    culprits = (ranks & elsewhere(graph.statuses)) or minority(cycle, wait_key)
    if handling and handling != ranks:
        kind, culprits = Kind.ENDED, handling
    elif all(map(waits_for_any, cycle)):
        kind, culprits = Kind.UNDECIDED, set()
    elif not culprits or culprits == ranks or any(map(_is_in_message, cycle)):
        kind, culprits = Kind.DEADLOCK, ranks
    lists = {id(awaited): awaited for awaited in graph.awaited.values()}
    sets = {key: RankSet.of(awaited) for key, awaited in lists.items()}

    def describe(status: Status) -> Activity:
        awaited = None if waits_for_any(status) else sets[id(graph.awaited[status.rank])]
        return replace(activity_of(status), waits_for=awaited)

    rest = [status for status in cycle if status.rank not in culprits]
    evidence = gather([*(status for status in cycle if status.rank in culprits), *rest], describe)
    wait = longest_wait(rest or cycle, graph.statuses.values())
    return Verdict(kind, tuple(sorted(culprits)), evidence, wait=wait, timed_out=True)


def _is_in_message(status: Status) -> bool:
    return status.call is not None and status.call[0].startswith(("send", "recv"))


def _partners(waiter: Status, statuses: Statuses) -> list[Status]:
    """The ranks that take part in a call."""
    call, party = waiter.call, waiter.group or waiter.agreement
    ranks: Iterable[int | None] = party.members if party else [waiter.rank]
    if call and not call[1]:
        ranks = {waiter.rank, *call[2:]}
    return [statuses[rank] for rank in ranks if rank is not None and rank in statuses]


def _last_to_arrive(waiter: Status, statuses: Statuses) -> list[Status]:
    """The partners of a call that have made no later collective in its group."""
    assert waiter.waits_in
    assert waiter.call
    group_id, number = waiter.waits_in, waiter.call[1]
    partners = _partners(waiter, statuses)
    return [s for s in partners if not number or s.groups[group_id].collectives == number]
