"""How long rank 0 keeps the store up, on a fake clock."""

import contextlib
import threading
from dataclasses import dataclass

import pytest
import torch.distributed as dist

from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._diagnosis.status import GroupStatus, Status
from meshcore._diagnosis.verdict import Kind, Verdict
from meshcore._store.client import DEPARTED, StoreClient, StoreOwner
from meshcore._store.identity import Process, RankSet
from meshcore._util.deadline import Deadline
from meshcore._world import store_host, teardown
from support.clock import FakeTime


def group(**counts):
    return GroupStatus("a group", RankSet.of(range(3)), **counts)


@dataclass
class Counts:
    id: str = "group"

    def status(self):
        return group(collectives=5, issued=7)


@pytest.fixture
def rank_zero():
    diagnoser = Diagnoser(0, lambda: [Counts()])
    with contextlib.closing(StoreClient(dist.HashStore(), StoreOwner.WORLD)) as client:
        client.address = "127.0.0.1", 1
        diagnoser.connect(client, 0)
        diagnoser.depart(None, aborted=False)
        yield diagnoser


def leave(diagnoser, timeout, peer=None):
    """Returns when rank 0 left, and when it aborted its groups. Rank 1 answers with `peer`."""
    fake, woken = FakeTime(), []
    status = Status(Process(1), groups={"group": peer} if peer else {})
    diagnoser.responder.survey = lambda ranks: {1: status}
    store_host.leave(diagnoser, 3, timeout, lambda: woken.append(fake.seconds), fake.clock)
    return fake.seconds, woken


@pytest.mark.parametrize(
    ("owner", "expected"), [(StoreOwner.WORLD, 60), (StoreOwner.TORCH, 3), (StoreOwner.LAUNCHER, 0)]
)
def test_the_wait_for_ranks_that_do_not_close(rank_zero, owner, expected):
    rank_zero.client.owner = owner
    assert leave(rank_zero, 60)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    "peer",
    [
        group(collectives=6, issued=7),
        group(collectives=5, issued=8),
        group(collectives=5, received={0: 1}),
        group(collectives=5, sent={0: 1}),
    ],
)
def test_a_rank_that_waits_for_rank_0_is_woken_after_two_seconds(rank_zero, peer):
    (woken,) = leave(rank_zero, 60, peer)[1]
    assert 2 < woken < 2.3


@pytest.mark.parametrize(
    "peer",
    [group(collectives=4, issued=6), group(collectives=5, issued=7), group(sent={2: 1})],
)
def test_other_ranks_are_left_to_finish(rank_zero, peer):
    assert leave(rank_zero, 60, peer)[1] == []


def test_ranks_that_have_closed_or_are_at_fault_are_not_awaited(rank_zero):
    rank_zero.client.call(lambda store: store.append(DEPARTED, "1\n"))
    rank_zero.record(None, Verdict(Kind.ABSENT, (2,)))
    assert leave(rank_zero, 60) == (0, [])


def test_groups_that_do_not_close_are_given_up_at_the_deadline(caplog):
    time, release = FakeTime(), threading.Event()
    assert not teardown.runs_in_time(release.wait, Deadline(5, time.clock))
    release.set()
    assert time.seconds == 5
    assert "closing them failed (TimeoutError)" in caplog.text
