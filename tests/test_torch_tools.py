"""torch's tools on meshcore meshes. The conformance kit has DDP, FSDP2, TP, pipelining and more."""

import gc
import importlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import meshcore
from meshcore import DeviceMesh, MeshError, init_device_mesh
from meshcore.testing._tools import require_trained_alike, small_model, split_across, train
from support.plugins import OtherGloo, register
from support.ranks import on_ranks, run

pytestmark = pytest.mark.bridge


@pytest.mark.usefixtures("backend")
@on_ranks(4)
def test_hsdp_and_groups_that_torch_makes_itself(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for case, exported, reshard in (
        ("HSDP", mesh.to_torch(), True),
        ("HSDP on a reordered view", mesh["shard", "replicate"].to_torch(), True),
        ("torch's _flatten", mesh.to_torch()._flatten("theirs"), True),
        ("an integer reshard_after_forward", mesh.flatten().to_torch(), 2),
    ):
        model = small_model()
        fully_shard(model[0], mesh=exported, reshard_after_forward=reshard)
        train(fully_shard(model, mesh=exported), rank, 4)
        require_trained_alike(model, case)
    assert mesh.to_torch()._flatten("replicate_shard").get_group() is mesh.flatten().get_group()


@on_ranks(8)
def test_fsdp_with_tp_over_a_flattened_dimension(rank):
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("dp", "cp", "tp"))
    model = split_across(small_model(), mesh["tp"].to_torch())
    data = mesh["dp", "cp"].flatten()
    train(fully_shard(model, mesh=data.to_torch()), data.get_local_rank(), 4)
    require_trained_alike(model, "FSDP2 over dp and cp")


@on_ranks(4)
def test_fsdp_with_tp_on_other_views(rank):
    mesh = init_device_mesh("cpu", (4,)).unflatten(0, (2, 2), ("a", "b"))
    reordered = mesh["b", "a"].to_torch()
    for dp, tp in ((mesh["a"].to_torch(), mesh["b"].to_torch()), (reordered["b"], reordered["a"])):
        model = fully_shard(split_across(small_model(), tp), mesh=dp)
        train(model, dp.get_local_rank(), 2)
        require_trained_alike(model, f"FSDP2 on {dp}")


def test_permuted_meshes(tmp_path, backend):
    def main(rank):
        whole = torch.arange(4.0)
        backwards = DeviceMesh("cpu", [3, 2, 1, 0])
        square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        half_sorted = DeviceMesh("cpu", [[0, 1], [3, 2]], mesh_dim_names=("a", "b"))
        assert half_sorted["a"].to_torch().size() == 2
        for mesh in (backwards, square["tp", "dp"].flatten(), half_sorted["b"]):
            with pytest.raises(MeshError, match=r"do not ascend.*allow_permuted=True"):
                mesh.to_torch()
            exported = mesh.to_torch(allow_permuted=True)
            t = distribute_tensor(whole, exported, [Replicate()]).redistribute(exported, [Shard(0)])
            assert torch.equal(t.to_local(), whole.chunk(mesh.size())[mesh.get_local_rank()])
            assert t.full_tensor().tolist() == [0, 1, 2, 3]

        saved = distribute_tensor(whole, backwards.to_torch(allow_permuted=True), [Shard(0)])
        dcp.save({"t": saved}, checkpoint_id=tmp_path)
        loaded = {"t": distribute_tensor(torch.zeros(4), square.to_torch(), [Shard(0), Shard(0)])}
        dcp.load(loaded, checkpoint_id=tmp_path)
        assert loaded["t"].full_tensor().tolist() == [0, 1, 2, 3]

    run(4, main)


def _doubled_and_gathered(exported):
    t = distribute_tensor(torch.arange(4.0), exported, [Shard(0)]) * 2
    assert t.full_tensor().tolist() == [0, 2, 4, 6]
    return t.device_mesh.get_group()


@pytest.mark.usefixtures("backend")
@on_ranks(4)
def test_dtensor_after_a_restart(rank):
    for timeout in (20, 21):  # The groups differ, and torch's meshes compare equal.
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"), timeout=timeout)
        assert _doubled_and_gathered(mesh["tp"].to_torch()) is mesh.get_group("tp")
        meshcore.shutdown()


@on_ranks(2)
def test_twin_meshes_on_different_backends(rank):
    register(OtherGloo())
    first = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    twin = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",), backend="other")
    renamed = init_device_mesh("cpu", (2,), mesh_dim_names=("data",), backend="other")
    in_use = first.to_torch()
    assert _doubled_and_gathered(in_use) is first.get_group()
    with pytest.raises(MeshError, match="DTensor cannot tell the two apart"):
        twin.to_torch()
    assert _doubled_and_gathered(renamed.to_torch()) is renamed.get_group()
    del in_use
    gc.collect()
    assert _doubled_and_gathered(twin.to_torch()) is twin.get_group()


def test_the_compile_cache_serves_a_second_run(tmp_path):
    def main(rank):
        from torch._dynamo.utils import counters

        inductor = importlib.import_module("torch._inductor.config")
        inductor.cpp.vec_isa_ok = False  # Probing the processor takes long.
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",), timeout=200)
        model = split_across(small_model(), mesh.to_torch())
        del model[1]  # With no pointwise operation left, nothing needs the slow C++ compiler.
        inputs, expected = torch.ones(3, 6), small_model()
        with torch.no_grad():
            found = torch.compile(model, fullgraph=True)(inputs)
            torch.testing.assert_close(found + 0, expected[2](expected[0](inputs)))
        return counters["inductor"]["fxgraph_cache_hit"]

    def env(rank):
        return {"TORCHINDUCTOR_CACHE_DIR": tmp_path, "TORCHINDUCTOR_COMPILE_THREADS": 1}

    run(2, main, env=env, deadline=250)
    assert run(2, main, env=env) == [1, 1]


@pytest.mark.parametrize("mode", [FakeTensorMode, torch.enable_grad])
def test_fsdp_dry_run_on_1024_simulated_ranks(mode):
    meshcore.World.simulated(1024, rank=1000).install()
    mesh = init_device_mesh("cpu", (-1, 2), mesh_dim_names=("dp", "tp"))
    with mode():
        model = torch.nn.Sequential(torch.nn.Linear(8, 2048), torch.nn.Linear(2048, 8))
        fully_shard(model, mesh=mesh["dp"].to_torch())
        model(torch.ones(2, 8)).sum().backward()
    assert model[0].weight.grad.to_local().shape == (4, 8)
    assert (dist.get_rank(), dist.get_world_size()) == (1000, 1024)


def test_a_mesh_that_was_not_exported_says_so():
    mesh = init_device_mesh("cpu", (1,))
    with pytest.raises(AttributeError, match=r"need mesh\.to_torch\(\)"):
        distribute_tensor(torch.ones(2), mesh, [Shard(0)]).full_tensor()
