"""On real accelerators, however many there are. `make test-gpu` runs these."""

import time

import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore.testing import BackendConformance, check_backend
from meshcore_nccl import NcclOptions
from support.expect import assert_all_raise
from support.ranks import on_ranks, outcomes

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.gpu
with_cuda = pytest.mark.skipif(not GPUS, reason="needs a cuda device")


@with_cuda
class TestNccl(BackendConformance):
    backend = "nccl"


@pytest.mark.skipif(not torch.xpu.is_available(), reason="needs an xpu device")
class TestXccl(BackendConformance):
    backend = "xccl"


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
@on_ranks(min(GPUS, 4))
def test_device_options_split_and_cpu_group(rank):
    options = NcclOptions(high_priority_stream=True, max_ctas=4, split=True)
    meshcore.init()
    mesh = meshcore.init_device_mesh("auto", (-1, 1), backend=options)
    assert mesh.device == torch.device("cuda", rank) == torch.empty(0, device="cuda").device
    assert [i for i in range(GPUS) if torch._C._cuda_hasPrimaryContext(i)] == [rank]
    assert mesh.get_group(0)._get_backend(mesh.device).options.is_high_priority_stream
    t = torch.ones(1, device="cuda")
    mesh.comm(0).all_reduce(t)
    assert t.item() == mesh.size()
    assert {comm.backend for comm in mesh.world.communicators} == {"nccl"}
    ranks = [None] * mesh.size()
    dist.all_gather_object(ranks, rank, mesh.get_cpu_group(0))
    assert ranks == list(range(mesh.size()))


@with_cuda
@on_ranks(min(GPUS, 2))
def test_comm_is_ordered_on_the_stream_and_does_not_block_the_host(rank):
    comm = meshcore.init_device_mesh("cuda", (-1,)).comm()
    with torch.cuda.stream(torch.cuda.Stream()):
        m = torch.zeros(1024, 2, device="cuda")
        for cycles in (0, 2_000_000_000):  # The first round loads the kernels, which does block.
            torch.cuda._sleep(cycles)
            m.fill_(1)
            comm.all_reduce(m[:, 0])
            torch.full((1024,), -1.0, device="cuda")  # It would reuse a copy freed too early.
        assert not torch.cuda.current_stream().query()
        assert m.unique(dim=0).tolist() == [[comm.size, 1]]


@pytest.mark.skipif(GPUS < 2, reason="needs two cuda devices")
def test_a_stuck_operation_is_explained_before_the_watchdog_fires():
    def main(rank):
        comm = meshcore.init_device_mesh("cuda", (2,), timeout=30).comm()
        t = torch.ones(1, device="cuda")
        comm.all_reduce(t)
        if rank == 1:
            comm.all_reduce(t)
        time.sleep(22)
        meshcore.init().close(abort=True)

    assert "rank 0" in outcomes(2, main)[1].log
