"""The report's lines, from verdicts and the ranks' statuses."""

from collections.abc import Sequence
from dataclasses import replace

from meshcore._diagnosis import stack, wording
from meshcore._diagnosis.evidence import gather
from meshcore._diagnosis.status import Statuses
from meshcore._diagnosis.stragglers import Straggler
from meshcore._diagnosis.verdict import Evidence, Kind, Verdict
from meshcore._util.exits import ABORT_CODE
from meshcore._util.formatting import format_ranks
from meshcore._watchdog import report
from meshcore._watchdog.report import Location, ReportEntry


def of_verdict(verdict: Verdict, statuses: Statuses) -> ReportEntry:
    suspects = verdict.ranks or (verdict.wait.ranks if verdict.wait else ())
    nan_steps = (found.activity.nan_step for found in verdict.evidence)
    nan_step = next((step for step in nan_steps if step is not None), None)
    return ReportEntry(
        kind=verdict.kind,
        ranks=verdict.ranks,
        message=wording.as_report(verdict),
        hosts=tuple(sorted({statuses[rank].process.host for rank in suspects} - {""})),
        nodes=tuple(sorted({statuses[rank].node for rank in suspects} - {""})),
        only_waiting=verdict.only_waiting,
        where=_locations(verdict.evidence, verdict.ranks),
        seconds=round(verdict.wait.seconds, 1) if verdict.wait else 0,
        step=_step(statuses, verdict.ranks) if nan_step is None else nan_step,
    )


def aborted(verdict: Verdict, statuses: Statuses, waited: float) -> ReportEntry:
    message = f"ending the job with exit code {ABORT_CODE}, after {waited:.0f} s without progress."
    entry = of_verdict(verdict, statuses)
    return replace(entry, kind=report.ABORTED, message=message, seconds=round(waited, 1))


def evicted(verdict: Verdict, statuses: Statuses, waited: float) -> ReportEntry:
    what = f"ending {format_ranks(verdict.ranks)}" if verdict.ranks else "aborting all groups"
    message = f"{what}, after {waited:.0f} s without progress. The job goes on from its snapshot."
    return replace(aborted(verdict, statuses, waited), kind=report.EVICTED, message=message)


def terminated(verdict: Verdict, statuses: Statuses, blamed: tuple[int, ...]) -> ReportEntry:
    """`blamed` is from the hang's own verdict, for which more hosts may have been in reach."""
    if blamed and verdict.kind == Kind.UNDECIDED:
        evidence = gather(statuses[rank] for rank in blamed)
        verdict = replace(verdict, kind=Kind.ABSENT, ranks=blamed, evidence=evidence)
    entry = of_verdict(verdict, statuses)
    message = f"a signal is ending the job, while {entry.message}"
    return replace(entry, kind=report.TERMINATED, message=message)


def terminated_elsewhere(statuses: Statuses, evidence: str) -> ReportEntry:
    return ReportEntry(
        kind=report.TERMINATED,
        ranks=(),
        message="a signal is ending the job, while ranks on other hosts are held up.",
        step=_step(statuses, ()),
        evidence=evidence,
    )


def resolved(ranks: tuple[int, ...], statuses: Statuses, seconds: float) -> ReportEntry:
    whom = f" for {format_ranks(ranks)}" if ranks else ""
    return ReportEntry(
        kind=report.RESOLVED,
        ranks=ranks,
        message=f"resolved: the wait{whom} has ended, after {seconds:.0f} s.",
        seconds=round(seconds, 1),
        step=_step(statuses, ranks),
    )


def stalled(statuses: Statuses) -> ReportEntry:
    evidence = gather(statuses[rank] for rank in sorted(statuses))
    seconds = min(status.waited for status in statuses.values())
    return ReportEntry(
        kind=report.STALLED,
        ranks=(),
        message=wording.describe_stall(evidence, seconds),
        seconds=round(seconds, 1),
        step=_step(statuses, ()),
    )


def straggling(late: Straggler, step: int) -> ReportEntry:
    return ReportEntry(
        kind=report.STRAGGLER,
        ranks=(late.rank,),
        message=f"the others keep waiting for a straggler: {late}.",
        hosts=(late.host,),
        seconds=late.seconds_per_step,
        step=step,
    )


def _step(statuses: Statuses, ranks: Sequence[int]) -> int | None:
    """The fewest steps that any of these ranks has finished or, if that is not known, any rank."""
    for among in (ranks, statuses):
        steps = (statuses[rank].steps for rank in among)
        if known := [step for step in steps if step is not None]:
            return min(known)
    return None


def _locations(evidence: Sequence[Evidence], ranks: Sequence[int]) -> tuple[Location, ...]:
    places: dict[int, stack.Place] = {}
    for found in evidence:
        if place := stack.place_in(found.activity.where or ""):
            places |= dict.fromkeys(found.ranks, place)
    return tuple(Location(rank, *places[rank]) for rank in ranks if rank in places)
