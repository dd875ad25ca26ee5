"""`decide`: from every rank's report, what the job does next. All ranks get the same answer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from meshcore._store.identity import Process
from meshcore._util.formatting import format_ranks
from meshcore.elastic._bundles import Size, is_own
from meshcore.elastic._placement import Holdings, holders_of
from meshcore.elastic._settings import Settings
from meshcore.elastic._snapshots import Version
from meshcore.errors import CommError, CommTimeoutError, MeshcoreError, MismatchError


@dataclass(frozen=True)
class Fault:
    """An exception that has left the training function, or the steps before it."""

    text: str
    #: False if communication has failed, or if the rank's groups had been aborted already.
    may_be_bug: bool
    #: torch raises this type for a broken connection too.
    is_runtime_error: bool
    #: Whether it came before the rank had heard of any other's.
    is_first: bool
    has_lost_ranks: bool = False


@dataclass(frozen=True, order=True)
class Tries:
    """The furthest step at which a fault has come, and the faults since the job first got there."""

    step: int = -1
    count: int = 0

    def after_fault(self, step: int) -> "Tries":
        return Tries(step, 1) if step > self.step else Tries(self.step, self.count + 1)


@dataclass(frozen=True)
class Report:
    process: Process
    #: The function's name and settings.
    program: str
    #: Which own state it has.
    slot: int | None
    #: Whether it has joined, and has not yet shown in a snapshot that its state fits the job's.
    is_new: bool = False
    held: dict[Version, dict[str, Size]] = field(default_factory=dict)
    fault: Fault | None = None
    tries: Tries = Tries()
    #: From rank 0: how many processes wait to join.
    waiting: int = 0
    has_waited_out: bool = False
    has_result: bool = False


@dataclass(frozen=True)
class Start:
    """Where training goes on. With no version, that is from the beginning."""

    version: Version | None
    holdings: Holdings
    slots: list[int]


@dataclass(frozen=True)
class Resize:
    """Admit this many newcomers, or make spares of these ranks, or with neither, wait."""

    start: Start
    admit: int = 0
    spares: Sequence[int] = ()


@dataclass(frozen=True)
class Refuse:
    ranks: Sequence[int]
    reason: str


@dataclass(frozen=True)
class Fail:
    error: MeshcoreError
    #: The ranks that raise their own exception in its place.
    origins: Sequence[int] = ()


@dataclass(frozen=True)
class ShareResult:
    src: int


Plan = Start | Resize | Refuse | Fail | ShareResult


def decide(reports: Sequence[Report], settings: Settings) -> Plan:
    if finished := [rank for rank, report in enumerate(reports) if report.has_result]:
        return ShareResult(finished[0])
    start = _check_programs(reports) or _check_faults(reports, settings) or _find_start(reports)
    if not isinstance(start, Start):
        return start
    size = len(reports)
    usable = settings.usable(size + reports[0].waiting)
    if usable == size:
        return start
    if usable > size:
        return Resize(start, admit=usable - size)
    if usable:
        return Resize(start, spares=_spares(reports, size - usable))
    if any(report.has_waited_out for report in reports):
        return Fail(
            CommTimeoutError(
                f"The job has {size} rank(s) left, too few for {settings.describe_sizes()}, and "
                "not enough newcomers came within the world's timeout. Restart the job."
            )
        )
    return Resize(start)


def _check_programs(reports: Sequence[Report]) -> Refuse | Fail | None:
    program = min(reports, key=lambda report: report.is_new).program
    differing = [rank for rank, report in enumerate(reports) if report.program != program]
    if not differing:
        return None
    reason = f"runs {reports[differing[0]].program}, and the job runs {program}"
    if all(reports[rank].is_new for rank in differing):
        return Refuse(differing, f"it {reason}")
    return Fail(MismatchError(f"rank {differing[0]} {reason}.", ranks=differing))


def _check_faults(reports: Sequence[Report], settings: Settings) -> Refuse | Fail | None:
    faults = {rank: report.fault for rank, report in enumerate(reports) if report.fault}
    if not faults:
        return None
    first = max(faults, key=lambda rank: faults[rank].is_first)
    if not any(fault.has_lost_ranks for fault in faults.values()):
        origins = _origins(faults)
        new = [rank for rank, report in enumerate(reports) if report.is_new]
        if 0 < len(new) < len(reports):
            refused = [rank for rank in origins if rank in new] or new
            cause = faults[refused[0] if refused[0] in origins else first].text
            return Refuse(refused, f"it could not take up the tracked state ({cause})")
        if origins:
            who, text = reports[origins[0]].process, faults[origins[0]].text
            message = f"{who} has raised {text}\nNo lost rank explains that, so the job ends."
            return Fail(CommError(message, ranks=origins), origins)
    tries = max(report.tries for report in reports)
    if tries.count >= settings.max_tries:
        return Fail(
            CommError(
                f"The job has failed {tries.count} times without getting past step {tries.step}, "
                f"and max_tries is {settings.max_tries}. The last time: {faults[first].text}\nLook "
                "for what is particular to that step, such as its samples or its memory."
            )
        )
    return None


def _origins(faults: dict[int, Fault]) -> list[int]:
    """The ranks whose exception is the script's own. A late rank may have met the same bug."""
    bugs = [fault for fault in faults.values() if fault.may_be_bug]
    if any(fault.is_first and not fault.may_be_bug for fault in faults.values()):
        # A failed call breaks its group at once, so torch's errors on other ranks follow from it.
        bugs = [fault for fault in bugs if not fault.is_runtime_error]
    texts = {fault.text for fault in bugs}
    return [rank for rank, fault in faults.items() if fault.text in texts]


def _find_start(reports: Sequence[Report]) -> Start | Fail:
    """The latest snapshot that is whole."""
    versions = sorted({version for report in reports for version in report.held}, reverse=True)
    for version in versions:
        holdings = [report.held.get(version, {}) for report in reports]
        if len(holders_of(holdings)) == version.bundles:
            return Start(version, holdings, _slots(reports, holdings))
    are_all_new = all(report.is_new for report in reports)
    if not are_all_new and all(version.is_initial for version in versions):
        return Start(None, [{} for _ in reports], list(range(len(reports))))
    of_step = f" of step {versions[0].step}" if versions else ""
    return Fail(
        CommError(
            f"The job cannot go on: every copy of a shard of the snapshot{of_step} was on the "
            f"ranks that were lost. {format_ranks(range(len(reports))).capitalize()} hold only the "
            "rest. Restart the job from a checkpoint."
        )
    )


def _slots(reports: Sequence[Report], holdings: Holdings) -> list[int]:
    """While ranks are missing, each keeps its own state. Otherwise that goes by the rank."""
    count = sum(map(is_own, holders_of(holdings)))
    if len(reports) >= count:
        return list(range(len(reports)))
    keepers = {report.slot: rank for rank, report in enumerate(reports)}
    kept = {rank: slot for slot, rank in keepers.items() if slot is not None and slot < count}
    free = iter(sorted(set(range(count)).difference(kept.values())))
    return [kept[rank] if rank in kept else next(free) for rank in range(len(reports))]


def _spares(reports: Sequence[Report], count: int) -> list[int]:
    """They come from the hosts with the fewest ranks, so that whole hosts go on."""
    hosts = [report.process.host_id for report in reports]
    ranks_on = Counter(hosts)
    return sorted(range(len(hosts)), key=lambda rank: (ranks_on[hosts[rank]], -rank))[:count]
