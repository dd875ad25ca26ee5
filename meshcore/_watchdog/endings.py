"""When ranks leave a job: each stays for a moment, so that one of them can say why."""

import time
from collections.abc import Iterator
from dataclasses import replace

from meshcore._diagnosis.job_verdict import judge_end
from meshcore._diagnosis.status import Status
from meshcore._diagnosis.verdict import Cause, Departure, Kind, Verdict
from meshcore._torch import waits
from meshcore._util.wording import name_error
from meshcore._watchdog import report
from meshcore._watchdog.hangs import STORE_NOTE, rank_zero_without_store
from meshcore._watchdog.member import Claim, Fault, Member
from meshcore._watchdog.observing import own_groups
from meshcore._watchdog.observing.observer import Observer
from meshcore.errors import CommError, MismatchError

#: The longest that a process is held. Three seconds are promised.
LONGEST_HOLD = 2.7
# Ranks that fail together are not quite in step.
_GATHERING = 0.2
_GRACE = 1.3
_LONGEST_ERROR = 200

VICTIMS = (Cause.BROKEN_CONNECTION, Cause.TIMEOUT)


def last_status(observer: Observer, error: BaseException | None, *, killed: bool) -> Status:
    """How a rank stands that leaves by `error`, by SIGTERM, or well."""
    if error is None:
        departure = Departure(True, "SIGTERM", Cause.SIGNAL)
        status = observer.status(settled=float("inf"))
        return replace(
            status, departure=departure if killed else Departure(False, cause=Cause.FINISHED)
        )
    broken = next(filter(_is_broken_connection, _chain(error)), None)
    failure = own_groups.failure_behind(error) or broken
    if isinstance(error, KeyboardInterrupt):
        cause, failure = Cause.SIGNAL, None
    elif failure:
        cause = Cause.TIMEOUT if waits.is_timeout(failure) else Cause.BROKEN_CONNECTION
    else:
        cause = Cause.EXIT_CODE if isinstance(error, SystemExit) else Cause.EXCEPTION
    text = name_error(error)
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        text = f"exit code {error.code}"
    status = observer.status_after(broken or error, in_call=failure is not None)
    if isinstance(failure, CommError | MismatchError) and failure.ranks:
        kind = Kind.MISMATCH if isinstance(failure, MismatchError) else Kind.ABSENT
        status = replace(status, verdict=Verdict(kind, failure.ranks))
    return replace(status, departure=Departure(True, text[:_LONGEST_ERROR].rstrip("."), cause))


def explain_end(member: Member, deadline: float) -> None:
    """Judge, or else wait for a verdict that took this rank's present status into account."""
    published = member.answer()
    while time.monotonic() < deadline:
        old, current = member.read_claim("ending")
        if old and current and old.ended and (old.fault or old.survey > published):
            return
        if not (old and current) or old.ended:
            claim = Claim(member.rank, member.token, published)
            if member.channel.swap("ending", old, claim):
                _judge(member, claim)
                return
        _pause(member, 0.05 + member.job.size / 10_000)


def explain_without_store(member: Member) -> None:
    """Only the deputy speaks, and only of rank 0."""
    rank_zero, own = rank_zero_without_store(member), member.status()
    if not member.is_deputy or member.explained or (rank_zero.terminated and own.terminated):
        return
    if rank_zero.departure and rank_zero.departure.cause in VICTIMS:
        return
    statuses = {0: rank_zero, member.rank: replace(own, waits_in=None, hidden_wait=None)}
    verdict = judge_end(statuses)
    if verdict is None or verdict.kind == Kind.BACKEND:
        return
    member.explained = True
    if not _was_announced(verdict.kind, verdict.ranks, member.standing_fault):
        report.write(report.Entry.of(verdict, statuses, STORE_NOTE), member.settings.report)


def _judge(member: Member, claim: Claim) -> None:
    channel = member.channel
    _pause(member, _GATHERING)
    survey = channel.surveys() + 1
    statuses = channel.survey(range(member.job.size), lambda s: _pause(member, s), _GRACE)
    fault = None
    if verdict := judge_end(statuses):
        fault, (hang, current) = (verdict.kind, verdict.ranks), member.read_claim("hang")
        if not _was_announced(*fault, hang.fault if hang and current else None):
            entry = report.Entry.of(verdict, statuses)
            member.announce(entry, rank_zero_answers=statuses[0].survey >= survey)
        member.explained = True
    channel.swap("ending", claim, replace(claim, survey=survey, ended=True, fault=fault))


def _was_announced(kind: Kind, ranks: tuple[int, ...], hang: Fault | None) -> bool:
    """A hang that ends in timeouts is one fault. The death of a rank that was only busy is news."""
    if hang is None:
        return False
    return kind not in (Kind.DIED, Kind.ENDED) or (hang[0] != Kind.ABSENT and hang[1] == ranks)


def _pause(member: Member, seconds: float) -> None:
    end = time.monotonic() + seconds
    while (remaining := end - time.monotonic()) > 0:
        member.listen(remaining)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_broken_connection(error: BaseException) -> bool:
    return isinstance(error, CommError | MismatchError) or waits.is_broken_connection(error)
