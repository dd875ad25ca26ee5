"""`check_replicas` on real ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import meshcore
from support.ranks import run


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def found(module, mesh=None):
    try:
        return meshcore.check_replicas(module, mesh)
    except meshcore.MismatchError as error:
        return error.ranks, str(error).partition(".\n")[0]


def test_ddp_names_the_minority_and_the_first_parameter():
    def main(rank):
        dist.init_process_group("gloo")
        module = model()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["0.weight"])
        wrapped = DistributedDataParallel(module)
        module[0].weight.data.fill_(rank)
        results = [found(wrapped)]
        module[1].bias.data[0] += rank == 3
        module[0].bias.data[1] = 4.1 if rank == 2 else -0.9
        results.append(found(wrapped))
        pair, _ = dist.new_subgroups(2)
        wrapped = DistributedDataParallel(model(), process_group=pair)
        wrapped.module[1].bias.data[0] = rank // 2 + (rank == 1)
        return [*results, found(wrapped)]

    first = (2,), "replicas differ in the parameter module.0.bias, the first of 2 that do"
    tie = (), "replicas differ in the parameter module.1.bias"
    assert run(4, main) == [[None, first, tie]] * 2 + [[None, first, None]] * 2


@pytest.mark.bridge
def test_a_dtensor_is_compared_along_its_replicated_dimensions_only():
    def main(rank):
        from torch.distributed.fsdp import fully_shard

        mesh = meshcore.init_device_mesh("cpu", (3, 2), mesh_dim_names=("copy", "shard"))
        sharded, whole = fully_shard(model(), mesh=mesh), model()
        whole[0].bias.data[0] = mesh["shard"].get_local_rank()
        results = [found(sharded), found(sharded, mesh), found(whole, mesh["copy"])]
        sharded[1].weight.data.to_local()[0, 0] += rank == 3
        return [*results, found(sharded), found(sharded, mesh), found(whole, mesh)]

    differs = (3,), "replicas differ in the parameter 1.weight"
    tie = (), "replicas differ in the parameter 0.bias"
    assert run(6, main) == [[None, None, None, differs, differs, tie]] * 6


def test_it_sends_checksums_and_no_tensor():
    def main(rank):
        import psutil

        dist.init_process_group("gloo")
        module = nn.Linear(2000, 2000)
        before = psutil.Process().io_counters().write_chars
        assert found(module)
        return psutil.Process().io_counters().write_chars - before

    def seeded(rank):
        torch.manual_seed(rank)
        return main(rank)

    assert all(0 < sent < 100_000 for sent in run(2, seeded))


def test_wrong_arguments():
    with pytest.raises(meshcore.MeshError, match=r"takes a torch\.nn\.Module, got Tensor"):
        meshcore.check_replicas(torch.ones(1))
    with pytest.raises(meshcore.MeshError, match="needs a mesh, or torch's default group"):
        meshcore.check_replicas(model())
    mesh = meshcore.init_device_mesh("cpu", (1,))
    for empty in (model().to("meta"), nn.LazyLinear(2)):
        with pytest.raises(meshcore.MeshError, match="weight has no values yet"):
            meshcore.check_replicas(empty, mesh)
