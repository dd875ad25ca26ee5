"""Which ranks wait for which, as a pure function of their statuses."""

from collections import Counter
from collections.abc import Hashable, Iterable

from meshcore._diagnosis.status import GroupStatus, Health, Status, Statuses, is_from_any


class WaitGraph:
    """The ranks that `starts` wait for, directly or through further ranks.

    While `unknown` holds ranks, their statuses are needed, and the graph is not complete.
    """

    def __init__(self, starts: Iterable[int], statuses: Statuses) -> None:
        self.starts, self.statuses = set(starts), statuses
        #: For each rank that was reached, the ranks that it waits for. One call has one list.
        self.awaited: dict[int, list[int]] = {}
        self.unknown: set[int] = set()
        by_call: dict[Hashable, list[int]] = {}
        frontier = self.starts
        while frontier:
            calls = {rank: _shared_call(statuses[rank]) for rank in frontier}
            new = {call: statuses[rank] for rank, call in calls.items() if call not in by_call}
            partners = {call: _partners(status) for call, status in new.items()}
            self.unknown = set().union(*partners.values()) - statuses.keys()
            if self.unknown:
                return
            for call, status in new.items():
                by_call[call] = _awaited(status, [statuses[r] for r in sorted(partners[call])])
            self.awaited |= {rank: by_call[call] for rank, call in calls.items()}
            frontier = {r for call in new for r in by_call[call]} - self.awaited.keys()

    def reached(self) -> list[Status]:
        return [self.statuses[rank] for rank in sorted(self.awaited)]

    def certainly_awaited(self) -> set[int]:
        """The awaited ranks, without those in a wait that any one of several could end."""
        lists = {
            id(awaited): awaited
            for rank, awaited in self.awaited.items()
            if len(awaited) == 1 or not waits_for_any(self.statuses[rank])
        }
        return {rank for awaited in lists.values() for rank in awaited}

    def on_cycles(self) -> tuple[int, ...]:
        """The ranks that remain after repeatedly removing those that no rank waits for."""
        lists = {id(awaited): awaited for awaited in self.awaited.values()}
        users = Counter(map(id, self.awaited.values()))
        waiters = Counter(rank for awaited in lists.values() for rank in awaited)
        free = [rank for rank in self.awaited if not waiters[rank]]
        while free:
            awaited = self.awaited[free.pop()]
            users[id(awaited)] -= 1
            if not users[id(awaited)]:
                waiters.subtract(awaited)
                free += [rank for rank in awaited if not waiters[rank]]
        return tuple(sorted(+waiters))


def waits_for_any(status: Status) -> bool:
    return status.call is not None and is_from_any(status.call)


def _waits_for_nobody(status: Status) -> bool:
    interrupted = status.group is not None and status.group.health == Health.INTERRUPTED
    left_without_failure = status.departure is not None and not status.has_failed
    return status.is_unknown or interrupted or left_without_failure


def _shared_call(status: Status) -> Hashable:
    """Equal for ranks that wait for the same ranks, so that a large group is read only once."""
    call = status.call
    if call is None or status.verdict or status.agreement or _waits_for_nobody(status):
        return status.rank
    if call[1] or is_from_any(call):
        return status.waits_in, call[1], status.has_failed, status.silence
    return status.rank


def _partners(status: Status) -> set[int]:
    """The ranks whose statuses are needed to tell which this one waits for or blames."""
    if status.is_unknown:
        return set()
    if status.verdict:
        return set(status.verdict.ranks)
    if agreement := status.agreement:
        return set(agreement.absent or agreement.members) - {status.rank}
    if (group := status.group) and group.call:
        if group.call[1] or is_from_any(group.call):
            return set(group.members)
        ends = (rank for call in (group.call, *group.batch) for rank in call[2:])
        return {rank for rank in ends if rank is not None}
    if status.in_torch:
        return {rank for group in status.groups.values() for rank in group.members}
    return set()


def _awaited(status: Status, others: list[Status]) -> list[int]:
    if status.verdict or _waits_for_nobody(status):
        return []
    if status.agreement:
        found = [other for other in others if status.agreement.absent or other.has_ended]
    elif waits_for_any(status):
        free = [other for other in others if not other.is_waiting]
        found = [other for other in free if not other.departure] or free or others
    elif (group_id := status.waits_in) and (group := status.group):
        others = [other for other in others if other is not status]
        found = [o for o in others if o.is_unknown or _is_behind(o, status.rank, group_id, group)]
        if not (found or status.silence):
            found = [other for other in others if _has_given_up(other, group_id, group)]
            found = found or [other for other in others if _is_held_up(other, group_id, group)]
    else:
        found = [o for o in others if o.is_unknown or _is_behind_in_torch(o, status)]
    return [other.rank for other in found if not other.excused]


def _is_behind(other: Status, rank: int, group_id: str, ours: GroupStatus) -> bool:
    assert ours.call
    if (theirs := other.groups.get(group_id)) is None:
        return True
    if ours.call[1]:
        return theirs.collectives < ours.call[1]
    peer = other.rank
    return any(
        (dst == peer and theirs.received.get(rank, 0) < ours.sent[peer])
        or (src == peer and theirs.sent.get(rank, 0) < ours.received[peer] + ours.from_any)
        for _, _, dst, src in (ours.call, *ours.batch)
    )


def _has_given_up(other: Status, group_id: str, ours: GroupStatus) -> bool:
    """Whether a rank that did make the call has abandoned it, or cannot continue it."""
    theirs = other.groups[group_id]
    if ours.call and theirs.call and ours.call[1] and ours.call[1] == theirs.call[1]:
        return theirs.health == Health.INTERRUPTED or (other.has_ended and not other.has_failed)
    return other.has_ended or other.has_failed or theirs.health != Health.HEALTHY


def _is_held_up(other: Status, group_id: str, ours: GroupStatus) -> bool:
    """Whether a rank has queued the call on a device that is stuck in another group's.

    One stream can wait for another by an event, which is not recorded.
    """
    assert ours.call
    first = other.groups[group_id].on_device
    return other.waits_in not in (None, group_id) and first is not None and first <= ours.call[1]


def _is_behind_in_torch(other: Status, status: Status) -> bool:
    """For a rank inside torch, which may be in a collective that torch issued on our groups."""
    pairs = ((ours, other.groups.get(group_id)) for group_id, ours in status.groups.items())
    return any(
        theirs and theirs.issued is not None and theirs.issued < (ours.issued or 0)
        for ours, theirs in pairs
    )
