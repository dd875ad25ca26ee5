"""The English of a job's verdict, and of what its ranks are doing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from meshcore._control.identity import name_hosts, name_with_hosts
from meshcore._diagnosis.job_verdict import JobVerdict, Statuses, call_made
from meshcore._diagnosis.status import Status
from meshcore._diagnosis.verdict import Kind
from meshcore._util.wording import name_ranks, printable

_MOST_LINES = 6


def describe(verdict: JobVerdict, statuses: Statuses) -> str:
    culprits = [statuses[rank] for rank in verdict.ranks]
    waiters = [statuses[rank] for rank in verdict.held_up]
    if verdict.kind == Kind.MISMATCH and waiters:
        lines = _mismatch(verdict, waiters, culprits)
    elif verdict.kind == Kind.DEADLOCK and waiters:
        lines = _lines(culprits, lambda status: _awaiting(status, verdict.awaited[status.rank]))
        lines.append("No rank is free to end these waits. Make the calls come in the same order.")
    elif verdict.kind == Kind.ALL_PRESENT:
        hosts = name_hosts(statuses[rank].process for rank in _members(waiters[0]))
        lines = [f"Every rank has made the call. Suspect the network, or a device, of {hosts}."]
    else:
        lines = _lines(culprits, _absence if waiters else activity)
    if verdict.kind == Kind.DIED:
        lines += _last_calls(culprits, statuses)
    if verdict.kind == Kind.BACKEND:
        lines = _lines([s for s in statuses.values() if s.departure], activity)
    if set(verdict.only_waiting) - set(verdict.held_up):
        lines.append(f"Only waiting: {name_ranks(verdict.only_waiting)}.")
    return "\n  ".join(map(printable, [_headline(verdict, waiters), *lines]))


def name_call(status: Status, *, exact: bool = True) -> str:
    """The call that a rank waits in. Unless `exact`, ranks in like calls get one text."""
    group = status.group
    if not (group and group.call):
        return status.agreement.purpose if status.agreement else str(status.hidden_wait)
    operation, number, dst, src = group.call
    detail = f" {number:,}" if number else ""
    detail += f" to rank {dst}" * (dst is not None) + f" from rank {src}" * (src is not None)
    return f"{operation}{detail * exact} on {group.label}"


def activity(status: Status, *, exact: bool = True) -> str:
    """What a rank is doing, to follow its name."""
    if status.departure:
        where = f", at {status.where}" if status.where and status.departure.error else ""
        return f"{status.departure}{where}"
    if status.dead:
        return "has died: it was killed, or it crashed outside Python"
    if status.silent and not status.process.host:
        return "has never answered: it died at start-up, or it runs without the watchdog"
    if status.silent:
        return (
            "does not answer: it has died, is frozen, holds the interpreter's lock, or is cut off"
        )
    at = f"at {status.where}" if status.where else "outside the user's code"
    return f"is in {name_call(status, exact=exact)}, {at}" if status.is_waiting else f"is {at}"


def grouped(statuses: Iterable[Status], text: Callable[[Status], str]) -> dict[str, list[Status]]:
    found = defaultdict(list)
    for status in statuses:
        found[text(status)].append(status)
    return found


def _headline(verdict: JobVerdict, waiters: Sequence[Status]) -> str:
    if not waiters:
        if verdict.kind == Kind.BACKEND:
            return "the job has failed, although no rank died or was late."
        return f"the job has failed, and the cause lies with {name_ranks(verdict.ranks)}."
    first, ranks = waiters[0], name_ranks(verdict.held_up)
    if first.departure:
        return f"{ranks} gave up waiting in {name_call(first)}."
    timeout = first.group and first.group.timeout
    have = "has" if len(waiters) == 1 else "have"
    return f"{ranks} {have} waited {first.waited:.0f} s in {name_call(first)}." + (
        f" The timeout is {timeout:g} s." if timeout else ""
    )


def _lines(statuses: Iterable[Status], text: Callable[[Status], str]) -> list[str]:
    lines = [
        f"{alike[0].process} {said}."
        if len(alike) == 1
        else f"{name_with_hosts([status.process for status in alike])}: each {said}."
        for said, alike in grouped(statuses, text).items()
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"And {len(lines) - _MOST_LINES} more such lines."]
    return lines


def _absence(status: Status) -> str:
    return activity(status) if status.has_ended else f"has not made the call: it {activity(status)}"


def _awaiting(status: Status, awaited: list[int]) -> str:
    peers = "peers that torch does not show" if status.hidden_wait else name_ranks(awaited)
    return f"{activity(status)}, and waits for {peers}"


def _members(waiter: Status) -> list[int]:
    if waiter.group and waiter.group.call and not waiter.group.call[1]:
        return [waiter.rank, *(peer for peer in waiter.group.call[2:] if peer is not None)]
    party = waiter.group or waiter.agreement
    return list(party.members) if party else [waiter.rank]


def _name_made(status: Status, call: tuple[str, int] | None) -> str:
    if call is None or (made := call_made(status, call)) is None:
        return "no collective that is on record"
    return (
        f"{made[0]} {call[1]:,}{f' of {made[1]}' * bool(made[1])} on {status.groups[call[0]].label}"
    )


def _mismatch(verdict: JobVerdict, waiters: list[Status], culprits: list[Status]) -> list[str]:
    def called(status: Status) -> str:
        group = status.group
        own = (str(status.waits_in), group.call[1]) if group and group.call else None
        where = f", at {status.where}" if status.where else ""
        return f"called {_name_made(status, verdict.differ_in or own)}{where}"

    rest = [status for status in waiters if status.rank not in verdict.ranks]
    advice = "The calls differ. Every member of a group must make the same ones, in one order."
    return [*_lines(culprits, called), *_lines(rest, called), advice]


def _last_calls(dead: list[Status], statuses: Statuses) -> list[str]:
    """Gloo aborts a rank that receives more than it expects, which may be the innocent one."""
    ranks = {status.rank for status in dead}
    survivors = [s for s in statuses.values() if s.last_call and s.rank not in ranks]
    lines = _lines(survivors, lambda status: f"last called {_name_made(status, status.last_call)}")
    hint = "If it died inside such a call, a mismatch of sizes may be the cause. Else read its log."
    return [*lines, hint] if lines else []
