"""`World.shrink` with ranks that are frozen or late, or that fail while it runs."""

import json
import os
import signal
import threading
import time

import pytest
import torch

import meshcore
from meshcore import (
    CommError,
    LeftOutError,
    World,
    init_device_mesh,
)
from meshcore._shrink import ballot, forming, roster, voting
from meshcore._world import shrink as shrinking
from support.expect import assert_all_raise
from support.ranks import outcomes
from support.shrinking import fails, freeze, kill, meet, members, strike, survive, without


@pytest.mark.parametrize("frozen", [0, 3])
def test_a_frozen_rank_is_left_out_and_hears_so_when_it_wakes(backend, frozen, tmp_path):
    def main(rank):
        mesh = init_device_mesh("cpu", (4,))
        pid = mesh.comm().all_gather_object(os.getpid())[frozen]
        meshcore.watch(warn_after=2, abort_after=8, report=tmp_path / "report")
        strike(mesh.world, freeze, frozen)
        if rank != 1:
            fails(lambda: mesh.comm().all_reduce(torch.ones(1)))
        world = mesh.world.shrink(timeout=2)
        if rank == 1:
            os.kill(pid, signal.SIGCONT)
        return [members(world, rank) for _ in range(3) if not time.sleep(0.5)]

    found = outcomes(4, main)
    message = rf"rank {frozen} was left out \(did not answer\).* has shrunk to 3 rank"
    assert_all_raise([found.pop(frozen)], LeftOutError, message, (frozen,))
    assert [outcome.value for outcome in found] == [[without(4, frozen)] * 3] * 3
    (line,) = map(json.loads, (tmp_path / "report").read_text().splitlines()[-1:])
    assert (line["kind"], line["ranks"]) == ("shrunk", [frozen])


def freeze_at(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: freeze() or original(*arguments))


@pytest.mark.parametrize("job_ends", [True, False])
@pytest.mark.parametrize(
    ("frozen", "moment"),
    [(0, (World, "shrink")), (0, (ballot.Ballot, "_publish")), (2, (voting._Voter, "_take"))],
    ids=["before", "with a decision of its own", "after it has voted"],
)
def test_a_rank_that_wakes_later_does_not_go_on_alone(frozen, moment, job_ends):
    def main(rank):
        world = meshcore.init(timeout=20)
        pid = members(world, os.getpid())[frozen]
        meet(world)
        if rank == frozen:
            freeze_at(*moment)
        world = world.shrink() if rank == frozen else world.shrink(timeout=1)
        if job_ends:
            meshcore.shutdown()
        if rank == 1:
            time.sleep(0.5)
            os.kill(pid, signal.SIGCONT)
        time.sleep(1.5)
        return world.size

    found = outcomes(3, main)
    assert_all_raise([found.pop(frozen)], LeftOutError, f"rank {frozen} was left out", (frozen,))
    assert [outcome.value for outcome in found] == [2, 2]


@pytest.mark.parametrize(("size", "message"), [(2, "without a majority"), (3, "min_size is 3")])
def test_a_refusal_also_binds_a_rank_that_wakes_later(size, message):
    def main(rank):
        world = meshcore.init()
        pid = members(world, os.getpid())[-1]
        strike(world, freeze, size - 1)
        try:
            world.shrink(timeout=0.5, min_size=size if rank == 0 else 1)
        finally:
            if rank == 0:
                time.sleep(0.5)
                os.kill(pid, signal.SIGCONT)

    assert_all_raise(outcomes(size, main), CommError, message, (size - 1,))


def test_a_minority_that_gives_up_does_not_bind_those_that_are_late():
    def main(rank):
        meet(world := meshcore.init())
        time.sleep(3.5 * bool(rank))
        return members(world.shrink(timeout=5 if rank else 0.1), rank)

    found = outcomes(3, main)
    assert_all_raise(found[:1], CommError, "without a majority", (1, 2))
    assert [outcome.value for outcome in found[1:]] == [[1, 2]] * 2


@pytest.mark.parametrize("late", [0, 2])
def test_a_rank_that_does_not_call_in_time_is_left_out(late, tmp_path):
    def main(rank):
        mesh = init_device_mesh("cpu", (3,))
        meet(mesh.world)
        while rank == late and not (tmp_path / "shrunk").exists():
            time.sleep(0.05)
        if rank == late:
            time.sleep(0.5)
            assert type(fails(mesh.comm().barrier)) is LeftOutError
        world = mesh.world.shrink(timeout=1)
        (tmp_path / "shrunk").touch()
        time.sleep(1)
        return members(world, rank)

    found = outcomes(3, main)
    assert_all_raise([found.pop(late)], LeftOutError, "did not call shrink in time")
    assert [outcome.value for outcome in found] == [without(3, late)] * 2


def test_a_rank_that_is_slow_but_in_time_is_kept():
    def main(rank):
        world = meshcore.init()
        pids = members(world, os.getpid())
        strike(world, freeze, 0)  # For long enough that the others pass it over as a candidate.
        if rank == 1:
            threading.Timer(4, os.kill, [pids[0], signal.SIGCONT]).start()
        time.sleep(5 * (rank == 2))
        return members(world.shrink(), rank)

    assert survive(3, main, []) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("moment", ["_take", "_port_of"], ids=["decided", "undecided"])
def test_an_excluded_rank_that_dies_after_it_has_voted(moment):
    def main(rank):
        meet(world := meshcore.init())
        if rank == 2:
            original, calls = getattr(voting._Voter, moment), iter([moment == "_take", True])
            setattr(voting._Voter, moment, lambda *a: kill() if next(calls) else original(*a))
        time.sleep(0.8 * (rank == 1))
        return members(world.shrink(exclude=[2]), rank)

    assert survive(3, main, [2]) == [[0, 1]] * 2


@pytest.mark.parametrize("culprit", [0, 1])
def test_two_ranks_survive_a_kill_and_not_a_freeze(culprit):
    def main(rank, fault):
        strike(world := meshcore.init(), fault, culprit)
        world = world.shrink(timeout=1)
        return members(world, rank), members(world.shrink(), rank)

    assert survive(2, lambda rank: main(rank, kill), [culprit]) == [([1 - culprit],) * 2]
    found = outcomes(2, lambda rank: main(rank, freeze), unawaited=[culprit])
    assert_all_raise([found[1 - culprit]], CommError, "without a majority", (culprit,))


def test_a_forked_child_does_not_keep_its_dead_parent_alive():
    def main(rank):
        world = meshcore.init()
        if rank == 0 and not os.fork():
            time.sleep(6)
            os._exit(0)
        strike(world, kill, 0)
        return members(world.shrink(timeout=1), rank)

    assert survive(2, main, [0]) == [[1]]


#: The steps of a shrink, each with the rank that is to fail as it comes there.
STEPS = {
    "before it votes": (voting._Voter, "_vote_in", 3),
    "the ballot's host, while it counts": (ballot.Ballot, "_conclude", 1),
    "the ballot's host, once it has decided": (ballot.Ballot, "_publish", 1),
    "before it confirms": (forming, "confirm", 3),
    "the new store's host": (forming, "join_store", 1),
    "while the groups connect": (shrinking._Shrink, "_connect", 2),
}


@pytest.mark.parametrize(
    ("step", "fault"),
    [(step, kill) for step in STEPS]
    + [(step, freeze) for step in ("the ballot's host, while it counts", "the new store's host")],
)
def test_a_second_rank_fails_during_the_shrink(step, fault):
    second = STEPS[step][2]

    def main(rank):
        if rank == second:
            setattr(*STEPS[step][:2], lambda *_: fault())
        strike(world := meshcore.init(), kill, 0)
        world = world.shrink(timeout=None if fault is kill else 2)
        assert list(world.previous_ranks) == members(world, rank)
        return members(world, rank)

    assert survive(5, main, [0, second]) == [without(5, 0, second)] * 3


def test_ranks_that_are_no_candidates_become_ones():
    def main(rank):
        roster._MOST_CANDIDATES = 2
        world = meshcore.init()
        for _ in range(3):
            strike(world, kill, 0)
            world = world.shrink()
        found = members(world, rank)
        strike(world, kill, 0, 1)
        with pytest.raises(CommError, match="none of ranks 0-1, which could count the calls"):
            world.shrink()
        return found

    assert survive(6, main, range(5)) == [[3, 4, 5]]
