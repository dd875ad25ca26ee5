"""Meshes that torch could mishandle either give right results, or raise when torch reads them."""

import io
import logging

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import _functional_collectives as funcol
from torch.distributed.device_mesh import DeviceMesh as TorchMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import meshcore
from meshcore import ClosedError, DeviceMesh, MeshError, init_device_mesh
from meshcore.testing._tools import require_trained_alike, small_model, split_across, train
from support.plugins import OtherGloo, register
from support.ranks import on_ranks, run

pytestmark = pytest.mark.bridge

NAMES = ("dp", "tp")
#: The ways in which torch can first read a 1-D mesh.
USES = [
    lambda mesh: distribute_tensor(torch.ones(4), mesh, [Shard(0)]),
    lambda mesh: DTensor.from_local(torch.ones(4), mesh, [Shard(0)]).full_tensor(),
    lambda mesh: fully_shard(small_model(), mesh=mesh),
    lambda mesh: split_across(small_model(), mesh),
    lambda mesh: funcol.all_reduce(torch.ones(1), "sum", mesh),
    lambda mesh: mesh.to_torch(),
]


def test_permuted_meshes(tmp_path, backend):
    def main(rank):
        whole = torch.arange(4.0)
        backwards = DeviceMesh("cpu", [3, 2, 1, 0])
        square = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
        half_sorted = DeviceMesh("cpu", [[0, 1], [3, 2]], mesh_dim_names=("a", "b"))
        model = fully_shard(small_model(), mesh=half_sorted["a"])
        train(model, rank // 2, 2)
        require_trained_alike(model, "the ascending dimension of a permuted mesh")
        with pytest.raises(MeshError, match="do not ascend"):
            fully_shard(small_model(), mesh=backwards, reshard_after_forward=2)
        for mesh in (backwards, square["tp", "dp"]._flatten(), half_sorted["b"]):
            mesh.comm().barrier()
            for use in USES:
                with pytest.raises(MeshError, match=r"do not ascend.*allow_permuted=True"):
                    use(mesh)
            allowed = mesh.to_torch(allow_permuted=True)
            t = distribute_tensor(whole, allowed, [Replicate()]).redistribute(allowed, [Shard(0)])
            assert torch.equal(t.to_local(), whole.chunk(mesh.size())[mesh.get_local_rank()])
            assert t.full_tensor().tolist() == [0, 1, 2, 3]

        saved = distribute_tensor(whole, backwards.to_torch(allow_permuted=True), [Shard(0)])
        dcp.save({"t": saved}, checkpoint_id=tmp_path)
        loaded = {"t": distribute_tensor(torch.zeros(4), square, [Shard(0), Shard(0)])}
        dcp.load(loaded, checkpoint_id=tmp_path)
        assert loaded["t"].full_tensor().tolist() == [0, 1, 2, 3]

        dp, tp = half_sorted["a"], half_sorted["b"]
        with pytest.raises(MeshError, match="do not ascend"):
            fully_shard(split_across(small_model(), tp), mesh=dp)

    run(4, main)


@on_ranks(4)
def test_a_reordered_view_is_right_with_dtensor(rank):
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
    square._flatten()  # DTensor must not merge a reordered view's gathers over this group.
    whole = torch.arange(8.0)
    for mesh in (square["tp", "dp"], square, square["tp", "dp"].to_torch()):
        t = distribute_tensor(whole, mesh, [Shard(0), Shard(0)])
        outer, inner = mesh.get_coordinate()
        assert torch.equal(t.to_local(), whole.view(2, 2, 2)[outer, inner])
        assert torch.equal((t * 2).full_tensor(), whole * 2)
        assert t.sum().full_tensor().item() == 28


def doubled_over(mesh):
    t = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]) * 2
    assert t.full_tensor().tolist() == [0, 2, 4, 6]
    return t.device_mesh.get_group()


@pytest.mark.usefixtures("backend")
@on_ranks(4)
def test_dtensor_after_a_restart(rank):
    for timeout in (20, 21):  # The groups differ, and torch's meshes compare equal.
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES, timeout=timeout)
        assert doubled_over(mesh["tp"]) is mesh.get_group("tp")
        meshcore.shutdown()


@on_ranks(2)
def test_meshes_that_differ_only_in_their_groups_each_use_their_own(rank):
    register(OtherGloo())
    first = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    twin = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",), backend="other")
    theirs = TorchMesh("cpu", [0, 1], mesh_dim_names=("dp",), backend_override=(("gloo", None),))
    for mesh in (first, twin, theirs, twin, first):
        assert doubled_over(mesh) is mesh.get_group()


@pytest.mark.slow
@on_ranks(4)
def test_fsdp_with_tp_on_meshes_that_differ_only_in_their_groups(rank):
    def trained_on(mesh):
        dp, tp = (mesh[name] for name in mesh.mesh_dim_names)
        model = fully_shard(split_across(small_model(), tp), mesh=dp)
        train(model, rank // 2, 2)
        require_trained_alike(model, "FSDP2 with TP")
        for joint in (model[0].weight.device_mesh, (model[0].weight * 2).device_mesh):
            assert joint.get_all_groups() == mesh.get_all_groups()
        return model

    log = io.StringIO()
    logging.getLogger("meshcore").addHandler(logging.StreamHandler(log))
    register(OtherGloo())
    first = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
    twin = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES, backend="other")
    renamed = init_device_mesh("cpu", (2, 2), mesh_dim_names=("x", "y"))

    trained_on(first)  # This model is dropped, so the next one gets no warning.
    models = [trained_on(twin), trained_on(renamed)]
    assert "DTensor cannot tell" not in log.getvalue()

    models.append(trained_on(first))
    assert "DTensor cannot tell the two apart" in log.getvalue()
    for model in models:
        require_trained_alike(model, "several models in use")
        doubled = (model[0].weight * 2).full_tensor()
        assert torch.equal(doubled, model[0].weight.full_tensor() * 2)


@on_ranks(4, deadline=200)
def test_compiled_fsdp_with_tp_uses_the_groups_of_a_new_mesh(rank):
    norm = torch.compile(lambda w: w.norm().full_tensor(), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES, timeout=150)
        model = fully_shard(split_across(small_model(), mesh["tp"]), mesh=mesh["dp"])
        torch.testing.assert_close(norm(model[0].weight.detach()), small_model()[0].weight.norm())
        del model
        dist.barrier()
        mesh.abort()


@on_ranks(2)
def test_a_world_that_is_not_installed_or_is_closed(rank):
    dist.init_process_group("gloo")
    store = dist.PrefixStore("apart", dist.distributed_c10d._get_default_store())
    with meshcore.World(store, rank, 2) as world:
        apart = init_device_mesh("cpu", (2,), world=world)
        apart.comm().barrier()
        for use in USES:
            with pytest.raises(MeshError, match=r"Call world\.install\(\)"):
                use(apart)
    dist.destroy_process_group()


@on_ranks(4)
def test_tensors_of_a_closed_world_keep_their_values_but_do_not_communicate(rank):
    old = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
    model = fully_shard(split_across(small_model(), old["tp"]), mesh=old["dp"])
    t = distribute_tensor(torch.ones(4), old["dp"], [Shard(0)])
    meshcore.shutdown()
    with pytest.raises((ValueError, RuntimeError), match="process group"):  # The mesh is torch's.
        model[0].bias.full_tensor()
    new = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
    for use in USES:
        with pytest.raises(ClosedError, match="closed"):
            use(old["dp"])
    assert (t * 2).to_local().tolist() == [2, 2]
    with pytest.raises(ClosedError):
        t.full_tensor()
    assert doubled_over(new["dp"]) is new.get_group("dp")
