"""When calls on a stream count as overdue, and what is then done, on a fake clock."""

import threading
from types import SimpleNamespace

import pytest

from meshcore._comm import stream_monitor
from meshcore._comm.connections.in_flight import InFlight, Mark, block_until
from meshcore._util.timeouts import TIMEOUTS
from support.clock import FakeTime

CALL = ("all_reduce", 1, None, None)


class Time(FakeTime):
    def sleep(self, seconds):
        super().sleep(seconds + 1e-6)  # Even a sleep of zero takes some time.


def test_a_mark_is_not_queried_until_it_is_old_enough():
    time, queries = Time(), []

    def finished():
        queries.append(time.seconds)
        return False

    in_flight, mark = InFlight(lambda: None, time.clock), Mark([CALL], 0.0, finished)
    in_flight.add(mark)
    time.seconds = 4.9
    assert in_flight.oldest(older_than=5) is None
    time.seconds = 5.0
    assert in_flight.oldest(older_than=5) is mark
    assert queries == [5.0]


def test_finished_marks_are_dropped_up_to_the_first_unfinished_one():
    in_flight = InFlight(lambda: None, Time().clock)
    marks = [Mark([CALL], 0.0, lambda done=done: done) for done in (True, False, True)]
    for mark in marks:
        in_flight.add(mark)
    assert in_flight.oldest() is marks[1]
    assert len(in_flight) == 2


@pytest.mark.parametrize(("needed", "most_delay"), [(0.001, 0.0002), (10, 0.011)])
def test_a_host_notices_soon_that_the_device_has_finished(needed, most_delay):
    time = Time()
    block_until(lambda: time.seconds >= needed, time.clock)
    assert needed <= time.seconds < needed + most_delay


def test_a_blocked_host_gets_an_abort_at_the_timeout_and_exits_if_that_fails(monkeypatch):
    time, aborted, exits = Time(), threading.Event(), []
    monkeypatch.setattr(stream_monitor, "_exit", exits.append)
    monitor = stream_monitor.StreamMonitor(time.clock)
    group = SimpleNamespace(
        connection=SimpleNamespace(issuing_since=0.0),
        call=CALL,
        seconds=60,
        label="the world",
        diagnoser=None,
        wake_peers=aborted.set,
    )

    def poll_at(now):
        time.seconds = now
        monitor._unblock_host(group)
        monitor._threads.close(30)  # This waits for an abort, if one was started.
        return aborted.is_set(), len(exits)

    assert poll_at(60) == (False, 0)
    assert poll_at(60.1) == (True, 0)
    assert poll_at(60 + TIMEOUTS.backend_close) == (True, 0)
    assert poll_at(60.1 + TIMEOUTS.backend_close) == (True, 1)
