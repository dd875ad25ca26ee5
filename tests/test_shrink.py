"""`World.shrink` on one host: who is left out, who is woken, and what works afterwards."""

import copy
import json
import os
import signal
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import meshcore
from meshcore import (
    ClosedError,
    CommError,
    LeftOutError,
    MeshError,
    UnsupportedError,
    World,
    init_device_mesh,
)
from meshcore._control.server import host_successor
from meshcore._shrink import ballot, forming, roster, voting
from meshcore._torch.name_lookups import stop_name_lookups
from meshcore._util.processes import free_port
from meshcore._world import shrink as shrinking
from meshcore.cli.status import take_snapshot
from support.expect import SOON, assert_all_raise
from support.plugins import OtherGloo, register
from support.ranks import outcomes, run
from support.shrinking import fails, freeze, holdings, kill, listening, meet, members, strike


def survive(size, function, lost, **how):
    """What the other ranks return. It came too soon for them to have waited out a timeout."""
    found = outcomes(size, function, unawaited=lost, **how)
    found = [outcome for rank, outcome in enumerate(found) if rank not in lost]
    if error := next((outcome.error for outcome in found if outcome.error), None):
        raise error
    assert max(outcome.took + outcome.took_to_exit for outcome in found) < SOON
    return [outcome.value for outcome in found]


def without(size, *lost):
    return [rank for rank in range(size) if rank not in lost]


@pytest.mark.bridge
@pytest.mark.parametrize("dead", [0, 2])
def test_the_survivors_go_on(backend, dead):
    def main(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        old, comm = mesh.world, mesh.comm("tp")
        assert old.previous_ranks == (0, 1, 2, 3)
        strike(old, kill, dead)
        try:
            while True:
                comm.all_reduce(torch.ones(1))
                dist.all_reduce(torch.ones(1), group=mesh.get_group("dp"))
        except (CommError, RuntimeError):
            world = old.shrink()
        assert old.closed
        assert meshcore.init() is world
        assert (world.device, world.timeout) == (old.device, old.timeout)
        for call in (comm.barrier, mesh.comm, lambda: mesh.get_group(0), old.shrink):
            with pytest.raises(ClosedError, match="closed by shrink"):
                call()
        assert list(world.previous_ranks) == members(world, rank)
        return world.previous_ranks[world.rank], members(world, rank)

    assert survive(4, main, [dead]) == [(r, without(4, dead)) for r in without(4, dead)]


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


def test_a_death_is_noticed_while_all_others_make_a_mesh():
    def main(rank):
        strike(world := meshcore.init(), kill, 1)
        assert fails(lambda: init_device_mesh("cpu", (3,))).ranks == (1,)
        return members(world.shrink(), rank)

    assert survive(3, main, [1]) == [[0, 2]] * 2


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


@pytest.mark.bridge
def test_ranks_are_woken_wherever_they_wait(backend):
    """None of them waits for the dead rank, and the timeout is shorter than their notice."""

    def main(rank):
        mesh, t = init_device_mesh("cpu", (-1,)), torch.ones(1)
        made_by_torch = dist.new_group(list(range(1, 9)))
        on_backend = dist.new_group([4, 7], backend=backend)
        pair = meshcore.DeviceMesh("cpu", [5, 7], backend="gloo")
        model = (
            DistributedDataParallel(torch.nn.Linear(1, 1), process_group=pair.get_group())
            if rank in (5, 7)
            else None
        )
        strike(mesh.world, kill, 9)
        waits = {
            0: lambda: mesh.comm().recv(t, 7),
            1: lambda: dist.recv(t, 7),
            2: lambda: dist.irecv(t, 7, group=made_by_torch).wait(),
            3: lambda: dist.all_reduce(t, group=made_by_torch),
            4: lambda: dist.all_reduce(t, group=on_backend),
            5: lambda: model(t).sum().backward(),
            6: lambda: init_device_mesh("cpu", (2, 5)),
        }
        if rank in waits:
            error = fails(waits[rank])
            if rank in (0, 6):
                assert "has begun to shrink" in str(error)
                assert error.ranks == (9,)
        else:
            time.sleep(0.5)
        return members(mesh.world.shrink(timeout=0.1), rank)

    assert survive(10, main, [9]) == [list(range(9))] * 9


def test_a_rank_that_cannot_be_woken_is_waited_for():
    def main(rank):
        world = meshcore.init()
        group = dist.new_group(timeout=timedelta(seconds=4))
        meet(world)
        if rank == 2:  # Gloo ties a receive from any rank to no connection.
            fails(lambda: dist.recv(torch.ones(1), group=group))
        return members(world.shrink(timeout=0.1), rank)

    assert survive(3, main, []) == [[0, 1, 2]] * 3


def test_a_shrink_with_no_fault_lets_the_last_call_end_and_touches_no_other_socket(
    backend, tmp_path
):
    def main(rank):
        mesh = init_device_mesh("cpu", (3,))
        server = socket.create_server(("127.0.0.1", 0))
        own = socket.create_connection(server.getsockname())
        other = World(dist.FileStore(str(tmp_path / "store"), 3), rank, 3, device="cpu")
        apart = init_device_mesh("cpu", (3,), world=other)
        t = torch.ones(2**20)
        if rank == 0:
            mesh.comm().send(t, 1)
        if rank == 1:
            mesh.comm().recv(t, 0)
        world = mesh.world.shrink()
        own.sendall(b"!")
        assert server.accept()[0].recv(1) == b"!"
        apart.comm().barrier()
        return members(world, rank)

    assert survive(3, main, []) == [[0, 1, 2]] * 3


@pytest.mark.parametrize(("asker", "excluded"), [(None, [0, 1, 2]), (0, [3])])
def test_exclude(asker, excluded):
    """An excluded rank's call counts toward the majority, and one caller's word is enough."""

    def main(rank):
        named = torch.tensor(excluded) if asker in (None, rank) else ()
        return members(meshcore.init().shrink(exclude=named), rank)

    found = outcomes(4, main)
    assert_all_raise([found[rank] for rank in excluded], LeftOutError, r"left out \(excluded\)")
    kept = without(4, *excluded)
    assert [found[rank].value for rank in kept] == [kept] * len(kept)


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


def test_an_excluded_rank_is_not_waited_for():
    def main(rank):
        strike(world := meshcore.init(), freeze, 2)
        return members(world.shrink(exclude=2), rank)

    assert survive(3, main, [2]) == [[0, 1]] * 2


def test_min_size_refuses_on_all_ranks_alike():
    def main(rank):
        strike(world := meshcore.init(), kill, 0)
        try:
            world.shrink(min_size=4 if rank == 2 else 1)
        finally:
            assert world.closed
            assert not dist.is_initialized()

    found = outcomes(4, main, unawaited=[0])[1:]
    message = r"without rank 0 \(died or ended\), its size would be 3, and min_size is 4"
    assert_all_raise(found, CommError, message, (0,))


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


@pytest.mark.parametrize("dying", [0, -1], ids=["the host", "another"])
def test_many_in_a_row_leave_nothing_over(backend, dying):
    def main(rank):
        host_successor("127.0.0.1", None, 5).close()  # A process's first store opens a pipe.
        before, world, held = holdings(), meshcore.init(), []
        for round_ in range(7):
            if round_ in (1, 2, 3):
                strike(world, kill, dying % world.size)
            world = world.shrink()
            members(world, rank)
            if round_ in (3, 6):
                meet(world)
                held.append(holdings())
                assert listening() == {"127.0.0.1"}
                dist.barrier()
        found = members(world, rank)
        meshcore.shutdown()
        assert held[0] == held[1]
        assert holdings() == before
        return found

    lost = [0, 1, 2] if dying == 0 else [2, 3, 4]
    assert survive(5, main, lost) == [without(5, *lost)] * 2


@pytest.mark.bridge
@pytest.mark.parametrize("name", ["gloo", pytest.param("shm", marks=pytest.mark.shm)])
@pytest.mark.parametrize("dead", [0, 2])
def test_a_default_group_that_the_user_made(name, dead):
    def main(rank):
        meshcore.register_with_torch()
        dist.init_process_group(name, timeout=timedelta(seconds=77))
        strike(world := meshcore.init(), kill, dead)
        if rank == 1:
            fails(lambda: dist.recv(torch.ones(1), 3))
        world = world.shrink()
        assert dist.get_backend() == name
        assert world._state.bridge.default.seconds == 77
        dist.barrier(dist.new_group())
        return members(world, rank)

    assert survive(4, main, [dead]) == [without(4, dead)] * 3


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_a_world_apart_from_torch(kind, tmp_path):
    port = free_port()

    def main(rank):
        stop_name_lookups()
        if kind == "tcp":
            store = dist.TCPStore("127.0.0.1", port, 3, is_master=rank == 0)
        else:
            store = dist.FileStore(str(tmp_path / "store"), 3)
        strike(world := World(store, rank, 3, device="cpu"), kill, 0)
        with world.shrink() as world:
            assert not dist.is_initialized()
            return members(world, rank)

    assert survive(3, main, [0]) == [[1, 2]] * 2


@pytest.mark.bridge
def test_dtensor_and_fsdp2_work_afterwards(backend):
    def step(shape):
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        whole, plain = torch.arange(12.0).view(6, 2), torch.nn.Linear(2, 6)
        spread = distribute_tensor(whole, mesh["shard"], [Shard(0)])
        assert (spread + spread).full_tensor().equal(2 * whole)
        model = fully_shard(copy.deepcopy(plain), mesh=mesh)
        for each in (plain, model):
            each(whole).square().sum().backward()
        torch.testing.assert_close(model.weight.grad.full_tensor(), plain.weight.grad)
        return mesh.world

    def main(rank):
        strike(world := step((2, 2)), kill, 0, 3)
        world = world.shrink()
        return step((1, 2)) is world

    assert survive(4, main, [0, 3]) == [True] * 2


@pytest.mark.bridge
@pytest.mark.parametrize(("dead", "by_hand"), [(0, False), (3, True)])
def test_the_watchdog_works_afterwards(dead, by_hand, tmp_path):
    report, port = tmp_path / "report", free_port()

    def main(rank):
        if by_hand:
            meshcore.watch()
        world = meshcore.init()
        time.sleep(0.3)
        strike(world, kill, dead)
        fails(lambda: dist.all_reduce(torch.ones(1)))
        world = world.shrink()
        dist.barrier()
        if world.rank == 1:
            while "absent" not in report.read_text():
                time.sleep(0.1)
            snapshot = take_snapshot(("127.0.0.1", port))
            assert (snapshot.size, snapshot.at_fault) == (3, [1])
        dist.barrier()

    variables = {"MESHCORE_WARN_AFTER": 2, "MESHCORE_REPORT": report, "MASTER_PORT": port}
    survive(4, main, [dead], env=lambda rank: variables)
    lines = list(map(json.loads, report.read_text().splitlines()))
    assert [(e["kind"], e["ranks"]) for e in lines[:2]] == [("shrunk", [dead]), ("absent", [1])]
    assert f"from 4 ranks to 3, without rank {dead} (died or ended)" in lines[0]["message"]


def test_a_stranger_at_a_ranks_port_changes_nothing():
    def main(rank):
        world = meshcore.init()
        port = world._state.participant._listener.contact.port
        for junk in (b"", b"GET / HTTP/1.1\r\n" * 9, b"\xff" * 33 + b'{"notice": {}}\n'):
            with socket.create_connection(("127.0.0.1", port)) as stranger:
                stranger.sendall(junk)
        members(world, rank)
        return members(world.shrink(), rank)

    assert run(2, main) == [[0, 1]] * 2


@pytest.mark.parametrize("flaw", ["survives_peer_death", "can_abort"])
def test_a_backend_that_cannot_go_on_says_so_at_once(flaw):
    def main(rank):
        register(type("Frail", (OtherGloo,), {flaw: False})())
        mesh = init_device_mesh("cpu", (2,), backend="other")
        if rank == 0:
            with pytest.raises(UnsupportedError, match=r"the backend 'other' (does not|cannot)"):
                mesh.world.shrink()
        return members(mesh.world, rank)

    assert run(2, main) == [[0, 1]] * 2


def test_ranks_that_have_never_met_cannot_shrink():
    def main(rank):
        dist.init_process_group("gloo")
        mesh = meshcore.DeviceMesh.from_group(dist.group.WORLD, "cpu")
        with pytest.raises(UnsupportedError, match=r"Call meshcore.init\(\) before from_group"):
            mesh.world.shrink()
        dist.barrier()

    run(2, main)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exclude": [4]}, "holds rank 4, but this world has ranks 0 to 3"),
        ({"exclude": [-1]}, "holds rank -1"),
        ({"exclude": "2"}, "must be an integer, got '2'"),
        ({"exclude": range(4)}, "every rank"),
        ({"min_size": 0}, "from 1 to this world's size, 4, got 0"),
        ({"min_size": 5}, "got 5"),
        ({"min_size": 1.5}, "must be an integer"),
        ({"timeout": -1}, "timeout must be"),
    ],
)
def test_a_wrong_argument_leaves_the_world_open(arguments, message):
    with World.simulated(4) as world:
        with pytest.raises(MeshError, match=message):
            world.shrink(**arguments)
        assert not world.closed


def test_worlds_with_no_other_process():
    with World.simulated(8, rank=5).shrink(exclude={0, 1}) as world:
        assert (world.rank, world.previous_ranks) == (3, (2, 3, 4, 5, 6, 7))
        assert init_device_mesh("cpu", (-1, 2), world=world).shape == (3, 2)
        for _ in range(2):
            with pytest.raises(LeftOutError):
                world.shrink(exclude=[3])
        with pytest.raises(ClosedError, match="raised LeftOutError: rank 3 was left out"):
            init_device_mesh("cpu", (-1,), world=world)
    with pytest.raises(CommError, match="min_size is 2"):
        World.simulated(2).shrink(exclude=[1], min_size=2)
    assert members(meshcore.init(device="cpu").shrink(), 7) == [7]
