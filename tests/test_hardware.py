"""On real accelerators. `make test-gpu` runs these. Ranks share a GPU if there are too few."""

import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore.testing import BackendConformance, check_backend
from meshcore_nccl import NcclBackend, NcclOptions
from support.expect import assert_all_raise
from support.ranks import outcomes, run
from support.watched import KINDS, plain_job

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.gpu
with_cuda = pytest.mark.skipif(not GPUS, reason="needs a cuda device")
on_2_and_4 = pytest.mark.parametrize("size", [2, 4])


def on_gpus(size):
    return NcclBackend().device_sharing_variables if size > GPUS else lambda rank: {}


@with_cuda
class TestNccl(BackendConformance):
    backend = "nccl"
    ranks = 4


@pytest.mark.skipif(not torch.xpu.is_available(), reason="needs an xpu device")
class TestXccl(BackendConformance):
    backend = "xccl"


@with_cuda
def test_torchs_tools_on_two_nccl_ranks():
    results = check_backend("nccl", 2, only=["DDP", "FSDP2", "FSDP2 with TP"])
    assert [result.failure or result.status for result in results] == ["passed"] * 3


@with_cuda
def test_two_gloo_ranks_with_cuda_tensors():
    operations = ["send", "sendrecv", "broadcast", "all_gather", "all_to_all", "all_reduce"]
    operations += ["gather", "scatter", "reduce", "reduce_scatter", "barrier", "DDP"]
    results = check_backend("gloo", 2, device_type="cuda", only=operations)
    assert [result.failure for result in results] == [None] * len(operations)


@with_cuda
def test_two_nccl_ranks_on_one_gpu_are_refused():
    found = outcomes(2, lambda rank: meshcore.init(device="cuda:0"))
    assert_all_raise(found, meshcore.DeviceError, "one cuda device for each rank", (0, 1))


@with_cuda
@on_2_and_4
def test_device_options_split_and_cpu_group(size):
    def main(rank):
        options = NcclOptions(high_priority_stream=True, max_ctas=4, split=True)
        meshcore.init()
        mesh = meshcore.init_device_mesh("auto", (-1, 2), backend=options)
        own = torch.device("cuda", rank % GPUS)
        assert mesh.device == own == torch.empty(0, device="cuda").device
        assert [i for i in range(GPUS) if torch._C._cuda_hasPrimaryContext(i)] == [own.index]
        assert mesh.get_group(0)._get_backend(own).options.is_high_priority_stream
        assert dist.group.WORLD._get_backend(own).comm_split_count() == 2
        reversed_pair = meshcore.DeviceMesh("cuda", [size - 1, 0], backend=options)
        comms = [mesh.comm(0), mesh.comm(1)]
        for comm in comms + ([reversed_pair.comm()] if rank in (0, size - 1) else []):
            found = torch.empty(comm.size, device=own)
            comm.all_gather(found, torch.tensor(float(rank), device=own))
            assert tuple(found.tolist()) == comm.ranks
        assert {comm.backend for comm in mesh.world.communicators} == {"nccl"}
        ranks = [None] * 2
        dist.all_gather_object(ranks, rank, mesh.get_cpu_group(1))
        assert tuple(ranks) == mesh.comm(1).ranks

    run(size, main, env=on_gpus(size))


@with_cuda
def test_comm_is_ordered_on_the_stream_and_does_not_block_the_host():
    def main(rank):
        comm = meshcore.init_device_mesh("cuda", (-1,)).comm()
        with torch.cuda.stream(torch.cuda.Stream()):
            m = torch.zeros(1024, 2, device="cuda")
            for cycles in (0, 2_000_000_000):  # The first round loads the kernels, which blocks.
                torch.cuda._sleep(cycles)
                m.fill_(1)
                comm.all_reduce(m[:, 0])
                torch.full((1024,), -1.0, device="cuda")  # It would reuse a copy freed too early.
            assert not torch.cuda.current_stream().query()
            assert m.unique(dim=0).tolist() == [[comm.size, 1]]

    run(2, main, env=on_gpus(2))


def stall():
    time.sleep(120)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


@with_cuda
@on_2_and_4
@pytest.mark.parametrize(
    ("fault", "message"), [(stall, "has not made the call.* in stall"), (kill, "does not answer")]
)
def test_the_rank_at_fault_is_named_before_the_job_is_ended(size, fault, message):
    def main(rank):
        mesh = meshcore.init_device_mesh("cuda", (size,))
        t = torch.ones(1, device="cuda")
        mesh.comm().all_reduce(t)
        t.item()
        mesh.set_timeout(10)
        if rank == size - 1:
            fault()
        mesh.comm().all_reduce(t)
        return t.item()

    found = outcomes(size, main, env=on_gpus(size), unawaited=[size - 1], any_code=True)
    for outcome in found[:-1]:
        assert outcome.code != 0
        assert re.search(rf"rank {size - 1} \(.*\) {message}", outcome.log)


@with_cuda
@on_2_and_4
def test_a_new_mesh_works_after_a_barrier_has_timed_out(size):
    def main(rank):
        mesh = meshcore.init_device_mesh("cuda", (size,), timeout=30, world=meshcore.init())
        mesh.comm().barrier()
        mesh.set_timeout(3)
        if rank == 1:
            time.sleep(6)
        else:
            with pytest.raises(meshcore.CommTimeoutError, match="rank 1 "):
                mesh.comm().barrier()
        t = torch.ones(1, device="cuda")
        meshcore.init_device_mesh("cuda", (size,), timeout=30).comm().all_reduce(t)
        return t.item()

    assert run(size, main, env=on_gpus(size)) == [size] * size


@with_cuda
@pytest.mark.parametrize(
    ("job", "fault", "size"), [("ddp", "stall", 2), ("hsdp", "stall", 4), ("ddp", "kill", 2)]
)
def test_the_watchdog_on_a_plain_nccl_job(job, fault, size):
    how = {"env": on_gpus(size), "settings": {"warn_after": 15}, "backend": "nccl"}
    with plain_job(job, fault, size, culprit=size - 1, **how) as running:
        print(running.verdict()["message"])
        assert running.faults() == [(KINDS[fault], [size - 1])]
