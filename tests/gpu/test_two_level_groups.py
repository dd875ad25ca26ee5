"""Jobs that mix CUDA ranks on NCCL, ranks of the test device on its own library, and CPU ranks."""

import importlib
import importlib.util
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import meshcore
from meshcore import init_device_mesh
from meshcore.testing._tools import require_trained_alike, small_model, train
from support import elastic_jobs
from support.expect import assert_all_raise
from support.on_nccl import OnNccl, needs_cuda
from support.programs import ROOT
from support.ranks import outcomes, run
from support.shrinking import BROKEN, kill, meet, survive
from support.two_level import check_collectives, parts_of

pytestmark = [needs_cuda, pytest.mark.shm]
#: Without a build of the test device, as under `make test-gpu`, its ranks use the CPU.
VENDOR = "acme" if importlib.util.find_spec("_acme") else "cpu"
BACKEND_OF = {"cuda": "nccl", "acme": "acmeccl"}
BACKEND_OF["cpu"] = "shm" if importlib.util.find_spec("meshcore_shm") else "gloo"


def device_of(rank, kinds):
    """Only the vendor's ranks have its plugin, which is the unchanged example."""
    if kinds[rank] == "acme":
        sys.path += [str(ROOT / "tests/support/acme"), str(ROOT / "examples/stream_backend")]
        meshcore.register_plugin(importlib.import_module("acme_streams"))
    return kinds[rank]


def on(kinds):
    on_cuda = OnNccl().env(len(kinds))
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    return {"env": lambda rank: on_cuda(rank) if kinds[rank] == "cuda" else hidden}


def test_ddp_on_three_kinds_of_device():
    kinds = ["cuda", VENDOR, "cpu", "cuda"]

    def main(rank):
        world = meshcore.init(device=device_of(rank, kinds), backend="two_level")
        model = DistributedDataParallel(small_model(world.device))
        train(model, rank, 4, world.device)
        require_trained_alike(model, "DDP")
        comm = init_device_mesh("auto", (4,)).comm()
        check_collectives(comm, world.device, lengths=[1, 1001, 1_100_001])
        t = torch.randn(1001, generator=torch.Generator().manual_seed(rank)).to(world.device)
        comm.all_reduce(t, "avg")
        # The test device has no float64, so this one takes another way.
        comm.all_reduce(wide := torch.ones(1, dtype=torch.float64))
        assert wide.item() == 4
        dist.all_reduce(ones := torch.ones(1, device=world.device), group=dist.new_group())
        assert ones.item() == 4
        return t.tolist(), parts_of(comm)

    values, parts = zip(*run(4, main, **on(kinds)), strict=True)
    assert values.count(values[0]) == 4
    assert parts[0]["island0"] == ("nccl", (0, 3))
    assert VENDOR == "cpu" or parts[1]["island1"] == ("acmeccl", (1,))


def test_fsdp_inside_each_kind_and_replicas_across(tmp_path):
    kinds = ["cuda", "cuda", VENDOR, VENDOR, "cpu", "cpu"]

    def main(rank):
        mesh = init_device_mesh(
            device_of(rank, kinds),
            (3, 2),
            mesh_dim_names=("replica", "shard"),
            backend_override={"replica": "two_level"},
        )
        assert mesh.comm("shard").backend == BACKEND_OF[kinds[rank]]
        model = fully_shard(small_model(mesh.device), mesh=mesh)
        train(model, rank, 6, mesh.device)
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)
        loaded = fully_shard(small_model(mesh.device), mesh=mesh)
        dcp.load(loaded.state_dict(), checkpoint_id=tmp_path)
        for result in (model, loaded):
            require_trained_alike(result, "FSDP2 with replicas")
        assert mesh.flatten().comm().all_gather_object(kinds[rank]) == kinds
        dist.barrier(mesh.get_cpu_group("replica"))
        return dist.get_backend(), mesh.flatten().comm().backend

    assert run(6, main, **on(kinds)) == [("two_level", "two_level")] * 6


def test_only_a_job_that_names_it_may_mix_devices():
    kinds = ["cuda", "cpu"]
    found = outcomes(2, lambda rank: init_device_mesh(kinds[rank], (2,)), **on(kinds))
    assert_all_raise(found, meshcore.MismatchError, "device type")

    def main(rank):
        meshcore.init(device=kinds[rank], backend="two_level")
        with pytest.raises(meshcore.BackendUnavailableError, match="differ in their device type"):
            init_device_mesh("auto", (2,), backend="gloo")
        init_device_mesh("auto", (2, 1), backend_override={0: "fake", 1: "auto"})
        # Rank 1 has a group on the CPU already, but not one that rank 0 is in with the CPU.
        init_device_mesh("cpu", (2,)).comm().barrier()

    run(2, main, **on(kinds))


def test_two_ranks_of_an_island_may_not_share_a_device():
    found = outcomes(2, lambda rank: meshcore.init(device="cuda:0", backend="two_level"))
    assert_all_raise(found, meshcore.DeviceError, "device for each rank", (0, 1))


def test_a_stall_inside_nccl_names_the_global_rank_everywhere():
    kinds = ["cpu", "cuda", VENDOR, "cuda"]

    def main(rank):
        mesh = init_device_mesh(device_of(rank, kinds), (4,), backend="two_level")
        mesh.comm().barrier()
        mesh.set_timeout(4)
        meet(mesh.world)
        if rank == 3:
            time.sleep(600)
        mesh.comm().all_reduce(torch.ones(1, device=mesh.device))

    found = outcomes(4, main, unawaited=[3], **on(kinds))
    assert_all_raise(found[:3], meshcore.CommTimeoutError, "rank 3", (3,))


def test_a_mixed_world_shrinks():
    kinds = ["cpu", "cuda", VENDOR, "cuda"]

    def main(rank):
        device = device_of(rank, kinds)
        world = meshcore.init(device=device, backend="two_level", survive=True, timeout=60)
        mesh = init_device_mesh("auto", (4,))
        mesh.set_timeout(5)
        meet(world)
        if rank == 3:
            kill()
        with pytest.raises(BROKEN):
            mesh.comm().all_reduce(torch.ones(1, device=world.device))
        world = world.shrink()
        dist.all_reduce(t := torch.ones(1, device=world.device))
        return t.item()

    assert survive(4, main, [3], **on(kinds)) == [3] * 3


def test_elastic_training_replaces_a_cuda_rank_with_a_cpu_rank():
    kinds = ["cuda", "cpu", "cuda", "cpu"]

    def main(index):
        hook = elastic_jobs.replace_one_of_three(index, 2, kill)
        how = {"device": kinds[index], "backend": "two_level", "snapshot_every": 1}
        return meshcore.elastic.run(**how)(elastic_jobs.train)("ddp", hook)

    found = elastic_jobs.with_newcomers(3, 1, main, unawaited=[2], **on(kinds))
    elastic_jobs.assert_trained(elastic_jobs.values(found, 2), 3, atol=1e-3)
