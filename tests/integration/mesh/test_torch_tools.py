"""torch's tools on meshcore meshes. The conformance kit has DDP, FSDP2, TP, pipelining and more."""

import importlib

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import meshcore
from meshcore import init_device_mesh
from meshcore.testing._tools import require_trained_alike, small_model, split_across, train
from support.ranks import on_ranks, run

pytestmark = pytest.mark.bridge


@pytest.mark.slow
@pytest.mark.usefixtures("backend")
@on_ranks(4)
def test_hsdp_and_groups_that_torch_makes_itself(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for case, view, reshard in (
        ("HSDP", mesh, True),
        ("HSDP on a reordered view", mesh["shard", "replicate"].to_torch(), True),
        ("_flatten", mesh._flatten("all"), True),
        ("an integer reshard_after_forward", mesh.flatten(), 2),
    ):
        model = small_model()
        fully_shard(model[0], mesh=view, reshard_after_forward=reshard)
        train(fully_shard(model, mesh=view), rank, 4)
        require_trained_alike(model, case)


@on_ranks(8)
def test_fsdp_with_tp_over_a_flattened_dimension(rank):
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("dp", "cp", "tp"))
    model = split_across(small_model(), mesh["tp"])
    data = mesh["dp", "cp"].flatten()
    train(fully_shard(model, mesh=data), data.get_local_rank(), 4)
    require_trained_alike(model, "FSDP2 over dp and cp")


@on_ranks(4)
def test_fsdp_with_tp_on_other_views(rank):
    mesh = init_device_mesh("cpu", (4,)).unflatten(0, (2, 2), ("a", "b"))
    reordered = mesh["b", "a"].to_torch()
    assert mesh["b", "a"].to_torch() is reordered
    for dp, tp in ((mesh["a"], mesh["b"]), (reordered["b"], reordered["a"])):
        model = fully_shard(split_across(small_model(), tp), mesh=dp)
        train(model, dp.get_local_rank(), 2)
        require_trained_alike(model, f"FSDP2 on {dp}")


@on_ranks(4)
def test_fsdp_with_tp_after_an_equal_mesh_of_another_root(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    alone = meshcore.DeviceMesh.from_group(mesh.get_group("tp"), "cpu", mesh_dim_names=["tp"])
    assert alone == mesh["tp"]
    split_across(small_model(), alone)
    model = fully_shard(split_across(small_model(), mesh["tp"]), mesh=mesh["dp"])
    train(model, rank // 2, 2)
    require_trained_alike(model, "FSDP2 with TP")


@pytest.mark.slow
def test_fsdp_with_tp_makes_a_torch_mesh_over_meshcores_groups(backend):
    def main(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"), timeout=150)
        model = fully_shard(split_across(small_model(), mesh["tp"]), mesh=mesh["dp"])
        groups, weight = len(dist.distributed_c10d._world.pg_map), model[0].weight.detach()
        joint, expected = weight.device_mesh, small_model()[0].weight.detach()
        assert type(joint) is type(joint["tp"]) is dist.DeviceMesh
        assert joint.get_all_groups() == mesh.get_all_groups()
        assert (joint["tp"], hash(joint["tp"])) == (mesh["tp"], hash(mesh["tp"]))
        assert joint.get_coordinate() == mesh.get_coordinate()

        ours = distribute_tensor(expected, mesh, [Replicate(), Replicate()])
        assert torch.equal((weight + ours).full_tensor(), 2 * expected)
        norm = torch.compile(lambda w: w.norm().full_tensor(), fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(norm(weight), expected.norm())
        assert len(dist.distributed_c10d._world.pg_map) == groups

        flat = joint._flatten("theirs")
        assert type(flat) is dist.DeviceMesh
        assert distribute_tensor(expected, flat, [Shard(0)]).full_tensor().equal(expected)
        assert mesh._flatten("theirs") == mesh._flatten_mapping["theirs"]

    run(4, main, deadline=200)


@pytest.mark.slow
def test_the_compile_cache_serves_a_second_run(tmp_path):
    def main(rank):
        from torch._dynamo.utils import counters

        inductor = importlib.import_module("torch._inductor.config")
        inductor.cpp.vec_isa_ok = False  # Probing the processor takes long.
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",), timeout=200)
        model = split_across(small_model(), mesh)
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
        fully_shard(model, mesh=mesh["dp"])
        model(torch.ones(2, 8)).sum().backward()
    assert model[0].weight.grad.to_local().shape == (4, 8)
    assert (dist.get_rank(), dist.get_world_size()) == (1000, 1024)
