"""A failure belongs to one group, and to the time until the ranks have recovered."""

import gc
import os
import signal
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import meshcore
from meshcore import CommError, CommTimeoutError, UnsupportedError, init_device_mesh
from support.plugins import OtherGloo, register
from support.ranks import on_ranks, outcomes, run
from support.watched import eventually

pytestmark = pytest.mark.bridge


def total(comm):
    t = torch.ones(1)
    comm.all_reduce(t)
    return t.item()


def fail_without(culprit, mesh, folder, dims=(0,)):
    """The culprit stays away until the others have caught their errors. Returns whom they blame."""
    rank, blamed = mesh.get_rank(), None
    mesh.set_timeout(0.3 if mesh.size() == 2 else 2)  # Innocent ranks must have time to meet.
    if rank != culprit:
        with pytest.raises(CommTimeoutError) as caught:
            [total(mesh.comm(dim)) for dim in dims]
        blamed = caught.value.ranks
    folder.mkdir(exist_ok=True)
    (folder / str(rank)).touch()
    eventually(lambda: len(list(folder.iterdir())) == mesh.size())
    return blamed


def test_each_failure_names_its_own_culprit(backend, tmp_path):
    def main(rank):
        return [
            fail_without(culprit, init_device_mesh("cpu", (2, 2)), tmp_path / str(culprit), (1, 0))
            for culprit in (3, 1, 0)
        ]

    for rank, blamed in enumerate(run(4, main)):
        assert blamed == [None if rank == culprit else (culprit,) for culprit in (3, 1, 0)]


def test_a_rank_that_caught_an_error_and_then_stalls_is_named(tmp_path):
    def main(rank):
        fail_without(1, init_device_mesh("cpu", (2,)), tmp_path)
        if rank == 0:
            signal.pause()
        init_device_mesh("cpu", (2,), timeout=1)

    error = outcomes(2, main, unawaited=[0])[1].error
    assert (type(error), error.ranks) == (CommTimeoutError, (0,))


def test_a_job_that_has_recovered_closes_cleanly(tmp_path):
    def main(rank):
        aborted = []

        class Watched(OtherGloo):
            priority = 99

            def abort(self, native):
                aborted.append(native)
                super().abort(native)

        register(Watched())
        fail_without(1, init_device_mesh("cpu", (2,)), tmp_path)
        assert total(init_device_mesh("cpu", (2,)).comm()) == 2
        assert len(aborted) == 1
        meshcore.shutdown()
        assert len(aborted) == 1

    run(2, main)


def test_torchs_default_group_is_replaced_if_it_failed(backend, tmp_path):
    def main(rank):
        mesh = init_device_mesh("cpu", (2,), backend="gloo")
        assert mesh.get_group() is dist.group.WORLD
        fail_without(1, mesh, tmp_path)
        init_device_mesh("cpu", (2, 1))
        t = torch.ones(1)
        for group in (None, dist.new_group([0, 1])):
            dist.all_reduce(t, group=group)
        dist.destroy_process_group()
        return t.item(), mesh.world.closed

    assert run(2, main) == [(4, True)] * 2


@on_ranks(2)
def test_a_new_mesh_has_its_own_timeout(rank):
    first = init_device_mesh("cpu", (2,), timeout=600)
    exported = first.to_torch()
    if rank == 0:
        first.set_timeout(2)
    second = init_device_mesh("cpu", (2,), timeout=600)
    assert second.comm().timeout == timedelta(seconds=600)
    assert first.comm().timeout == timedelta(seconds=600 if rank else 2)
    assert total(first.comm()) == total(second.comm()) == 2
    assert second.to_torch().get_group() is not exported.get_group()
    assert init_device_mesh("cpu", (2,), timeout=600).comm() is second.comm()


@on_ranks(2)
def test_meshes_that_are_retimed_and_dropped_do_not_pile_up(rank):
    world = meshcore.init()
    for _ in range(6):
        mesh = init_device_mesh("cpu", (2,), timeout=30)
        assert (mesh.comm().timeout.seconds, total(mesh.comm())) == (30, 2)
        mesh.set_timeout(20)
    assert len(world.communicators) == 3


def test_dtensor_recovers_beside_a_retimed_twin(tmp_path):
    def doubled(mesh):
        return (distribute_tensor(torch.ones(2), mesh.to_torch(), [Shard(0)]) * 2).full_tensor()

    def main(rank):
        meshcore.init()
        first = init_device_mesh("cpu", (2,), timeout=30)
        kept = first.to_torch()
        first.set_timeout(20)
        second = init_device_mesh("cpu", (2,), timeout=30)
        doubled(second)
        fail_without(1, second, tmp_path)
        del second
        return doubled(init_device_mesh("cpu", (2,), timeout=30)).tolist(), kept.size()

    assert run(2, main) == [([2, 2], 2)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("share", [True, False])
def test_failed_groups_are_freed_when_they_are_replaced(backend, share, tmp_path):
    def main(rank):
        meshcore.init()
        process, kept, counts = psutil.Process(), [], []
        for turn in range(4):
            options = meshcore.Options(timeout=30, share=share)
            mesh = init_device_mesh("cpu", (2,), mesh_dim_names=[f"d{turn}"], backend=options)
            kept += [mesh, mesh.comm(), mesh.to_torch()]
            mesh.comm().barrier(async_op=True).wait()
            time.sleep(0.3)  # Idle threads end.
            gc.collect()
            tables = len(dist.distributed_c10d._world.pg_map)
            counts.append((process.num_threads(), process.num_fds(), tables))
            fail_without(turn % 2, mesh, tmp_path / str(turn))
        assert counts[-1] == counts[1]

    run(2, main)


@pytest.mark.usefixtures("backend")
@on_ranks(2)
def test_an_error_in_staging_is_the_callers_alone(rank):
    comm, premul = init_device_mesh("cpu", (2,)).comm(), dist._make_nccl_premul_sum

    class Unreadable(torch.Tensor):
        def detach(self):
            raise OSError("cannot be read")

    strided = torch.ones(2, 2)[:, 0].as_subclass(Unreadable)
    for async_op in (False, True) * (rank == 0):
        with pytest.raises(UnsupportedError, match=r"PREMUL_SUM .* 16 bits"):
            comm.all_reduce(torch.ones(2).to(torch.float8_e5m2), premul(2.0), async_op=async_op)
        for call in (
            lambda **how: comm.all_reduce(strided, **how),
            lambda **how: comm.send(strided, 1, **how),
            lambda **how: comm.sendrecv(torch.ones(2), strided, 1, 1, **how),
        ):
            with pytest.raises(OSError, match="cannot be read"):
                call(async_op=async_op)
    assert total(comm) == 2


def test_a_failed_group_is_not_handed_to_torch(backend, tmp_path):
    def main(rank):
        mesh = init_device_mesh("cpu", (2, 1), timeout=30, world=meshcore.init())
        mesh.to_torch()
        fail_without(1, mesh, tmp_path)
        calls = (mesh.to_torch, mesh.get_all_groups, lambda: mesh.get_cpu_group(0))
        for knows in (rank == 0, True):  # Rank 1 hears of it when the next mesh is made.
            for call in calls * knows:
                with pytest.raises(CommError):
                    call()
            init_device_mesh("cpu", (1, 2))
        assert mesh.get_group(1).size() == 1
        comm = (mesh := init_device_mesh("cpu", (2,))).comm()
        fail_without(1, mesh, tmp_path / "again")
        meshcore.shutdown()
        with pytest.raises(meshcore.ClosedError):
            comm.barrier()

    run(2, main)


@pytest.mark.shm
@on_ranks(2)
def test_a_call_that_failed_unawaited_fails_its_group(rank):
    mesh = init_device_mesh("cpu", (2,))
    mesh.comm().all_reduce(torch.ones(1 + rank), async_op=True)
    with pytest.raises(meshcore.MismatchError):
        eventually(lambda: mesh.get_group() is None)
    assert total(init_device_mesh("cpu", (2,)).comm()) == 2


@pytest.mark.slow
def test_a_store_that_pauses_is_not_lost(tmp_path):
    def main(rank):
        comm = init_device_mesh("cpu", (3,), timeout=600).comm()
        pids = torch.tensor(os.getpid())
        comm.broadcast(pids, 0)
        for step in range(4):
            if (rank, step) == (1, 2):
                os.kill(int(pids), signal.SIGSTOP)
                threading.Timer(7, os.kill, [int(pids), signal.SIGCONT]).start()
            assert total(comm) == 3
        return total(init_device_mesh("cpu", (3, 1)).comm(0))

    assert run(3, main, env=lambda rank: {"MESHCORE_CHECK": 1}) == [3] * 3
