"""`HangJudge`: of the ranks that have waited too long, one asks all the others and reports."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from meshcore._control.identity import digest
from meshcore._diagnosis.job_verdict import JobVerdict, Statuses, judge_hang, overdue
from meshcore._diagnosis.status import Status
from meshcore._diagnosis.verdict import Cause, Kind
from meshcore._util.exit_code import ABORT_CODE
from meshcore._util.wording import name_ranks
from meshcore._watchdog import report
from meshcore._watchdog.channel import grace_for
from meshcore._watchdog.member import Claim, Fault, Member

# A judge renews its claim this often. One that misses several is replaced.
_RENEWAL, _EXPIRY = 2.0, 8.0
_LONGEST_BETWEEN_SURVEYS = 60.0
_STORE_SILENCE = 3.0
# A wait also ends when its call fails. By this time the rank has then left.
_TIME_TO_FAIL = 2.0
_LATE = (Kind.ABSENT, Kind.UNRESPONSIVE)

STORE_NOTE = "\n  The store, which runs on rank 0's host, does not answer: no other rank was asked."


@dataclass
class _Case:
    """A wait that this rank judges."""

    began: float
    #: The observer's, during this rank's own wait.
    serial: int
    #: None if the store is out of reach.
    claim: Claim | None
    fault: Fault | None = None
    #: Another fault that a survey has found, and when.
    suspected: tuple[Fault, float] | None = None
    #: A repeat is announced only once it has lasted twice as long as any before.
    announced: bool = False
    #: The key under which the longest such wait so far is kept.
    history: str = ""
    next_survey: float = 0


class HangJudge:
    def __init__(self, member: Member, pause: Callable[[float], None]) -> None:
        self._member, self._pause = member, pause
        self._case: _Case | None = None
        self._next_try = self._last_overdue = 0.0
        self._others_claim: tuple[Claim | None, float] = None, 0
        self._examined: tuple[int, bool] = -1, False

    def tick(self) -> None:
        if self._is_overdue():
            self._last_overdue = time.monotonic()
        elif time.monotonic() - self._last_overdue > _TIME_TO_FAIL:
            self._member.standing_fault = None
        if self._member.store_failed is not None or (self._case and not self._case.claim):
            self._without_store()
            return
        if self._case is None and self._is_overdue() and time.monotonic() >= self._next_try:
            self._try_to_claim()
        if (case := self._case) and time.monotonic() >= case.next_survey:
            self._examine(case)
        elif case:
            if case.serial not in (self._member.observer.serial, -1):
                case.serial, case.next_survey = -1, 0
            self._renew(case)

    def finish(self) -> None:
        """This rank ends well, so its wait has ended. The job may be gone too soon to ask."""
        if self._case:
            self._close(self._case, resolved=True)

    def _is_overdue(self) -> bool:
        observer = self._member.observer
        if observer.idle < self._member.settings.overdue:
            return False
        if self._examined[0] != observer.serial:
            waiting = self._member.status().is_waiting
            self._examined = observer.serial, waiting
        return self._examined[1] and observer.idle >= self._member.settings.overdue

    def _try_to_claim(self) -> None:
        member, now = self._member, time.monotonic()
        self._next_try = now + 1 + member.job.size / 1000
        old, current = member.read_claim("hang")
        standing = old if old and current and not old.ended else None
        member.standing_fault = standing.fault if standing else None
        if standing != self._others_claim[0]:
            self._others_claim = standing, now
        expired = now - self._others_claim[1] > _EXPIRY + grace_for(member.job.size)
        if standing and standing.token != member.token and not expired:
            return
        fault = standing.fault if standing else None
        claim = Claim(member.rank, member.token, member.channel.surveys(), fault=fault)
        if member.channel.swap("hang", old, claim):
            began = now - member.observer.idle
            self._case = _Case(began, member.observer.serial, claim, fault, announced=bool(fault))

    def _renew(self, case: _Case, *, at_once: bool = False) -> bool:
        member, now = self._member, time.monotonic()
        if case.claim and (at_once or now >= self._next_try):
            self._next_try, survey = now + _RENEWAL, member.channel.store.add("surveys", 1)
            renewed = replace(
                case.claim, survey=survey, fault=case.fault if case.announced else None
            )
            if not member.channel.swap("hang", case.claim, renewed):
                self._case = None
            case.claim = renewed
        return self._case is not None

    def _examine(self, case: _Case) -> None:
        member, settings = self._member, self._member.settings
        size = member.job.size
        statuses = member.channel.survey(range(size), self._pause, grace_for(size))
        member.observer.sample()
        if not self._renew(case, at_once=True):
            return
        now, own_wait_stands = time.monotonic(), member.observer.serial == case.serial
        if not overdue(statuses, settings.overdue):
            self._close(case, resolved=not any(map(_has_failed, statuses.values())))
            return
        case.next_survey = now + 1
        if (verdict := judge_hang(statuses, settings.overdue)) is None:
            return
        fault = verdict.kind, verdict.ranks
        if not (case.fault and is_same_fault(case.fault, fault)):
            if (case.fault or not own_wait_stands) and not self._is_confirmed(case, fault):
                return
            case.fault, case.announced = fault, False
            case.history = f"history/{_signature(verdict, statuses)}"
        case.suspected = None
        waited = max(statuses[rank].waited for rank in overdue(statuses, settings.overdue))
        due = settings.abort_after
        if not case.announced:
            due = min(due, 2 * (member.channel.get(case.history, float) or 0))
            if waited >= due:
                entry, case.announced = report.Entry.of(verdict, statuses), True
                member.standing_fault = case.fault
                self._renew(case, at_once=True)
                member.announce(entry, rank_zero_answers=not statuses[0].silent)
                due = settings.abort_after
        if waited >= settings.abort_after:
            report.say(_ending(waited))
            member.abort_job(tuple(rank for rank in verdict.ranks if statuses[rank].silent))
        interval = min(max(waited / 8, 2), _LONGEST_BETWEEN_SURVEYS)
        case.next_survey = now + min(interval, due - waited)

    def _is_confirmed(self, case: _Case, fault: Fault) -> bool:
        """While a wait ends, each rank in its chain is briefly the one that the rest wait for."""
        now = time.monotonic()
        if not (case.suspected and case.suspected[0] == fault):
            case.suspected = fault, now
        case.next_survey = case.suspected[1] + self._member.settings.overdue * (fault[0] in _LATE)
        return now >= case.next_survey

    def _close(self, case: _Case, *, resolved: bool) -> None:
        member, self._case = self._member, None
        seconds = time.monotonic() - case.began
        if resolved and case.fault and case.announced:
            member.standing_fault = None
            ranks = case.fault[1]
            whom = f" for {name_ranks(ranks)}" if ranks else ""
            message = f"resolved: the wait{whom} has ended, after {seconds:.0f} s."
            entry = report.Entry(
                kind="resolved", ranks=ranks, message=message, seconds=round(seconds, 1)
            )
            member.announce(entry, rank_zero_answers=True)
        if case.claim and member.store_failed is None:
            if resolved and case.history and case.announced:
                member.channel.put(case.history, seconds)
            fault = None if resolved else case.claim.fault
            member.channel.swap("hang", case.claim, replace(case.claim, ended=True, fault=fault))

    def _without_store(self) -> None:
        member, case, observer = self._member, self._case, self._member.observer
        if case and case.serial != observer.serial:
            if case.serial != -1:
                case.serial, case.next_survey = -1, time.monotonic() + _TIME_TO_FAIL
            if time.monotonic() >= case.next_survey:
                self._close(case, resolved=True)
            return
        silence = time.monotonic() - (member.store_failed or time.monotonic())
        if not (self._is_overdue() and (member.store_closed or silence > _STORE_SILENCE)):
            return
        known = member.standing_fault
        if member.is_deputy and not (known and known[1] == (0,)):
            statuses = {0: rank_zero_without_store(member), member.rank: member.status()}
            kind = Kind.ENDED if statuses[0].departure else Kind.UNRESPONSIVE
            verdict = JobVerdict(Kind.DIED if statuses[0].dead else kind, (0,), (member.rank,))
            began, fault = time.monotonic() - observer.idle, (verdict.kind, verdict.ranks)
            self._case = _Case(began, observer.serial, None, fault, announced=True)
            member.standing_fault = fault
            report.write(report.Entry.of(verdict, statuses, STORE_NOTE), member.settings.report)
        # The deputy's verdict comes first, since a rank that ends here breaks its call.
        if min(observer.idle - member.settings.abort_after, silence - _STORE_SILENCE) >= 1:
            if member.is_deputy:
                report.say(_ending(observer.idle))
            member.exit()


def rank_zero_without_store(member: Member) -> Status:
    known = member.rank_zero
    dead = member.store_closed and member.job.in_rank_zero and not known.terminated
    return known if known.departure else Status(known.process, silent=True, dead=dead)


def is_same_fault(old: Fault, new: Fault) -> bool:
    """A busy rank may hold the interpreter's lock now and then, and late ranks come one by one."""
    alike = old[0] == new[0] or (old[0] in _LATE and new[0] in _LATE)
    return alike and set(new[1]) <= set(old[1])


def _has_failed(status: Status) -> bool:
    return status.dead if not status.departure else status.departure.cause != Cause.FINISHED


def _signature(verdict: JobVerdict, statuses: Statuses) -> str:
    """The same for a wait that comes back, as for each epoch's evaluation."""
    functions = {
        (statuses[rank].where or "").partition(" in ")[2].partition(" ")[0]
        for rank in verdict.ranks
    }
    waiter = statuses[min(verdict.held_up)]
    return digest((verdict.kind, verdict.ranks, sorted(functions), waiter.where))


def _ending(waited: float) -> str:
    return f"ending the job with exit code {ABORT_CODE}, after {waited:.0f} s without progress."
