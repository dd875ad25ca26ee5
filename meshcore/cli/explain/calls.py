"""Lines up the members' calls on each channel, and finds the first that differs."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from meshcore._watchdog.evidence_file import Call, EvidenceFile, RankCalls

_ROWS_BEFORE, _ROWS_AFTER = 3, 1


@dataclass(frozen=True)
class Cell:
    #: A call's state, "not made", or "not kept" for a call that is too old.
    state: str
    operation: str = ""
    size: str = ""
    where: str = ""


@dataclass(frozen=True)
class Column:
    """Ranks that have made the same calls."""

    ranks: list[int]
    cells: tuple[Cell, ...]


@dataclass(frozen=True)
class Comparison:
    label: str
    #: The rows' call numbers.
    numbers: list[int]
    first_difference: int | None
    #: Those with ranks at fault come first, and then the smallest.
    columns: list[Column]


@dataclass(frozen=True)
class _Member:
    rank: int
    count: int
    calls: dict[int, Call]

    def cell(self, number: int) -> Cell:
        if call := self.calls.get(number):
            return Cell(call.state, call.operation, call.size, call.where)
        return Cell("not made" if number > self.count else "not kept")


def compare(evidence: EvidenceFile, at_fault: Collection[int]) -> list[Comparison]:
    """The channels with a difference or an open call, or else the one that was used last.

    Those in which a rank at fault differs from the others come first.
    """
    ranks = {found.rank: found for found in evidence.ranks}
    calls: defaultdict[str, defaultdict[int, dict[int, Call]]]
    calls = defaultdict(lambda: defaultdict(dict))
    for found in evidence.ranks:
        for call in found.calls:
            calls[call.channel][found.rank][call.number] = call
    faulty, notable, quiet = set(at_fault), [], []
    for name, by_rank in calls.items():
        if (channel := evidence.channels.get(name)) is None:
            continue
        known = (ranks[rank] for rank in channel.ranks() if rank in ranks)
        members = [_member(found, name, by_rank[found.rank]) for found in known]
        difference, open_call = _first_difference(members), _first_open(members)
        if difference or open_call:
            focus = difference or open_call or 0
            comparison = _line_up(channel.label, members, focus, difference, faulty)
            has_faulty = any(member.rank in faulty for member in members)
            notable.append(((not has_faulty, difference is None, open_call is None), comparison))
        elif made := [call for member in members for call in member.calls.values()]:
            quiet.append((max(call.began for call in made), channel.label, members))
    if quiet and not notable:
        _, label, members = max(quiet, key=lambda used: used[0])
        return [_line_up(label, members, max(m.count for m in members), None, faulty)]
    return [comparison for _, comparison in sorted(notable, key=lambda pair: pair[0])]


def _member(found: RankCalls, channel: str, calls: dict[int, Call]) -> _Member:
    return _Member(found.rank, found.counts.get(channel, 0), calls)


def _first_difference(members: list[_Member]) -> int | None:
    """The first call that some members have made differently, or not at all."""
    signatures = defaultdict(set)
    for member in members:
        for number, call in member.calls.items():
            signatures[number].add(call.signature)
    different = [number for number, found in signatures.items() if len(found) > 1]
    counts = {member.count for member in members}
    if len(counts) > 1:
        different.append(min(counts) + 1)
    return min(different, default=None)


def _first_open(members: list[_Member]) -> int | None:
    calls = (call for member in members for call in member.calls.values())
    return min((c.number for c in calls if c.state in ("unfinished", "failed")), default=None)


def _line_up(
    label: str, members: list[_Member], focus: int, difference: int | None, faulty: set[int]
) -> Comparison:
    last = min(focus + _ROWS_AFTER, max(focus, *(member.count for member in members)))
    numbers = list(range(max(focus - _ROWS_BEFORE, 1), last + 1))
    while len(numbers) > 1 and not any(numbers[0] in member.calls for member in members):
        del numbers[0]
    alike = defaultdict(list)
    for member in members:
        alike[tuple(map(member.cell, numbers))].append(member.rank)
    columns = [Column(ranks, cells) for cells, ranks in alike.items()]
    columns.sort(key=lambda column: (faulty.isdisjoint(column.ranks), len(column.ranks)))
    return Comparison(label, numbers, difference, columns)
