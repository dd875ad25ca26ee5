"""Turning statuses into the evidence that a verdict shows."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from meshcore._diagnosis.status import Status
from meshcore._diagnosis.verdict import Activity, Cause, Evidence, Wait
from meshcore._store.identity import RankSet, format_hosts


def describe_call(status: Status, *, exact: bool = True) -> str | None:
    """The call that a rank waits in. Without `exact`, its number and peers are left out."""
    group = status.group
    if group is None or group.call is None:
        return status.agreement.purpose if status.agreement else None
    operation, number, dst, src = group.call
    if not group.label:  # The call belongs to no group, like new_group.
        return operation
    words = [operation]
    if exact and number:
        words.append(f"{number:,}")
    if exact and dst is not None:
        words.append(f"to rank {dst}")
    if exact and src is not None:
        words.append(f"from rank {src}")
    if group.batch:
        words.append("in a batch")
    return " ".join([*words, "on", group.label])


def activity_of(status: Status, *, exact: bool = True) -> Activity:
    departure = status.departure and replace(status.departure, time=0)
    if departure and departure.cause != Cause.EXCEPTION and status.last_call:
        return replace(activity_in(status, *status.last_call), departure=departure)
    return Activity(
        status.silence,
        departure,
        None if departure else describe_call(status, exact=exact),
        status.has_failed,
        status.where,
        status.unreadable,
        status.worker,
        status.handling,
        expected=status.expected,
    )


def activity_in(status: Status, group_id: str, number: int) -> Activity:
    """A collective that the rank has made, with the line that made it."""
    group = status.groups[group_id]
    made = group.collective(number)
    assert made
    call = f"{made.operation} {number:,}" if group.label else made.operation
    if made.size:
        call += f" of {made.size}"
    if group.label:
        call += f" on {group.label}"
    return Activity(call=call, where=made.where or status.where, handling=made.handling)


def gather(
    statuses: Iterable[Status], describe: Callable[[Status], Activity] = activity_of
) -> tuple[Evidence, ...]:
    """Group the ranks that are doing the same thing."""
    alike = defaultdict(list)
    for status in statuses:
        alike[describe(status)].append(status.process)
    return tuple(
        Evidence(
            RankSet.of(p.rank for p in processes), processes[0], format_hosts(processes), found
        )
        for found, processes in alike.items()
    )


def wait_key(status: Status) -> Hashable:
    """Equal for ranks that wait in the same call."""
    call = status.call
    if call is None:
        return status.agreement or status.rank
    return status.waits_in, call, status.has_failed


def longest_wait(candidates: Iterable[Status], waiters: Iterable[Status]) -> Wait | None:
    """The longest wait of the `candidates`, with all the `waiters` that are in the same call."""
    first = max(candidates, key=lambda status: status.waited, default=None)
    if first is None or (call := describe_call(first)) is None:
        return None
    key = wait_key(first)
    ranks = RankSet.of({first.rank, *(s.rank for s in waiters if wait_key(s) == key)})
    timeout = first.group.timeout if first.group else None
    return Wait(ranks, call, first.where, first.waited, timeout, first.has_failed)
