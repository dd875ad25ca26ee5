"""Which ranks the others keep waiting for, from the times at which each came to its collectives.

A rank that is late only because it waited elsewhere is no straggler. So each rank's waits are
added up over all its groups, and a straggler is one that waits much less than most.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from meshcore._store.identity import Process
from meshcore._util.formatting import printable

Number = TypeVar("Number", int, float)

#: The time is divided into this many periods. A straggler must be late in all but one of them.
_PERIODS = 5
#: It must be late by at least this many seconds, and by this share of a step.
_MIN_SECONDS, _MIN_SHARE = 0.01, 0.03
_MIN_STEPS = 3
#: The most call times to request from the whole job, since one process reads them all.
MAX_ARRIVALS = 400_000


@dataclass(frozen=True)
class Series:
    """One rank's calls of one operation and size in one group."""

    group_id: str
    #: Whether the tensors are so small that the call may be for logging, and not in every step.
    small: bool
    numbers: list[int]
    microseconds: list[int]


@dataclass(frozen=True)
class ClockOffset:
    """Microseconds by which a rank's clock is ahead of the asker's, give or take `error`."""

    ahead: int
    error: int


@dataclass(frozen=True)
class Arrivals:
    process: Process
    series: list[Series]
    clock: ClockOffset | None = None


@dataclass(frozen=True)
class Straggler:
    rank: int
    host: str
    #: What the job would save on each step, and how long a step takes now.
    seconds_per_step: float
    step_seconds: float

    def __str__(self) -> str:
        cost, step = 1000 * self.seconds_per_step, 1000 * self.step_seconds
        who = f"rank {self.rank} ({printable(self.host)})"
        return f"{who} costs {cost:,.0f} ms of each {step:,.0f} ms step"


def find_stragglers(arrivals: Iterable[Arrivals]) -> list[Straggler]:
    """Return the stragglers, worst first."""
    ranks = {found.process.rank: found for found in arrivals if found.series}
    times = _on_one_clock(ranks)
    steps = _step_boundaries(ranks, times)
    if len(steps) <= _MIN_STEPS:
        return []
    count = min(_PERIODS, len(steps) - 1)
    edges = [index * (len(steps) - 1) // count for index in range(count + 1)]
    last: dict[tuple[str, int], int] = {}
    for own in times.values():
        for call, time in own.items():
            last[call] = max(time, last.get(call, time))
    waits = {
        rank: _merged((t, last[call]) for call, t in own.items()) for rank, own in times.items()
    }
    late: dict[int, list[float]] = {rank: [] for rank in ranks}
    for first, end in pairwise(edges):
        waited = {rank: _within(own, steps[first], steps[end]) for rank, own in waits.items()}
        usual = _median(waited.values())
        for rank, own_wait in waited.items():
            late[rank].append((usual - own_wait) / (end - first) / 1e6)
    step = _median(b - a for a, b in pairwise(steps)) / 1e6
    periods_excused = 1 if count == _PERIODS else 0
    found = [
        Straggler(rank, ranks[rank].process.host, round(_median(costs), 4), round(step, 4))
        for rank, costs in late.items()
        if sorted(costs)[periods_excused] > max(_MIN_SECONDS, _MIN_SHARE * step)
    ]
    return sorted(found, key=lambda straggler: -straggler.seconds_per_step)


def _on_one_clock(ranks: Mapping[int, Arrivals]) -> dict[int, dict[tuple[str, int], int]]:
    """A host's clock is corrected only if its best reading proves it wrong."""
    readings = [(found.clock, found.process.host_id) for found in ranks.values() if found.clock]
    best = {host: clock for clock, host in sorted(readings, key=lambda pair: -pair[0].error)}
    base = _median([clock.ahead for clock in best.values()] or [0])  # The asker's may be wrong.
    ahead = {host: c.ahead - base for host, c in best.items() if abs(c.ahead - base) > c.error}
    return {
        rank: {
            (series.group_id, number): time - ahead.get(found.process.host_id, 0)
            for series in found.series
            for number, time in zip(series.numbers, series.microseconds, strict=True)
        }
        for rank, found in ranks.items()
    }


def _step_boundaries(
    ranks: Mapping[int, Arrivals], times: Mapping[int, dict[tuple[str, int], int]]
) -> list[int]:
    """A step runs from one call of the rarest recurring kind to the next."""
    if len(ranks) < 2:
        return []
    begin = max(min(own.values()) for own in times.values())  # From here, all ranks have records.
    rank = min(ranks)
    kinds = []
    for series in ranks[rank].series:
        own = (times[rank][series.group_id, number] for number in series.numbers)
        kinds.append((series.small, [time for time in own if time >= begin]))
    span = max(times[rank].values()) - begin
    # Start-up has calls that recur too, but they are soon over.
    recurring = [
        (small, len(found), found)
        for small, found in kinds
        if len(found) > _MIN_STEPS and found[-1] - begin > 0.6 * span
    ]
    return min(recurring)[2] if recurring else []


def _merged(intervals: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Merge intervals that overlap, as those of asynchronous calls do."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _within(intervals: list[tuple[int, int]], begin: int, end: int) -> int:
    return sum(min(b, end) - max(a, begin) for a, b in intervals if a < end and b > begin)


def _median(values: Iterable[Number]) -> Number:
    """`statistics` is not imported, since a script may have a module of that name."""
    ordered = sorted(values)
    return ordered[len(ordered) // 2]
