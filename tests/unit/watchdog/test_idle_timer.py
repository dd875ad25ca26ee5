"""How the monitor times a wait, on a fake clock."""

import pytest

from meshcore._watchdog.monitor.idle_timer import IdleTimer


def sample(timer, changed_at, times, *, stopped=False):
    for now in times:
        timer.sample(int(changed_at * 1e9), now, lambda: stopped)
    return timer.seconds


def test_it_counts_from_the_last_change():
    timer = IdleTimer(100)
    assert sample(timer, 100.5, range(101, 131)) == pytest.approx(29.5)
    assert sample(timer, 130.75, [131]) == pytest.approx(0.25)


def test_the_time_that_a_rank_is_stopped_does_not_count():
    timer = IdleTimer(100)
    assert sample(timer, 100, range(101, 104)) == pytest.approx(3)
    assert sample(timer, 100, range(104, 700), stopped=True) == pytest.approx(3)
    assert sample(timer, 100, [700]) == pytest.approx(4)


@pytest.mark.parametrize(("changed_at", "expected"), [(100, 4), (103.5, 1)])
def test_a_suspension_of_the_monitor_counts_as_one_second(changed_at, expected):
    timer = IdleTimer(100)
    sample(timer, 100, range(101, 104))
    assert sample(timer, changed_at, [3700]) == pytest.approx(expected)
