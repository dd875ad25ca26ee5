"""`World.shrink`: whose calls it aborts, and what its arguments do."""

import socket
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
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
from support.expect import assert_all_raise
from support.plugins import OtherGloo, register
from support.ranks import outcomes, run
from support.shrinking import fails, freeze, kill, meet, members, strike, survive, without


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


def test_a_death_is_noticed_while_all_others_make_a_mesh():
    def main(rank):
        strike(world := meshcore.init(), kill, 1)
        assert fails(lambda: init_device_mesh("cpu", (3,))).ranks == (1,)
        return members(world.shrink(), rank)

    assert survive(3, main, [1]) == [[0, 2]] * 2


@pytest.mark.slow
@pytest.mark.bridge
def test_ranks_are_woken_wherever_they_wait(backend):
    """None waits for the dead rank, and the timeout passes before their calls are aborted."""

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


@pytest.mark.slow
@pytest.mark.parametrize("through", ["comm", "torch"])
def test_a_rank_that_is_known_to_be_in_a_call_is_waited_for(through):
    """meshcore sees its own call, which no abort ends. Of torch's call, it sees the slow abort."""

    class SlowToAbort(OtherGloo):
        def abort(self, native):
            if through == "torch":
                time.sleep(3)
                super().abort(native)

    def main(rank):
        register(SlowToAbort())
        world = meshcore.init(backend="gloo")
        mesh = init_device_mesh("cpu", (3,), backend="other", timeout=4)
        receive = {
            "comm": mesh.comm().recv,
            "torch": partial(dist.recv, group=mesh.get_group()),
        }[through]
        meet(world)
        if rank == 2:
            fails(lambda: receive(torch.ones(1), 0))
        return members(world.shrink(timeout=0.1), rank)

    assert survive(3, main, []) == [[0, 1, 2]] * 3


@pytest.mark.slow
def test_by_default_a_rank_in_a_call_that_cannot_be_aborted_is_waited_for():
    """meshcore does not see this receive from any rank, which outlasts the world's timeout."""

    def main(rank):
        world = meshcore.init(timeout=5)
        group = dist.new_group(timeout=timedelta(seconds=6.5))
        meet(world)
        if rank == 2:
            fails(lambda: dist.recv(torch.ones(1), group=group))
        return members(world.shrink(), rank)

    assert survive(3, main, []) == [[0, 1, 2]] * 3


def test_a_rank_whose_call_has_failed_no_longer_counts_as_waiting():
    def main(rank):
        mesh = init_device_mesh("cpu", (2,))
        strike(mesh.world, kill, 1)
        fails(mesh.comm().barrier)
        return mesh.world._state.interrupter.is_waiting()

    assert survive(2, main, [1]) == [False]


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
    """An excluded rank's call counts toward the majority, and one caller can exclude a rank."""

    def main(rank):
        named = torch.tensor(excluded) if asker in (None, rank) else ()
        return members(meshcore.init().shrink(exclude=named), rank)

    found = outcomes(4, main)
    assert_all_raise([found[rank] for rank in excluded], LeftOutError, r"left out \(excluded\)")
    kept = without(4, *excluded)
    assert [found[rank].value for rank in kept] == [kept] * len(kept)


def test_an_excluded_rank_is_not_waited_for():
    def main(rank):
        strike(world := meshcore.init(), freeze, 2)
        return members(world.shrink(exclude=2), rank)

    assert survive(3, main, [2]) == [[0, 1]] * 2


def test_min_size_fails_on_all_ranks_alike():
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


@pytest.mark.parametrize("flaw", ["survives_peer_death", "can_abort"])
def test_a_backend_that_cannot_go_on_says_so_at_once(flaw):
    def main(rank):
        register(type("Limited", (OtherGloo,), {flaw: False})())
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
