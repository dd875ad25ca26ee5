"""Worlds: by hand, adopted, closed, and started again."""

import gc
import threading
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore import ClosedError, MeshError, World, init_device_mesh
from support.ranks import on_ranks, outcomes, run

pytestmark = pytest.mark.bridge


def total(mesh):
    t = torch.tensor(mesh.get_rank() + 1)
    mesh.comm().all_reduce(t)
    return t.item()


def test_with_no_launcher_there_is_one_rank():
    mesh = init_device_mesh("cpu", (-1, 1), timeout=12)
    assert (mesh.size(), total(mesh), dist.get_world_size()) == (1, 1, 1)
    assert meshcore.init() is meshcore.init(device="cpu", timeout=12) is mesh.world
    with pytest.raises(MeshError, match="exists already, with another timeout"):
        meshcore.init(timeout=13)


def test_a_first_mesh_that_fails_leaves_nothing_behind():
    with pytest.raises(MeshError, match="holds 4 ranks, but the world has 1"):
        init_device_mesh("cpu", (2, 2), timeout=5)
    assert not dist.is_initialized()
    assert meshcore.init(timeout=6).timeout.seconds == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: World("store", 0, 2), "store must be a torch.distributed.Store"),
        (lambda: World(dist.HashStore(), 2, 2), "rank must be from 0 to 1"),
        (lambda: World.simulated(0), "size must be from 1"),
        (lambda: meshcore.init(placement="node"), "'rank' or 'host'"),
        (lambda: meshcore.init(survive="yes"), "survive must be True or False"),
        (lambda: meshcore.init(device="gpu"), "device must be one of"),
        (lambda: [World.simulated(2).install() for _ in range(2)], "already has a default"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(MeshError, match=message):
        call()


def test_two_worlds_at_once_and_again_on_one_store(tmp_path):
    def main(rank):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        for _ in range(2):
            with World(store, rank, 3) as forward, World(store, 2 - rank, 3) as backward:
                meshes = [init_device_mesh("cpu", (3,), world=w) for w in (forward, backward)]
                t = torch.tensor(rank)
                meshes[1].comm().broadcast(t, 0)
                assert (t.item(), dist.is_initialized()) == (2, False)
                backward.close()
                forward.install()
                dist.all_reduce(t, group=meshes[0].get_group())
                assert t.item() == 6
                assert init_device_mesh("cpu", (3,)).world is forward
            assert not dist.is_initialized()

    run(3, main)


def test_worlds_on_threads_of_one_process():
    store, totals = dist.HashStore(), {}

    def main(rank):
        with World(store, rank, 3, device="cpu", timeout=30) as world:
            totals[rank] = total(init_device_mesh("cpu", (3,), world=world))

    threads = [threading.Thread(target=main, args=(rank,)) for rank in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {0: 6, 1: 6, 2: 6}


@on_ranks(2)
def test_an_adopted_group_is_not_shared_retimed_or_closed(rank):
    dist.init_process_group("gloo", timeout=timedelta(seconds=33))
    for _ in range(2):
        mesh = init_device_mesh("cpu", (2,))
        assert mesh.get_group() is not dist.group.WORLD
        mesh.set_timeout(5)
        assert total(mesh) == 3
        meshcore.shutdown()
        assert dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds == 33
        assert len(dist.distributed_c10d._world.pg_map) == 1
        dist.barrier()
    mesh = init_device_mesh("cpu", (2,))
    dist.destroy_process_group()
    assert mesh.world.closed


@pytest.mark.parametrize("close", [meshcore.shutdown, dist.destroy_process_group])
def test_close_and_start_again(close):
    def main(rank):
        process, counts = psutil.Process(), []
        for _ in range(4):
            mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=("dp", "tp"))
            comm, exported = mesh.comm("dp"), mesh.to_torch()
            assert total(mesh) == 6
            close()
            assert not dist.is_initialized()
            assert mesh.world.communicators == []
            assert mesh.shape == exported.shape == (3, 1)
            for call in (comm.barrier, mesh.comm, mesh.flatten, mesh.to_torch, mesh.get_all_groups):
                with pytest.raises(ClosedError, match="closed"):
                    call()
            gc.collect()
            assert process.net_connections() == []
            counts.append(process.num_fds())
        assert counts[-1] == counts[0]

    run(3, main)


@on_ranks(2)
def test_destroying_one_group_closes_only_that(rank):
    mesh = init_device_mesh("cpu", (2,), timeout=20, world=meshcore.init())
    dist.destroy_process_group(mesh.get_group())
    with pytest.raises(ClosedError):
        mesh.comm().barrier()
    assert total(init_device_mesh("cpu", (2,), timeout=20)) == 3


def test_the_stores_host_stays_for_ranks_that_still_need_it():
    def main(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        if rank >= 2:
            threading.Event().wait(3)
            return total(mesh[1].flatten("late", backend=meshcore.Options(timeout=9)))

    found = outcomes(4, main)
    assert [outcome.value for outcome in found] == [None, None, 7, 7]
    assert [outcome.log for outcome in found] == [""] * 4
