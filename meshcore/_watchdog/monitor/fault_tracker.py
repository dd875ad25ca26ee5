"""`FaultTracker`: decides when to announce a verdict, close a hang, or end the job.

The caller passes in the statuses and the time, so this needs no store and no clock.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from meshcore._diagnosis.excuses import mark_excused, seconds_unexcused
from meshcore._diagnosis.job_end import before_signal, judge_end
from meshcore._diagnosis.judge import judge_hang, overdue, without_unproved_waits
from meshcore._diagnosis.status import Status, Statuses
from meshcore._diagnosis.verdict import LATE, Cause, Kind, Verdict
from meshcore._watchdog.bus import Fault, Known
from meshcore._watchdog.monitor import entries
from meshcore._watchdog.report import ReportEntry
from meshcore._watchdog.settings import Settings
from meshcore._watchdog.timeouts import TIMEOUTS


@dataclass
class _Hang:
    began: float
    fault: Fault | None = None
    announced: bool = False
    #: A different fault that is not yet confirmed, and when a survey first found it.
    suspected: tuple[Fault, float] | None = None
    #: Identifies a wait that recurs, such as the one for each epoch's evaluation.
    signature: object = None
    #: The timeout of the call that waits.
    timeout: float | None = None


@dataclass(frozen=True)
class NextStep:
    #: Seconds until the next survey. None if no rank is waiting.
    again_in: float | None = None
    #: If the job or its ranks at fault must be ended: the line that says so.
    abort: ReportEntry | None = None


class FaultTracker:
    def __init__(self, announce: Callable[[ReportEntry], None]) -> None:
        self.known = Known()
        self._announce = announce
        self._hang: _Hang | None = None
        #: The longest duration of each recurring wait. It is announced again only at twice that.
        self._longest: dict[object, float] = {}
        #: By rank: until when a wait that a survey has found expected may have stayed so.
        self._excused_until: dict[int, float] = {}
        self._inherits_excuses = False
        self._stalls: set[frozenset[str | None]] = set()

    def adopt(self, known: Known) -> None:
        """Replace the state, because another monitor has judged or the job has restarted."""
        self.known, self._hang = known, None
        self._inherits_excuses = known.has_expected_waits

    def examine_hang(
        self, statuses: Statuses, settings: Settings, now: float, *, is_elastic: bool = False
    ) -> NextStep:
        statuses = without_unproved_waits(statuses)
        has_long_waits = bool(overdue(statuses, settings.overdue))
        unexcused = self._seconds_unexcused(statuses, settings, now)
        statuses = mark_excused(statuses, unexcused, settings.overdue)
        late = overdue(statuses, settings.overdue)
        waited = max((min(statuses[r].waited, unexcused.get(r, inf)) for r in late), default=0)
        # An expected wait is surveyed again, since its block may end or its rank may die.
        without_fault = NextStep(settings.overdue / 2 if has_long_waits else None)
        hang = self._hang
        if hang is None and (late or self.known.is_waiting):
            fault = self.known.hang if self.known.is_waiting else None
            hang = self._hang = _Hang(now - waited, fault, announced=fault is not None)
        if hang is None:
            return without_fault
        if not late:
            self._close(hang, statuses, now)
            return without_fault
        verdict = judge_hang(statuses, settings.overdue)
        if verdict is None:
            return NextStep(TIMEOUTS.confirmation)
        delay = self._confirm_fault(hang, verdict, statuses, settings, now)
        if delay > 0:
            return NextStep(delay)
        due = settings.abort_after
        if not hang.announced:
            due = min(due, 2 * self._longest.get(hang.signature, 0))
            if waited >= due:
                self._announce_hang(hang, verdict, statuses)
                due = settings.abort_after
        if waited >= settings.abort_after:
            end = (
                entries.evicted if is_elastic and _can_heal(verdict, statuses) else entries.aborted
            )
            return NextStep(abort=end(verdict, statuses, waited))
        interval = max(waited / 8, TIMEOUTS.shortest_survey_interval)
        return NextStep(min(interval, TIMEOUTS.longest_survey_interval, due - waited))

    def examine_stall(self, statuses: Statuses, settings: Settings) -> None:
        """Warn if no rank waits, makes calls or moves. Each set of lines is reported once."""
        lines = frozenset(status.where for status in statuses.values())
        if lines not in self._stalls and all(_stands(s, settings) for s in statuses.values()):
            self._stalls.add(lines)
            self._announce(entries.stalled(statuses))

    def examine_end(self, statuses: Statuses, settings: Settings, *, last_chance: bool) -> bool:
        """Judge a job with a failed rank. Returns False if a second survey may do better."""
        if self.known.ending is not None:
            return True
        verdict = judge_end(statuses)
        if self._ends_a_hang(statuses, verdict, settings) or verdict is None:
            return True
        if not (verdict.ranks or last_chance):
            return False
        if self._is_new_fault(verdict, statuses):
            self._announce(entries.of_verdict(verdict, statuses))
        self.known = replace(self.known, ending=verdict.ranks)
        return True

    def _ends_a_hang(self, statuses: Statuses, end: Verdict | None, settings: Settings) -> bool:
        """Whether a signal is ending a job that was hanging. That is announced once."""
        if (earlier := before_signal(statuses, end)) is None:
            return False
        earlier = without_unproved_waits(earlier)
        earlier = mark_excused(earlier, seconds_unexcused(earlier), settings.lingering)
        if (hang := judge_hang(earlier, settings.lingering)) is None:
            return False
        if not self.known.terminated:
            blamed = self.known.hang[1] if self.known.hang and self.known.is_waiting else ()
            self._announce(entries.terminated(hang, earlier, blamed))
        has_ended = any(status.departure for status in statuses.values())
        self.known = replace(self.known, terminated=True, ending=hang.ranks if has_ended else None)
        return True

    def _seconds_unexcused(
        self, statuses: Statuses, settings: Settings, now: float
    ) -> dict[int, float]:
        """An excuse is remembered, for when its block has ended or its rank cannot be asked."""
        waiting = set(overdue(statuses, 0))
        if self._inherits_excuses:
            self._excused_until, self._inherits_excuses = dict.fromkeys(waiting, now), False
        self._excused_until = {
            rank: until
            for rank, until in self._excused_until.items()
            if rank in waiting and statuses[rank].waited > now - until
        }
        for rank, since in seconds_unexcused(statuses).items():
            if since == 0 and rank in waiting:  # It may stay so until the next survey.
                self._excused_until[rank] = now + settings.overdue / 2
        remembered = {rank: max(now - until, 0) for rank, until in self._excused_until.items()}
        is_recent = any(since <= settings.overdue for since in remembered.values())
        self.known = replace(self.known, has_expected_waits=is_recent)
        return seconds_unexcused(statuses, remembered)

    def _confirm_fault(
        self, hang: _Hang, verdict: Verdict, statuses: Statuses, settings: Settings, now: float
    ) -> float:
        """Accept the verdict's fault, or return for how many more seconds it must persist first.

        While a wait is ending, each rank in the chain is briefly the one that holds up the rest.
        """
        fault = verdict.kind, verdict.ranks
        if hang.fault and _is_same_fault(hang.fault, fault):
            hang.suspected = None
            return 0
        if not (hang.suspected and hang.suspected[0] == fault):
            hang.suspected = fault, now
        just_moved = any(0 < statuses[r].waited < settings.settled for r in verdict.ranks)
        needed = TIMEOUTS.confirmation if just_moved else 0
        if hang.fault and verdict.kind in LATE:
            needed = max(min(settings.overdue, settings.abort_after - (now - hang.began)), needed)
        remaining = hang.suspected[1] + needed - now
        if remaining > 0:
            return remaining
        hang.fault, hang.announced, hang.suspected = fault, False, None
        hang.signature = _signature(verdict, statuses)
        hang.timeout = verdict.wait.timeout if verdict.wait else None
        return 0

    def _announce_hang(self, hang: _Hang, verdict: Verdict, statuses: Statuses) -> None:
        hang.announced = True
        explained = self.known.ending
        if explained is None or not set(verdict.ranks) <= set(explained):
            self._announce(entries.of_verdict(verdict, statuses))
        self.known = replace(self.known, hang=hang.fault, is_waiting=True)

    def _close(self, hang: _Hang, statuses: Statuses, now: float) -> None:
        seconds, self._hang = now - hang.began, None
        self.known = replace(self.known, is_waiting=False)
        failed = any(_has_failed_within(status, seconds) for status in statuses.values())
        if failed or not (hang.fault and hang.announced) or _was_aborted(hang, statuses, seconds):
            return
        self._announce(entries.resolved(hang.fault[1], statuses, seconds))
        self._longest[hang.signature] = seconds
        self.known = replace(self.known, hang=None)

    def _is_new_fault(self, verdict: Verdict, statuses: Statuses) -> bool:
        """Timeouts that end an announced hang are the same fault. A busy rank's death is new."""
        if self.known.hang is None:
            return True
        kind, ranks = self.known.hang
        if others := set(verdict.ranks) - set(ranks):
            # Ranks that were only waiting get killed by a timeout, or by whoever cancels the job.
            return verdict.kind != Kind.DIED or not all(statuses[r].is_waiting for r in others)
        return verdict.kind in (Kind.DIED, Kind.ENDED) and kind == Kind.ABSENT


def _can_heal(verdict: Verdict, statuses: Statuses) -> bool:
    """A bug would only come again, and the loss of most ranks would lose the snapshots."""
    is_bug = verdict.kind in (Kind.MISMATCH, Kind.DEADLOCK, Kind.NAN)
    return not is_bug and 2 * len(verdict.ranks) <= len(statuses)


def _stands(status: Status, settings: Settings) -> bool:
    since_expected = inf if status.since_expected is None else status.since_expected
    if status.is_waiting or status.is_unknown or status.departure:
        return False
    idle = min(status.waited, since_expected)
    return idle >= settings.stalled and status.still >= settings.stalled / 2


def _is_same_fault(old: Fault, new: Fault) -> bool:
    """Late ranks arrive one by one, and a busy one may hold the GIL at times: still one fault."""
    alike = old[0] == new[0] or (old[0] in LATE and new[0] in LATE)
    return alike and set(new[1]) <= set(old[1])


def _has_failed_within(status: Status, seconds: float) -> bool:
    departure = status.departure
    if departure and (departure.cause != Cause.CLOSED or departure.detail):
        return True
    return status.is_unknown or (
        status.since_failure is not None and status.since_failure < seconds
    )


def _was_aborted(hang: _Hang, statuses: Statuses, seconds: float) -> bool:
    """At its timeout NCCL aborts a call, which then looks finished, though no peer has moved."""
    assert hang.fault
    has_timed_out = hang.timeout is not None and seconds >= 0.9 * hang.timeout
    return has_timed_out and any(statuses[rank].waited > seconds / 2 for rank in hang.fault[1])


def _signature(verdict: Verdict, statuses: Statuses) -> object:
    places = (statuses[rank].where or "" for rank in verdict.ranks)
    functions = frozenset(place.partition(" in ")[2].partition(" ")[0] for place in places)
    return verdict.kind, verdict.ranks, functions, verdict.wait and verdict.wait.where
