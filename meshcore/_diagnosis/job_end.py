"""Why ranks are leaving a job: which of them failed first, and which only followed."""

from dataclasses import replace

from meshcore._diagnosis.evidence import gather
from meshcore._diagnosis.judge import judge, judge_nan, kind_of_absence
from meshcore._diagnosis.mismatch import compare_calls
from meshcore._diagnosis.status import Health, Status, Statuses
from meshcore._diagnosis.verdict import Cause, Departure, Kind, Verdict
from meshcore._diagnosis.wait_graph import WaitGraph
from meshcore._store.liveness import Liveness

#: Ranks that die within this many seconds of one another were killed together.
_SIMULTANEOUS = 0.1


def judge_end(statuses: Statuses) -> Verdict | None:
    """None if no rank is at fault, as when a signal has ended a healthy job."""
    if verdict := judge_nan(statuses):
        return verdict
    gone = sorted((s for s in statuses.values() if s.departure), key=_time)
    terminated = [status for status in gone if _was_terminated(status)]
    if terminated:  # Whatever fails after SIGTERM is caused by that signal.
        gone = [s for s in gone if _time(s) < _time(terminated[0]) or _is_victim(s)]
    victims = [status for status in gone if _is_victim(status)]
    others = [status for status in gone if not _is_victim(status)]
    deaths = [status for status in others if _departure(status).cause == Cause.DIED]
    aborted = [s for s in deaths if s.is_waiting and _may_have_aborted(s)]
    aborted_ranks = {status.rank for status in aborted}
    killed = [s for s in deaths if _departure(s).detail and s.rank not in aborted_ranks]
    crashed = [status for status in others if _departure(status).cause == Cause.EXCEPTION]

    if verdict := compare_calls([*victims, *aborted, *killed], statuses):
        return replace(verdict, wait=None)
    if len(deaths) == len(statuses) and not victims:
        return None  # The whole job was killed.
    if crashed and not (killed and _time(killed[0]) < _time(crashed[0])):
        return _blame(crashed)
    if killed:
        return _blame([s for s in killed if _time(s) <= _time(killed[0]) + _SIMULTANEOUS])
    if victims:
        return _follow_failed_calls(victims, statuses)
    if known := [status for status in aborted if _departure(status).detail]:
        return _blame(known[:1])
    # A launcher has ended the job because a rank exited without reporting why.
    failing = (Cause.EXIT_CODE, Cause.DIED)
    first = [status for status in others if _departure(status).cause in failing]
    if first and terminated:
        return _blame(first)
    return _follow_waits_of_dead(statuses) if first else None


def before_signal(statuses: Statuses, verdict: Verdict | None) -> Statuses | None:
    """If a signal is what ends the job, and not the fault in `verdict`: the ranks as they were."""
    blamed = [statuses[rank] for rank in verdict.ranks] if verdict else []
    if not all(map(_was_terminated, blamed)):
        return None
    if not any(status.signalled or _was_terminated(status) for status in statuses.values()):
        return None
    return {rank: _before_signal(status) for rank, status in statuses.items()}


def _was_terminated(status: Status) -> bool:
    return status.departure is not None and status.departure.cause == Cause.TERMINATED


def _before_signal(status: Status) -> Status:
    if status.earlier:
        return status.earlier
    if status.silence == Liveness.NO_ANSWER:  # The signal may be what has silenced it.
        return replace(status, silence=Liveness.UNWATCHED)
    had_finished = status.departure is not None and status.departure.cause == Cause.CLOSED
    if had_finished or not (status.departure or status.has_failed):
        return status
    return replace(status, departure=None, waits_in=None, verdict=None, waited=0)


def _departure(status: Status) -> Departure:
    assert status.departure
    return status.departure


def _time(status: Status) -> float:
    return _departure(status).time


def _is_victim(status: Status) -> bool:
    """Whether the rank ended because a call failed."""
    raised = _departure(status).cause == Cause.EXCEPTION
    return status.has_failed and (raised or _may_have_aborted(status))


def _may_have_aborted(status: Status) -> bool:
    """Gloo aborts a rank that receives more than it expects, and NCCL's watchdog one that waits."""
    departure = _departure(status)
    return departure.cause == Cause.DIED and departure.detail in ("SIGABRT", None)


def _blame(culprits: list[Status]) -> Verdict:
    culprits = sorted(culprits, key=lambda status: status.rank)
    return Verdict(kind_of_absence(culprits), tuple(s.rank for s in culprits), gather(culprits))


def _follow_failed_calls(victims: list[Status], statuses: Statuses) -> Verdict:
    for raised in (status.verdict for status in victims):
        if raised and raised.kind == Kind.MISMATCH:  # The ranks have found the minority themselves.
            return Verdict(Kind.MISMATCH, raised.ranks, gather(victims))
    verdict = judge(WaitGraph([status.rank for status in victims], statuses))
    timed_out = any(s.group and s.group.health == Health.TIMED_OUT for s in victims)
    if timed_out or verdict.kind in (Kind.DIED, Kind.UNRESPONSIVE, Kind.MISMATCH):
        return verdict
    if verdict.kind == Kind.ENDED and not any(statuses[r].has_failed for r in verdict.ranks):
        return verdict
    # No rank was gone or too late, so the calls failed by themselves.
    failed = [status for status in statuses.values() if status.has_failed]
    return _blame(victims) if len(failed) == 1 else Verdict(Kind.BACKEND, (), gather(victims))


def _follow_waits_of_dead(statuses: Statuses) -> Verdict | None:
    """If the exit codes were lost, the first to end is at fault if another waited for it."""
    first, *rest = sorted((s for s in statuses.values() if s.departure), key=_time)
    waiters = {s.rank: replace(s, departure=None) for s in rest if s.is_waiting}
    graph = WaitGraph(waiters, statuses | waiters)
    needed = first.rank in graph.certainly_awaited() and not first.is_waiting
    return _blame([first]) if needed and _time(rest[0]) > _time(first) else None
