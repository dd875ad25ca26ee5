"""Pickled meshes, and `torch.save` of the DTensors that hold them."""

import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh as TorchMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import meshcore
from meshcore import DeviceMesh, MeshError, init_device_mesh
from meshcore.testing._tools import small_model, split_across
from support.programs import ROOT, python
from support.ranks import TIMEOUT, run

pytestmark = pytest.mark.bridge

NAMES = ("dp", "tp")
WHOLE = torch.arange(8.0)


def views():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
    flat = mesh._flatten()
    return {
        "root": mesh,
        "dp": mesh["dp"],
        "flat": flat,
        "cut": flat._unflatten(0, (1, 4), ("a", "b")),
    }


def sharded(mesh):
    return distribute_tensor(WHOLE, mesh, [Shard(0)] * mesh.ndim)


def fsdp_with_tp(mesh):
    return fully_shard(split_across(small_model(), mesh["tp"]), mesh=mesh["dp"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with the files that the ranks of an earlier job saved."""
    folder = tmp_path_factory.mktemp("saved")

    def main(rank):
        meshes = views()
        torch.save({name: sharded(mesh) for name, mesh in meshes.items()}, folder / f"{rank}.pt")
        model = fsdp_with_tp(meshes["root"])
        torch.save(model.state_dict(), folder / f"joint{rank}.pt")

        tensor = sharded(meshes["root"])
        dcp.save({"tensor": tensor, **model.state_dict()}, checkpoint_id=folder / "checkpoint")
        plain = {
            "full": tensor.full_tensor(),
            "local": tensor.to_local(),
            "model": get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)),
        }
        torch.save(plain, folder / f"plain{rank}.pt")

    run(4, main)
    return folder


@pytest.mark.slow
def test_another_job_loads_them_onto_its_own_groups(folder):
    def main(rank):
        meshcore.init(timeout=31)  # Another timeout gives the groups other names.
        meshes = views()
        for name, t in torch.load(folder / f"{rank}.pt").items():
            assert t.device_mesh == meshes[name]
            assert torch.equal((t + sharded(meshes[name])).full_tensor(), 2 * WHOLE)
        for name, t in torch.load(folder / f"{3 - rank}.pt").items():
            assert t.device_mesh.get_coordinate() == meshes[name].get_coordinate()
            assert t.device_mesh.mesh.tolist() == meshes[name].mesh.tolist()

    run(4, main)


def test_the_parameters_of_fsdp_with_tp_load_into_the_same_job(folder):
    def main(rank):
        model = fsdp_with_tp(views()["root"])
        state = torch.load(folder / f"joint{rank}.pt")
        assert type(state["0.weight"].device_mesh) is TorchMesh
        with torch.no_grad():
            model[0].weight.zero_()
        model.load_state_dict(state)
        assert torch.equal(model[0].weight.full_tensor(), small_model()[0].weight)

    run(4, main)


@pytest.mark.parametrize("timeout", [TIMEOUT, 31], ids=["same group names", "other group names"])
def test_tensors_that_were_saved_on_a_mesh_of_torchs_class_load(timeout):
    def save(rank):
        ours = views()["root"]
        theirs = TorchMesh.from_group(ours.get_all_groups(), "cpu", ours.mesh, mesh_dim_names=NAMES)
        t = sharded(theirs)
        theirs._hash = 1  # Each interpreter hashes strings in its own way.
        return pickle.dumps(t)

    def load(rank):
        meshcore.init(timeout=timeout)
        t = (sharded(views()["root"]) * 0).copy_(pickle.loads(saved[rank]))
        assert torch.equal(t.full_tensor(), WHOLE)

    saved = run(4, save)
    run(4, load)


def test_loading_picks_a_healthy_mesh_that_has_the_saved_view():
    def main(rank):
        failed = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES, timeout=31)
        saved = pickle.dumps(failed)
        dist.barrier()
        failed.abort()
        meshes = views()
        assert pickle.loads(saved) == meshes["root"]
        meshes["flat"]._unflatten(0, (1, 4), ("a", "b"), backend_override={"b": "fake"})
        init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
        assert pickle.loads(pickle.dumps(meshes)) == meshes

    run(4, main)


@pytest.mark.slow
def test_outside_a_job_a_loaded_tensor_has_its_local_part_but_no_rank(folder):
    python(f"""
import pytest, torch
from meshcore import DeviceMesh, MeshError
state = torch.load({str(folder / "3.pt")!r})
assert [t.to_local().tolist() for t in state.values()] == [[6, 7], [4, 5, 6, 7], [6, 7], [6, 7]]
mesh = state["dp"].device_mesh
assert type(mesh) is DeviceMesh and mesh.mesh.tolist() == [1, 3] and "dp=2" in repr(state["dp"])
for call in (state["dp"].full_tensor, mesh.get_coordinate, mesh.get_rank, mesh.get_local_rank,
             mesh.get_group, mesh.comm):
    with pytest.raises(MeshError, match="loaded when the job had no such mesh"):
        call()
assert torch.load({str(folder / "joint3.pt")!r})["0.weight"].to_local().shape == (6, 6)
assert not torch.distributed.is_initialized()
""")


@pytest.mark.slow
def test_only_the_portable_forms_open_without_meshcore(folder):
    torch.save(small_model().state_dict(), folder / "expected.pt")
    source = """
import sys
sys.modules["meshcore"] = None  # Every import of meshcore now fails.
import pytest, torch, torch.distributed.checkpoint as dcp

for name in ("3.pt", "joint3.pt"):
    with pytest.raises(ModuleNotFoundError, match="meshcore"):
        torch.load(name, weights_only=False)

model, plain = torch.load("expected.pt"), torch.load("plain3.pt")
assert (plain["full"].tolist(), plain["local"].tolist()) == (list(range(8)), [6, 7])
torch.testing.assert_close(plain["model"], model)

expected = {"tensor": torch.arange(8.0), **model}
loaded = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
dcp.load(loaded, checkpoint_id="checkpoint", no_dist=True)
torch.testing.assert_close(loaded, expected)
"""
    python(source, cwd=folder)


def test_a_job_with_another_mesh_gets_the_local_part_only(folder):
    def main(rank):
        init_device_mesh("cpu", (2,), mesh_dim_names=["dp"])
        t = torch.load(folder / "3.pt")["dp"]
        with pytest.raises(MeshError, match="no such mesh"):
            t.full_tensor()
        again = pickle.loads(pickle.dumps(t))
        return again.to_local().tolist(), again.device_mesh.mesh.tolist()

    assert run(2, main) == [([4, 5, 6, 7], [1, 3])] * 2


def test_a_mesh_sent_to_another_rank_gets_that_ranks_coordinate():
    def main(rank):
        mesh = DeviceMesh("cpu", [[0, 1], [3, 2]], mesh_dim_names=NAMES)
        sent = [mesh, mesh["tp"]]
        dist.broadcast_object_list(sent, src=3)
        assert sent == [mesh, mesh["tp"]]
        return sent[0].get_coordinate(), sent[1].comm().ranks

    assert run(4, main) == [((0, 0), (0, 1)), ((0, 1), (0, 1)), ((1, 1), (3, 2)), ((1, 0), (3, 2))]


def test_format_1_opens_and_a_later_one_is_rejected():
    stored = (ROOT / "tests" / "formats" / "meshes-1.pickle").read_bytes()
    found = [(m.mesh.tolist(), m.mesh_dim_names, m.device_type) for m in pickle.loads(stored)]
    assert found == [
        ([[0, 1], [2, 3]], None, "cpu"),
        ([[7, 2, 5], [0, 3, 1]], NAMES, "cpu"),
        ([0, 3, 1], ("tp",), "cpu"),
        ([7, 0, 2, 3, 5, 1], ("tp_dp",), "cpu"),
    ]
    state = pickle.loads(stored)[0].__getstate__()
    with pytest.raises(MeshError, match=r"format 2.*Upgrade"):
        object.__new__(DeviceMesh).__setstate__({**state, "format": 2})
