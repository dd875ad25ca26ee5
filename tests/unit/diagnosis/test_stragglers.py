"""Stragglers, from made-up times of arrival."""

import random
from dataclasses import replace

import pytest

from meshcore._diagnosis.stragglers import Arrivals, ClockOffset, Series, find_stragglers
from meshcore._store.identity import Process


def arrivals(seed, delays, clocks=(0, 0, 0, 0), jitter=0.0):
    """A 2 x 2 job, which computes, meets in rows, and then meets in columns."""
    draw, now = random.Random(seed), [0.0] * 4
    series = [[Series(g, False, [], []) for g in (f"row{r // 2}", f"col{r % 2}")] for r in range(4)]
    for step in range(1, 41):
        now = [t + 0.2 + delays.get(r, 0) + draw.random() * jitter for r, t in enumerate(now)]
        for index, peer in enumerate((1, 2)):
            for rank in range(4):
                series[rank][index].numbers.append(step)
                series[rank][index].microseconds.append(int(1e6 * (now[rank] + clocks[rank])))
            now = [max(now[rank], now[rank ^ peer]) + 0.001 for rank in range(4)]
    return [
        Arrivals(
            Process(rank, "host", 7, f"host {rank}"), own, ClockOffset(int(1e6 * clocks[rank]), 900)
        )
        for rank, own in enumerate(series)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_stragglers(seed):
    clocks = [random.Random(seed + rank).uniform(-5, 5) for rank in range(4)]
    assert find_stragglers(arrivals(seed, {}, clocks, jitter=0.03)) == []
    found = find_stragglers(arrivals(seed, {3: 0.1, 0: 0.05}, clocks, jitter=0.01))
    assert [late.rank for late in found] == [3, 0]
    assert [late.seconds_per_step for late in found] == pytest.approx([0.1, 0.05], abs=0.01)
    assert found[0].step_seconds == pytest.approx(0.307, abs=0.01)


def test_a_poor_reading_of_a_clock_makes_no_straggler():
    even = arrivals(0, {})
    even[1] = replace(even[1], clock=ClockOffset(-80_000, 100_000))
    assert find_stragglers(even) == []
