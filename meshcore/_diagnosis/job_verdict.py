"""One verdict for a whole job, from all its ranks' statuses. It needs no store and no clock."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from meshcore._diagnosis.status import Status
from meshcore._diagnosis.verdict import Cause, Kind
from meshcore._diagnosis.wait_graph import WaitGraph

Statuses = Mapping[int, Status]

_VICTIMS = (Cause.BROKEN_CONNECTION, Cause.TIMEOUT)


@dataclass(frozen=True)
class JobVerdict:
    kind: Kind
    #: Those at fault, sorted.
    ranks: tuple[int, ...]
    #: The ranks in the call that the fault holds up first, the longest wait leading.
    held_up: tuple[int, ...] = ()
    #: Whom each waiting rank waits for.
    awaited: Mapping[int, list[int]] = field(default_factory=dict)
    #: For a mismatch, the group's id and the number of the call in which the ranks differ.
    differ_in: tuple[str, int] | None = None

    @property
    def only_waiting(self) -> tuple[int, ...]:
        return tuple(sorted(self.awaited.keys() - set(self.ranks)))


def overdue(statuses: Statuses, seconds: float) -> list[int]:
    return [rank for rank, s in statuses.items() if s.is_waiting and s.waited >= seconds]


def judge_hang(statuses: Statuses, seconds: float) -> JobVerdict | None:
    """Who holds up the ranks that have waited for `seconds`. None if it is too early to say."""
    if not (late := overdue(statuses, seconds)):
        return None
    waiting = [rank for rank, status in statuses.items() if status.is_waiting]
    awaited = WaitGraph(late[0], statuses, waiting).awaited
    awaited = {rank: awaited[rank] for rank in waiting}
    graph = WaitGraph(late[0], statuses, late)
    reached = [statuses[rank] for rank in sorted(graph.awaited)]
    waiters = [statuses[rank] for rank in waiting]
    firsts = _first_of_each_call([status for status in reached if status.is_waiting])

    if absent := [status for status in reached if not status.is_waiting]:
        blamed = {status.rank for status in absent}
        direct = [s for s in firsts if not blamed.isdisjoint(awaited[s.rank])]
        held_up = _in_call_of(max(direct, key=lambda s: s.waited), waiters)
        return JobVerdict(_kind_of_absence(absent), _ranks(absent), held_up, awaited)
    elsewhere = set(_minority(waiters, lambda status: status.where))
    for first in firsts:
        if odd := _odd_callers(first, statuses, elsewhere):
            others = [s for s in waiters if s.rank not in odd]
            held_up = _in_call_of(first, others) or _in_call_of(first, waiters)
            return JobVerdict(Kind.MISMATCH, odd, held_up, awaited, _call_of(first))
    if ends := [status for status in firsts if not awaited[status.rank]]:
        return _all_present(ends[0], statuses, seconds, awaited)
    return _cycle([statuses[rank] for rank in graph.on_cycles()], waiters, awaited, elsewhere)


def judge_end(statuses: Statuses) -> JobVerdict | None:
    """Why ranks are leaving the job. None if a signal has ended a job that was sound."""
    # What goes wrong after SIGTERM is that signal's doing.
    unsignalled = [status for status in statuses.values() if not status.terminated]
    if crashed := _left_by(unsignalled, Cause.EXCEPTION):
        return JobVerdict(Kind.ENDED, _ranks(crashed))
    victims = _left_by(unsignalled, *_VICTIMS)
    if named := Counter(s.verdict.ranks for s in victims if s.verdict and s.verdict.ranks):
        ranks = named.most_common(1)[0][0]
        kind = next(s.verdict.kind for s in victims if s.verdict and s.verdict.ranks == ranks)
        blamed = [statuses[rank] for rank in ranks if rank in statuses]
        gone = [status for status in blamed if status not in victims]
        kind = _kind_of_absence(gone) if gone and kind == Kind.ABSENT else kind
        return JobVerdict(kind, _ranks(blamed))
    if dead := [status for status in unsignalled if status.dead and status.silent]:
        return JobVerdict(Kind.DIED, _ranks(dead))
    failed = _left_by(unsignalled, Cause.EXIT_CODE)
    if not victims:
        failed = [status for status in failed if status.dead]
        return JobVerdict(Kind.ENDED, _ranks(failed)) if failed else None
    if not _left_by(victims, Cause.TIMEOUT):
        if failed := failed or _left_by(statuses.values(), Cause.SIGNAL):
            return JobVerdict(Kind.ENDED, _ranks(failed))
        if silent := [status for status in statuses.values() if status.silent]:
            return JobVerdict(Kind.DIED, _ranks(silent))
        if finished := _left_by(unsignalled, Cause.FINISHED):
            return JobVerdict(Kind.ENDED, _ranks(finished))
    # As it stood just before the victims gave up.
    before = {s.rank: replace(s, departure=None, waited=max(s.waited, 1)) for s in victims}
    verdict = judge_hang({**statuses, **before}, 0)
    return verdict or JobVerdict(Kind.BACKEND, ())


def call_made(status: Status, call: tuple[str, int]) -> tuple[str, str] | None:
    """The operation and the size of a rank's collective, by its group's id and its number."""
    group = status.groups.get(call[0])
    return group.recent.get(call[1]) if group else None


def _ranks(statuses: Iterable[Status]) -> tuple[int, ...]:
    return tuple(sorted(status.rank for status in statuses))


def _left_by(statuses: Iterable[Status], *causes: Cause) -> list[Status]:
    return [s for s in statuses if s.departure and s.departure.cause in causes]


def _kind_of_absence(absent: list[Status]) -> Kind:
    if any(status.dead and status.silent for status in absent):
        return Kind.DIED
    if any(status.departure for status in absent):
        return Kind.ENDED
    return Kind.UNRESPONSIVE if any(status.silent for status in absent) else Kind.ABSENT


def _call_of(status: Status) -> tuple[str, int] | None:
    """The collective that it waits in."""
    group = status.group
    if status.waits_in and group and group.call and group.call[1]:
        return status.waits_in, group.call[1]
    return None


def _wait_of(status: Status) -> object:
    return _call_of(status) or status.hidden_wait or status.agreement or status.rank


def _first_of_each_call(waiters: list[Status]) -> list[Status]:
    return list({_wait_of(s): s for s in sorted(waiters, key=lambda s: s.waited)}.values())


def _in_call_of(first: Status, waiters: list[Status]) -> tuple[int, ...]:
    alike = [status for status in waiters if _wait_of(status) == _wait_of(first)]
    return tuple(status.rank for status in sorted(alike, key=lambda status: -status.waited))


def _odd_callers(waiter: Status, statuses: Statuses, elsewhere: set[int]) -> tuple[int, ...]:
    """The members that made another call than most did.

    In a tie, those that are `elsewhere` in the code than most of the job is, or else all.
    """
    if (call := _call_of(waiter)) is None:
        return ()
    callers = defaultdict(list)
    for member in waiter.groups[call[0]].members:
        if made := call_made(statuses[member], call):
            callers[made if _has_equal_sizes(made[0]) else made[0]].append(member)
    parties = sorted(callers.values(), key=len, reverse=True)
    if len(parties) < 2:
        return ()
    tie = len(parties[0]) == len(parties[1])
    odd = {rank for party in parties[not tie :] for rank in party}
    return tuple(sorted((tie and odd & elsewhere) or odd))


def _minority(statuses: list[Status], key: Callable[[Status], Hashable]) -> tuple[int, ...]:
    """Nobody, unless more than half are alike."""
    common, count = Counter(map(key, statuses)).most_common(1)[0]
    return _ranks(s for s in statuses if key(s) != common) if 2 * count > len(statuses) else ()


def _has_equal_sizes(operation: str) -> bool:
    return operation in ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")


def _all_present(
    waiter: Status, statuses: Statuses, seconds: float, awaited: Mapping[int, list[int]]
) -> JobVerdict | None:
    present = [s for s in statuses.values() if _wait_of(s) == _wait_of(waiter)]
    group, call = waiter.group, _call_of(waiter)
    if group and group.call and not call:
        present += [statuses[peer] for peer in group.call[2:] if peer is not None]
    elif group and call:  # One that has only just come is not yet known to wait.
        members = (statuses[member] for member in group.members)
        present += [s for s in members if s.last_call == call and not s.is_waiting]
    if min(status.waited for status in present) < seconds:
        return None
    held_up = _in_call_of(waiter, [status for status in present if status.is_waiting])
    return JobVerdict(Kind.ALL_PRESENT, (), held_up, awaited)


def _cycle(
    cycle: list[Status],
    waiters: list[Status],
    awaited: Mapping[int, list[int]],
    elsewhere: set[int],
) -> JobVerdict:
    """A few ranks that are on another line, or in another group's collective, have gone astray."""
    odd = _ranks(s for s in cycle if s.rank in elsewhere) or _minority(cycle, _call_of)
    rest = [status for status in cycle if status.rank not in odd]
    if odd and rest and all(map(_call_of, cycle)):
        kind, ranks = Kind.MISMATCH, odd
    else:
        kind, ranks, rest = Kind.DEADLOCK, _ranks(cycle), cycle
    return JobVerdict(kind, ranks, _in_call_of(max(rest, key=lambda s: s.waited), waiters), awaited)
