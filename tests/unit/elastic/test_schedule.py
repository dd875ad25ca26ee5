"""When the ranks meet, and when they take a snapshot."""

import math

import pytest

from meshcore.elastic._schedule import Pace, Schedule


def simulate(every, step_seconds, cost, steps):
    """The steps of the meetings, and of the snapshots after the first."""
    schedule, meetings, snapshots = Schedule(every), [0], [0]
    schedule.note_first_snapshot(0)
    for step in range(1, steps):
        if schedule.is_meeting(step):
            since = [(step - last[-1]) * step_seconds for last in (meetings, snapshots)]
            meetings.append(step)
            if schedule.meet(step, [Pace(*since, cost), Pace(*since, cost / 2)]):
                snapshots.append(step)
    return meetings[1:], snapshots[1:]


@pytest.mark.parametrize("step_seconds", [0.001, 0.3, 5])
@pytest.mark.parametrize("every", [1, 7, 100])
def test_a_number_is_kept_exactly(every, step_seconds):
    assert simulate(every, step_seconds, 10, 350)[1] == list(range(every, 350, every))


@pytest.mark.parametrize(("step_seconds", "cost"), [(0.002, 0.01), (0.3, 0.5), (2, 6)])
def test_by_default_snapshots_take_a_little_under_5_percent(step_seconds, cost):
    snapshots = simulate(None, step_seconds, cost, 5000)[1]
    assert 0.035 < len(snapshots) * cost / (5000 * step_seconds) < 0.05


def test_no_snapshot_begins_while_the_last_is_in_flight_but_newcomers_are_noticed():
    meetings, snapshots = simulate(None, 0.01, math.inf, 1000)
    assert snapshots == []
    assert meetings[-1] - meetings[-2] in (99, 100)
