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
from meshcore._world.succession import Succession
from support.expect import assert_all_raise
from support.ranks import await_exit, outcomes
from support.shrinking import (
    fails,
    file_barrier,
    freeze,
    kill,
    meet,
    members,
    strike,
    survive,
    wait_until,
    wake,
    without,
)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 3])
def test_a_frozen_rank_is_left_out_and_learns_so_when_it_wakes(backend, frozen, tmp_path):
    def main(rank):
        mesh = init_device_mesh("cpu", (4,))
        pid = mesh.comm().all_gather_object(os.getpid())[frozen]
        meshcore.watch(warn_after=2, abort_after=8, report=tmp_path / "report")
        strike(mesh.world, freeze, frozen)
        if rank != 1:
            fails(lambda: mesh.comm().all_reduce(torch.ones(1)))
        world = mesh.world.shrink(timeout=2)
        if rank == 1:
            wake(pid)
        before = members(world, rank)
        await_exit(pid)
        return [before, members(world, rank)]

    found = outcomes(4, main)
    message = rf"rank {frozen} was left out \(did not answer\).* has shrunk to 3 rank"
    assert_all_raise([found.pop(frozen)], LeftOutError, message, (frozen,))
    assert [outcome.value for outcome in found] == [[without(4, frozen)] * 2] * 3
    (line,) = map(json.loads, (tmp_path / "report").read_text().splitlines()[-1:])
    assert (line["kind"], line["ranks"]) == ("shrunk", [frozen])


def freeze_at(owner, name):
    original = getattr(owner, name)

    def freeze_once(*arguments):
        setattr(owner, name, original)
        freeze()
        return original(*arguments)

    setattr(owner, name, freeze_once)


@pytest.mark.slow
@pytest.mark.parametrize("job_ends", [True, False])
@pytest.mark.parametrize(
    ("frozen", "moment"),
    [(0, (World, "shrink")), (0, (ballot.Ballot, "_publish")), (2, (voting._Voter, "_take"))],
    ids=["before", "with a decision of its own", "after it has voted"],
)
def test_a_rank_that_wakes_later_does_not_go_on_alone(frozen, moment, job_ends, tmp_path):
    def main(rank):
        world = meshcore.init(timeout=20)
        pid = members(world, os.getpid())[frozen]
        meet(world)
        if rank == frozen:
            freeze_at(*moment)
        world = world.shrink() if rank == frozen else world.shrink(timeout=1)
        if job_ends:
            meshcore.shutdown()
        file_barrier(tmp_path, "shrunk", rank, 2)
        if rank == 1:
            wake(pid)
        await_exit(pid)
        return world.size

    found = outcomes(3, main)
    assert_all_raise([found.pop(frozen)], LeftOutError, f"rank {frozen} was left out", (frozen,))
    assert [outcome.value for outcome in found] == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "message"), [(2, "without a majority"), (3, "min_size is 3")])
def test_a_failed_shrink_also_fails_a_rank_that_wakes_later(size, message):
    def main(rank):
        world = meshcore.init()
        pid = members(world, os.getpid())[-1]
        strike(world, freeze, size - 1)
        try:
            world.shrink(timeout=0.5, min_size=size if rank == 0 else 1)
        finally:
            if rank == 0:
                wake(pid)

    assert_all_raise(outcomes(size, main), CommError, message, (size - 1,))


def test_a_minority_that_gives_up_does_not_stop_the_late_ranks(tmp_path):
    def main(rank):
        meet(world := meshcore.init())
        if rank:
            wait_until((tmp_path / "gave up").exists)
        try:
            return members(world.shrink(timeout=5 if rank else 0.1), rank)
        finally:
            (tmp_path / "gave up").touch()

    found = outcomes(3, main)
    assert_all_raise(found[:1], CommError, "without a majority", (1, 2))
    assert [outcome.value for outcome in found[1:]] == [[1, 2]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, 2])
def test_a_rank_that_does_not_call_in_time_is_left_out(late, tmp_path):
    def main(rank):
        mesh = init_device_mesh("cpu", (3,))
        comm = mesh.comm()
        meet(mesh.world)
        if rank == late:
            wait_until((tmp_path / "shrunk").exists)
            wait_until(lambda: type(fails(comm.barrier)) is LeftOutError)
        world = mesh.world.shrink(timeout=1)
        (tmp_path / "shrunk").touch()
        return members(world, rank)

    found = outcomes(3, main)
    assert_all_raise([found.pop(late)], LeftOutError, "did not call shrink in time")
    assert [outcome.value for outcome in found] == [without(3, late)] * 2


@pytest.mark.slow
def test_a_rank_that_is_slow_but_in_time_is_kept():
    def main(rank):
        world = meshcore.init()
        pids = members(world, os.getpid())
        strike(world, freeze, 0)  # For long enough that the others pass it over as a candidate.
        if rank == 1:
            threading.Timer(4, os.kill, [pids[0], signal.SIGCONT]).start()
        if rank == 2:
            time.sleep(5)
        return members(world.shrink(), rank)

    assert survive(3, main, []) == [[0, 1, 2]] * 3


@pytest.mark.slow
@pytest.mark.parametrize("decided", [True, False])
def test_an_excluded_rank_that_dies_after_it_has_voted(decided, tmp_path):
    def die_if_due(voter, answer):
        (tmp_path / "voted").touch()
        if answer.outcome or not decided:
            kill()

    def main(rank):
        world = meshcore.init()
        pid = members(world, os.getpid())[2]
        meet(world)
        if rank == 2:
            voting._Voter._take = die_if_due
        if rank == 1:
            wait_until((tmp_path / "voted").exists)
        if rank == 1 and not decided:
            await_exit(pid)
        return members(world.shrink(exclude=[2] if rank == 1 else []), rank)

    assert survive(3, main, [2]) == [[0, 1]] * 2


def test_one_host_goes_on_when_most_of_its_ranks_have_died_or_closed_their_world(tmp_path):
    def main(rank):
        strike(world := meshcore.init(), kill, 0, 1)
        if rank == 2:
            world.close(abort=True)
            return wait_until((tmp_path / "shrunk").exists)
        try:
            return members(world.shrink(), rank)
        finally:
            (tmp_path / "shrunk").touch()

    assert survive(5, main, [0, 1]) == [None, [3, 4], [3, 4]]


@pytest.mark.slow
@pytest.mark.parametrize("culprit", [0, 1])
def test_two_ranks_survive_a_kill_and_not_a_freeze(culprit):
    def main(rank, fault):
        strike(world := meshcore.init(), fault, culprit)
        world = world.shrink(timeout=1)
        return members(world, rank), members(world.shrink(), rank)

    assert survive(2, lambda rank: main(rank, kill), [culprit]) == [([1 - culprit],) * 2]
    found = outcomes(2, lambda rank: main(rank, freeze), unawaited=[culprit])
    assert_all_raise([found[1 - culprit]], CommError, "without a majority", (culprit,))


def test_a_forked_child_does_not_keep_its_dead_parent_alive(tmp_path):
    def main(rank):
        world = meshcore.init()
        if rank == 0 and not os.fork():
            wait_until((tmp_path / "done").exists)
            os._exit(0)
        strike(world, kill, 0)
        return members(world.shrink(timeout=1), rank)

    try:
        assert survive(2, main, [0]) == [[1]]
    finally:
        (tmp_path / "done").touch()


#: The steps of a shrink, each with the rank that fails when it reaches that step.
STEPS = {
    "before it votes": (voting._Voter, "_vote_in", 3),
    "the coordinator, while it counts": (ballot.Ballot, "_decide", 1),
    "the coordinator, once it has decided": (ballot.Ballot, "_publish", 1),
    "before it confirms": (forming, "confirm", 3),
    "before it starts the new store": (forming, "find_store", 1),
    "the new store's host": (forming, "join_store", 1),
    "while the groups connect": (Succession, "_connect", 2),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "fault"),
    [(step, kill) for step in STEPS]
    + [(step, freeze) for step in ("the coordinator, while it counts", "the new store's host")],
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


def test_other_ranks_become_candidates_as_candidates_die():
    def main(rank):
        roster._MAX_CANDIDATES = 2
        world = meshcore.init()
        for _ in range(3):
            strike(world, kill, 0)
            world = world.shrink()
        found = members(world, rank)
        strike(world, kill, 0, 1)
        with pytest.raises(CommError, match=r"no coordinator \(ranks 0-1\) is reachable"):
            world.shrink()
        return found

    assert survive(6, main, range(5)) == [[3, 4, 5]]
