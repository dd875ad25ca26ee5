"""Who waits for whom. Statuses go in and a verdict comes out, with no store and no clock."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from meshcore._diagnosis.status import GroupStatus, Health, Status, is_from_any
from meshcore._diagnosis.verdict import Evidence, Kind, Verdict

_MOST_DESCRIBED = 6


class WaitGraph:
    """The ranks that `start`, and any `others`, wait for, directly or through further ranks.

    While `unknown` holds ranks, their statuses are needed for a `verdict`.
    """

    def __init__(
        self, start: int, statuses: Mapping[int, Status], others: Iterable[int] = ()
    ) -> None:
        self._start = start
        self._statuses = statuses
        #: Whom each rank that was reached waits for. Ranks in one call share a list.
        self.awaited: dict[int, list[int]] = {}
        self.unknown: set[int] = set()
        by_call: dict[Hashable, list[int]] = {}
        frontier = {start, *others}
        while frontier:
            calls = {rank: _shared_call(statuses[rank]) for rank in frontier}
            new = {call: statuses[rank] for rank, call in calls.items() if call not in by_call}
            partners = {call: _partners(status, statuses) for call, status in new.items()}
            self.unknown = set().union(*partners.values()) - statuses.keys()
            if self.unknown:
                return
            for call, status in new.items():
                by_call[call] = _awaited(status, [statuses[r] for r in sorted(partners[call])])
            self.awaited |= {rank: by_call[call] for rank, call in calls.items()}
            frontier = {r for call in new for r in by_call[call]} - self.awaited.keys()

    def verdict(self) -> Verdict:
        start, own = self._start, self._statuses[self._start]
        reached = [self._statuses[rank] for rank in sorted(self.awaited)]
        groups = [status.group for status in reached]
        groups += [status.groups.get(own.waits_in or "") for status in self._statuses.values()]
        timed_out = any(group.health == Health.TIMED_OUT for group in groups if group)
        if not self.awaited[start]:
            return self._compare_calls(timed_out)
        if ends := [status for status in reached if not self.awaited[status.rank]]:
            gone = [status for status in ends if status.has_ended or status.has_failed]
            # If a connection broke, ranks that are merely late had no part in that.
            return self._blame(gone if gone and not timed_out else ends, timed_out or not gone)
        if own.has_failed and not timed_out:
            return Verdict(Kind.BACKEND)
        cycle = self.on_cycles()
        evidence = tuple(_evidence(self._statuses[rank]) for rank in cycle[:_MOST_DESCRIBED])
        return Verdict(Kind.DEADLOCK, cycle, evidence, self._others(cycle), timed_out=True)

    def _blame(self, ends: list[Status], timed_out: bool) -> Verdict:
        """A rank that has failed through another's fault passes the blame on."""
        found: dict[int, Evidence] = {}
        kinds, passed_on = set(), []
        for status in ends:
            if earlier := self._standing_verdict(status):
                passed_on.append(status.rank)
                then = {evidence.process.rank: evidence for evidence in earlier.evidence}
                found |= {r: then.get(r) or _evidence(self._statuses[r]) for r in earlier.ranks}
                timed_out |= earlier.timed_out
            else:
                found.setdefault(status.rank, _evidence(status))
            kinds.add(earlier.kind if earlier else Kind.ABSENT)
        ranks = tuple(sorted(found))
        kind = Kind.DEADLOCK if kinds == {Kind.DEADLOCK} else Kind.ABSENT
        evidence = tuple(found[rank] for rank in ranks[:_MOST_DESCRIBED])
        return Verdict(kind, ranks, evidence, self._others(ranks, passed_on), timed_out=timed_out)

    def _standing_verdict(self, status: Status) -> Verdict | None:
        """A rank that lives on cannot go on blaming ranks that have come back and now wait."""
        verdict = None if status.silent else status.verdict
        if verdict is None or not verdict.ranks:
            return None
        blamed = (self._statuses[rank] for rank in verdict.ranks)
        back = all(other.rank == self._start or _is_waiting(other) for other in blamed)
        return None if back and verdict.kind == Kind.ABSENT and not status.departure else verdict

    def _others(self, culprits: Iterable[int], passed_on: Iterable[int] = ()) -> tuple[int, ...]:
        waiting = {rank for rank, awaited in self.awaited.items() if awaited}.union(passed_on)
        return tuple(sorted(waiting - {self._start, *culprits}))

    def on_cycles(self) -> tuple[int, ...]:
        """What remains when ranks that nobody waits for are taken away, again and again."""
        waiters = Counter(rank for awaited in self.awaited.values() for rank in awaited)
        free = [rank for rank in self.awaited if not waiters[rank]]
        while free:
            for rank in self.awaited[free.pop()]:
                waiters[rank] -= 1
                free += [rank] * (not waiters[rank])
        return tuple(sorted(+waiters))

    def _compare_calls(self, timed_out: bool) -> Verdict:
        own = self._statuses[self._start]
        number = own.group.call[1] if own.group and own.group.call else 0
        callers: dict[str, list[int]] = {}
        for rank, status in sorted(self._statuses.items()):
            group = status.groups.get(own.waits_in or "")
            if number and group and group.call and group.call[1] == number:
                callers.setdefault(group.call[0], []).append(rank)
        if len(callers) < 2:
            return Verdict(Kind.ALL_PRESENT, timed_out=timed_out)
        calls = dict(sorted(callers.items(), key=lambda item: -len(item[1])))
        odd = sorted(rank for ranks in list(calls.values())[1:] for rank in ranks)
        return Verdict(Kind.MISMATCH, tuple(odd), calls=calls, timed_out=timed_out)


def _is_waiting(status: Status) -> bool:
    return status.is_waiting and not (status.has_ended or status.has_failed)


def _shared_call(status: Status) -> Hashable:
    """Equal for ranks that wait for the same ranks, so that a large group is read only once."""
    group = status.group
    if status.silent or status.verdict or status.agreement:
        return status.rank
    if group and group.call and group.call[1] and group.health == Health.SOUND:
        return status.waits_in, group.call[1]
    return "hidden" if status.hidden_wait else status.rank


def _partners(status: Status, known: Iterable[int]) -> set[int]:
    """The ranks whose statuses decide whom this one waits for, or blames."""
    if status.silent:
        return set()
    if status.verdict:
        return set(status.verdict.ranks)
    if agreement := status.agreement:
        return set(agreement.absent or agreement.members) - {status.rank}
    if status.hidden_wait:
        return set(known)
    if (group := status.group) and group.call:
        _, number, dst, src = group.call
        if number or is_from_any(group.call):
            return set(group.members)
        return {rank for rank in (dst, src) if rank is not None}
    return (
        {rank for g in status.groups.values() for rank in g.members} if status.in_torch else set()
    )


def _awaited(status: Status, others: list[Status]) -> list[int]:
    if status.verdict or (status.group and status.group.health == Health.INTERRUPTED):
        return []
    if status.agreement:
        found = [other for other in others if status.agreement.absent or other.has_ended]
    elif status.hidden_wait or _receives_from_any(status):
        # It may be any rank that waits for nobody.
        others = [other for other in others if status.hidden_wait or other is not status]
        free = [other for other in others if not other.is_waiting]
        found = [other for other in free if not other.departure] or free or others
    elif (group_id := status.waits_in) and (group := status.group):
        others = [other for other in others if other is not status]
        found = [o for o in others if o.silent or _is_behind(o, status.rank, group_id, group)]
        found = found or [other for other in others if _broke_off(other, group_id, group)]
    else:
        found = [other for other in others if other.silent or _is_behind_in_torch(other, status)]
    return [other.rank for other in found]


def _receives_from_any(status: Status) -> bool:
    return bool(status.group and status.group.call and is_from_any(status.group.call))


def _is_behind(other: Status, rank: int, group_id: str, ours: GroupStatus) -> bool:
    assert ours.call
    _, number, dst, src = ours.call
    if (theirs := other.groups.get(group_id)) is None:
        return True
    if number:
        return theirs.collectives < number
    return (dst == other.rank and theirs.received.get(rank, 0) < ours.sent[dst]) or (
        src == other.rank and theirs.sent.get(rank, 0) < ours.received[src]
    )


def _broke_off(other: Status, group_id: str, ours: GroupStatus) -> bool:
    """Whether a rank that did make the call has given it up."""
    theirs = other.groups[group_id]
    if ours.call and theirs.call and ours.call[1] and ours.call[1] == theirs.call[1]:
        return theirs.health == Health.INTERRUPTED
    return other.has_ended or other.has_failed or theirs.health != Health.SOUND


def _is_behind_in_torch(other: Status, status: Status) -> bool:
    """For a rank inside torch, which may be in a collective that torch issued on our groups."""
    pairs = ((ours, other.groups.get(group_id)) for group_id, ours in status.groups.items())
    return any(
        theirs and theirs.issued is not None and theirs.issued < (ours.issued or 0)
        for ours, theirs in pairs
    )


def _evidence(status: Status) -> Evidence:
    call = status.agreement.purpose if status.agreement else None
    if status.group and status.group.call:
        call = f"{status.group.call[0]} on {status.group.label}"
    return Evidence(
        status.process, status.silent, status.departure, call, status.has_failed, status.where
    )
