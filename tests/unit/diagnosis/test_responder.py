"""Diagnosis on a store alone, with no world."""

import threading
from dataclasses import dataclass

import torch.distributed as dist

from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._diagnosis.responder import Responder
from meshcore._diagnosis.status import GroupStatus, Status
from meshcore._store.client import StoreClient
from meshcore._store.identity import Process, RankSet
from meshcore._store.liveness import Liveness
from support.clock import FakeTime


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
    assert "in test_it_needs_only_a_store_and_counts" in verdicts[0].evidence[0].activity.where
    assert set(threading.enumerate()) <= set(before)


def test_a_rank_is_silent_after_two_seconds():
    time, client = FakeTime(), StoreClient(dist.HashStore())
    responder = Responder(client, Process(0), lambda store: Status(Process(0)), time.clock)
    assert responder.survey([1]) == {1: Status(Process(1), silence=Liveness.NO_ANSWER)}
    assert 2 <= time.seconds < 2.1
    responder.close()
    client.close()
