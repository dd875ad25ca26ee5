"""Which ranks the others keep waiting for, from the times at which each came to its collectives.

A rank that is late only because it waited elsewhere is no straggler. So each rank's waits are
added up over all its groups, and a straggler is one that waits much less than most.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, median_high, median_low

from meshcore._control.identity import Process

#: A straggler must be late in all of this many stretches of time but one, and by at least so much.
_STRETCHES = 5
_LEAST_SECONDS, _LEAST_SHARE = 0.01, 0.03
_FEWEST_STEPS = 3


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


def find_stragglers(arrivals: Iterable[Arrivals]) -> list[Straggler]:
    """The worst first."""
    ranks = {found.process.rank: found for found in arrivals if found.series}
    times = _on_one_clock(ranks)
    steps = _step_boundaries(ranks, times)
    if len(steps) <= _FEWEST_STEPS:
        return []
    count = min(_STRETCHES, len(steps) - 1)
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
        usual = median_high(waited.values())
        for rank, own_wait in waited.items():
            late[rank].append((usual - own_wait) / (end - first) / 1e6)
    step = median(b - a for a, b in pairwise(steps)) / 1e6
    found = [
        Straggler(rank, ranks[rank].process.host, round(median(costs), 4), round(step, 4))
        for rank, costs in late.items()
        if sorted(costs)[count == _STRETCHES] > max(_LEAST_SECONDS, _LEAST_SHARE * step)
    ]
    return sorted(found, key=lambda straggler: -straggler.seconds_per_step)


def _on_one_clock(ranks: Mapping[int, Arrivals]) -> dict[int, dict[tuple[str, int], int]]:
    """A host's clock is corrected only if its best reading proves it wrong."""
    readings = [(found.clock, found.process.host_id) for found in ranks.values() if found.clock]
    best = {host: clock for clock, host in sorted(readings, key=lambda pair: -pair[0].error)}
    base = median_low([clock.ahead for clock in best.values()] or [0])  # The asker's may be wrong.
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
    """A step is taken to be the time from one call of the rarest kind that recurs to the next."""
    if len(ranks) < 2:
        return []
    begin = max(min(own.values()) for own in times.values())  # From here, every record is whole.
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
        if len(found) > _FEWEST_STEPS and found[-1] - begin > 0.6 * span
    ]
    return min(recurring)[2] if recurring else []


def _merged(intervals: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Asynchronous calls wait at the same time."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _within(intervals: list[tuple[int, int]], begin: int, end: int) -> int:
    return sum(min(b, end) - max(a, begin) for a, b in intervals if a < end and b > begin)
