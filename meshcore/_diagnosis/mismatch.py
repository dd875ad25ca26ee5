"""Finding the ranks whose calls differ from the others'."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial

from meshcore._diagnosis.evidence import activity_in, gather, longest_wait
from meshcore._diagnosis.status import Status, Statuses
from meshcore._diagnosis.verdict import Kind, Verdict


def compare_calls(stuck: Iterable[Status], statuses: Statuses) -> Verdict | None:
    """Look for the first collective in which the members of the stuck ranks' groups differ.

    That may be one that has returned: a stray call can match another by accident.
    """
    by_group = {s.waits_in: s for s in stuck if s.call and s.call[1] and not s.verdict}
    for group_id, waiter in by_group.items():
        assert group_id is not None
        group = waiter.groups[group_id]
        assert group.call
        members = [statuses[rank] for rank in group.members]
        for number in sorted({group.call[1], *group.recent}):
            sides = _group_by_call(members, group_id, number)
            if len(sides) > 1:
                return _blame(sides, members, statuses, group_id, number)
    return None


def minority(statuses: list[Status], key: Callable[[Status], Hashable]) -> set[int]:
    """The ranks that differ from the majority. With no majority, there are none."""
    counts = Counter(map(key, statuses))
    majority = [value for value, count in counts.items() if 2 * count > len(statuses)]
    return {status.rank for status in statuses if majority and key(status) != majority[0]}


def elsewhere(statuses: Statuses) -> set[int]:
    """The ranks that wait at another line of the code than most of those that wait."""
    waiters = [status for status in statuses.values() if status.is_waiting and status.where]
    return minority(waiters, lambda status: status.where)


def _group_by_call(members: list[Status], group_id: str, number: int) -> list[list[Status]]:
    """Group the members by the call that they made, with the largest group first."""
    callers = defaultdict(list)
    for member in members:
        group = member.groups.get(group_id)
        made = group.collective(number) if group else None
        if made:
            callers[made.operation, made.signature].append(member)
    return sorted(callers.values(), key=len, reverse=True)


def _blame(
    sides: list[list[Status]],
    members: list[Status],
    statuses: Statuses,
    group_id: str,
    number: int,
) -> Verdict:
    describe = partial(activity_in, group_id=group_id, number=number)
    callers = [status for side in sides for status in side]
    handling = {status.rank for status in callers if describe(status).handling}
    not_yet_called = len(members) - len(callers)
    kind = Kind.MISMATCH
    if 0 < len(handling) < len(callers):  # Their call cleans up after an exception.
        kind, culprits = Kind.ENDED, handling
    elif len(sides[0]) > len(sides[1]) + not_yet_called:
        culprits = {status.rank for side in sides[1:] for status in side}
    else:
        at_other_line = elsewhere(statuses)
        usual = [side for side in sides if any(s.rank not in at_other_line for s in side)]
        culprits = set()
        if len(usual) == 1:
            culprits = {s.rank for side in sides if side is not usual[0] for s in side}
    callers.sort(key=lambda status: (status.rank not in culprits, status.rank))
    waiters = [s for s in members if s.waits_in == group_id and s.rank not in culprits]
    wait = longest_wait(waiters, waiters)
    return Verdict(kind, tuple(sorted(culprits)), gather(callers, describe), wait=wait)
