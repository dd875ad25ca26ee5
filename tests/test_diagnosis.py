"""Diagnosis on a store alone, with no world, and the logic of waiting on a clock of the test's."""

import threading
from dataclasses import dataclass

import torch.distributed as dist

from meshcore._control.identity import Process, RankSet
from meshcore._control.store import StoreClient
from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._diagnosis.responder import Responder
from meshcore._diagnosis.status import GroupStatus, Status
from meshcore._util.deadline import Clock, Deadline


class MockTime:
    def __init__(self):
        self.seconds = 0.0
        self.clock = Clock(lambda: self.seconds, self.sleep)

    def sleep(self, seconds):
        self.seconds += seconds


@dataclass
class Counts:
    count: int
    waits: bool
    id: str = "group"

    def status(self):
        call = ("all_reduce", self.count, None, None) if self.waits else None
        return GroupStatus("a group", RankSet.of(range(3)), self.count, call=call)


def test_it_needs_only_a_store_and_counts():
    store, before = dist.HashStore(), threading.enumerate()
    counts = [Counts(8, True), Counts(7, False), Counts(8, True)]
    ranks = [Diagnoser(rank, lambda own=own: [own]) for rank, own in enumerate(counts)]
    for rank, diagnoser in enumerate(ranks):
        diagnoser.connect(StoreClient(store), rank)
    verdicts = [ranks[0].judge("group", "the call")]
    counts[1].count = 8
    verdicts.append(ranks[2].judge("group", "the call"))
    for diagnoser in ranks:
        diagnoser.responder.close()
        diagnoser.client.close()
    assert verdicts[0] == verdicts[1]
    assert verdicts[0].ranks == (1,)
    assert "in test_it_needs_only_a_store_and_counts" in verdicts[0].evidence[0].where
    assert set(threading.enumerate()) <= set(before)


def test_a_rank_is_silent_after_two_seconds():
    mock, client = MockTime(), StoreClient(dist.HashStore())
    responder = Responder(client, Process(0), lambda store: Status(Process(0)), mock.clock)
    assert responder.survey([1]) == {1: Status(Process(1), silent=True)}
    assert 2 <= mock.seconds < 2.1
    responder.close()
    client.close()


def test_a_long_wait_is_logged_ever_more_rarely(caplog):
    mock, logged = MockTime(), []
    deadline = Deadline(600, mock.clock)
    while deadline.remaining:
        deadline.log_waiting(lambda: logged.append(mock.seconds) or "for rank 3")
        mock.sleep(1)
    assert logged == [10, 20, 40, 80, 160, 280, 400, 520]
    assert caplog.messages[1] == "Still waiting, after 20 of 600 s, for rank 3."


def test_backing_off_ends_at_the_deadline():
    mock, pauses = MockTime(), []
    deadline = Deadline(30, mock.clock)
    while deadline.remaining:
        began = mock.seconds
        deadline.back_off()
        pauses.append(mock.seconds - began)
    assert (pauses[0], round(max(pauses), 6), mock.seconds) == (0.01, 1, 30)
