"""A mesh's geometry and bookkeeping, on simulated worlds."""

import copy
import inspect
import pickle
import pydoc
import tracemalloc
from datetime import timedelta

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import meshcore
from meshcore import DeviceMesh, Layout, MeshError, Options, World
from meshcore_gloo import GlooOptions


def simulate(shape, names, rank=0, **keywords):
    world = World.simulated(torch.Size(shape).numel(), rank)
    return meshcore.init_device_mesh(
        "cpu", shape, mesh_dim_names=tuple(names), world=world, **keywords
    )


def test_members_that_torch_has():
    world = World.simulated(12, rank=7)
    mesh = meshcore.init_device_mesh(
        " CPU ", [-1, 3, 2], mesh_dim_names=["a", "b", "c"], world=world
    )
    assert (mesh.shape, mesh.ndim, mesh.mesh_dim_names) == ((2, 3, 2), 3, ("a", "b", "c"))
    assert (mesh.size(), mesh.size("b"), mesh.size(-1), mesh.size(mesh_dim=0)) == (12, 3, 2, 2)
    assert (mesh.get_rank(), mesh.get_coordinate(), mesh.get_local_rank("c")) == (7, (1, 0, 1), 1)
    assert (mesh.device_type, mesh.device, mesh.world) == ("cpu", torch.device("cpu"), world)
    assert torch.equal(mesh.mesh, torch.arange(12, dtype=torch.int).view(2, 3, 2))
    assert mesh["b"].layout == Layout((3,), ("b",), [7, 9, 11])
    assert ("b" in mesh, "b" in mesh["a"], "z" in mesh) == (True, False, False)


@pytest.mark.parametrize(("shape", "grid"), [((2, 2), [[0, 2], [1, 3]]), ((4, 1), [[0, 1, 2, 3]])])
def test_slices_in_any_order_and_from_slices(shape, grid):
    mesh = simulate(shape, ("dp", "tp"), rank=3)
    swapped = mesh["tp", "dp"]
    assert swapped.mesh.tolist() == grid
    assert swapped["dp"] == mesh["dp"]
    assert swapped["dp", "tp"] == mesh


def test_flattening_again_opens_no_group():
    mesh = simulate((2, 2, 1, 1), "abcd")
    before = mesh.world.communicators
    first, second = mesh["b", "c"].flatten(), mesh["b", "c"].flatten()
    assert first == second == mesh["b_c"]
    assert first.flatten() is first
    assert mesh["a", "b_c", "d"].mesh.tolist() == [[[0], [1]], [[2], [3]]]
    assert mesh.world.communicators == before


@pytest.mark.parametrize("size_of_a", [1, 2])
def test_flattening_dimensions_that_are_not_adjacent(size_of_a):
    mesh = simulate((size_of_a, 2, 2), "abc")
    mesh["a", "c"].flatten("ac")
    assert mesh["ac", "b"].mesh.tolist() == [[0, 2], [1, 3], [4, 6], [5, 7]][: 2 * size_of_a]
    assert mesh.comm("ac") is mesh.comm("a", "c")
    assert ("ac" in mesh["a", "c"], "ac" in mesh["b"]) == (True, False)
    with pytest.raises(MeshError, match="'ac' and 'a' overlap"):
        mesh["ac", "a"]


def test_unflatten():
    mesh = simulate((2, 3, 2), "abc", rank=11)
    view = mesh["a", "b"].flatten().unflatten(0, (3, -1), ("x", "y"))
    assert view.mesh.tolist() == [[1, 3], [5, 7], [9, 11]]
    assert (view.comm("x").ranks, view.comm("y").ranks) == ((3, 7, 11), (9, 11))
    with pytest.raises(MeshError, match="no form as sizes and strides"):
        simulate((2, 2, 3), "abc")["a", "c"].flatten().unflatten("a_c", (3, 2), ("x", "y"))


def test_a_rank_outside_the_mesh():
    world = World.simulated(4, rank=1)
    world.install()
    mesh = DeviceMesh("cpu", [[0, 2]], mesh_dim_names=("a", "b"))
    assert mesh.get_coordinate() is mesh.flatten().get_coordinate() is None
    assert mesh.to_torch().get_coordinate() is mesh["b"].to_torch().get_coordinate() is None
    for call in (mesh["b"].get_group, mesh.comm, mesh["b"].get_local_rank, mesh.get_cpu_group):
        with pytest.raises(MeshError, match="rank 1 is not in this mesh"):
            call()


def test_timeouts_are_inherited():
    seven, nine = Options(timeout=7), Options(timeout=timedelta(seconds=9))
    mesh = simulate(
        (2, 2, 2, 2), "abcd", timeout=3, backend_override={"a": seven, 1: seven, 2: nine}
    )

    def seconds(*dims):
        return mesh.comm(*dims).timeout.total_seconds()

    assert [seconds(dim) for dim in "abcd"] == [7, 7, 9, 3]
    assert (seconds("a", "b"), seconds("b", "c")) == (7, 9)
    cut = mesh["a", "b"].flatten().unflatten(0, (4, 1), ("x", "y"))
    assert cut.comm("y").timeout.seconds == 7
    mesh.set_timeout(20, "d")
    assert (seconds("d"), seconds("c", "d"), seconds("a")) == (20, 20, 7)
    mesh["a", "b"].set_timeout(5)
    assert (seconds("a"), seconds("a", "b"), seconds("b", "c")) == (5, 5, 9)
    assert cut.comm("y").timeout.seconds == 5


def test_the_default_timeout(monkeypatch):
    assert simulate((2,), "a").comm().timeout == timedelta(minutes=30)
    monkeypatch.setenv("MESHCORE_TIMEOUT", " 2.5\r\n")
    assert simulate((2,), "a").comm().timeout == timedelta(seconds=2.5)
    monkeypatch.setenv("MESHCORE_TIMEOUT", "10m")
    with pytest.raises(MeshError, match="MESHCORE_TIMEOUT must be a number of seconds"):
        simulate((2,), "a")


def test_equality_copies_and_pickles():
    mesh = simulate((2, 2), ("dp", "tp"))

    def another(**keywords):
        return meshcore.init_device_mesh("cpu", (2, 2), world=mesh.world, **keywords)

    assert len({mesh, another(mesh_dim_names=("dp", "tp")), mesh["dp", "tp"]}) == 1
    assert mesh != another()
    assert mesh != another(mesh_dim_names=("dp", "tp"), backend=Options(share=False))
    assert mesh != simulate((2, 2), ("dp", "tp"))
    assert copy.copy(mesh) is copy.deepcopy([mesh])[0] is mesh
    assert pickle.loads(pickle.dumps(mesh["dp"])).layout == mesh["dp"].layout
    assert pickle.loads(pickle.dumps(mesh.layout)).coordinate(3) == (1, 1)
    assert pickle.loads(pickle.dumps(mesh["dp"].layout)).ranks == (0, 2)


def test_help_shows_the_constructors_signature():
    signature = inspect.signature(DeviceMesh)
    assert list(signature.parameters)[:4] == ["device_type", "mesh", "mesh_dim_names", "backend"]
    heading = pydoc.render_doc(DeviceMesh, renderer=pydoc.plaintext).splitlines()[3]
    assert "DeviceMesh(device_type: str, mesh" in heading


def test_repr(monkeypatch):
    mesh = simulate((2, 2), ("dp", "tp"))
    assert repr(mesh) == "DeviceMesh((dp=2, tp=2), 'cpu')"
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
    assert repr(mesh) == "DeviceMesh((dp=2, tp=2), 'cpu', ranks=[[0, 1], [2, 3]])"


@pytest.mark.bridge
@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")])
def test_under_fake_tensors_and_a_meta_default(mode):
    World.simulated(4).install()
    grid = torch.arange(4).view(2, 2)
    with mode():
        mesh = DeviceMesh("cpu", grid, mesh_dim_names=("dp", "tp"))
        found = [mesh.mesh, mesh["tp"].mesh, mesh.flatten().mesh]
        exported = mesh["dp"].to_torch()
        mesh.comm("dp").all_gather(torch.empty(2, 3), torch.empty(3))
        with pytest.raises(MeshError, match="holds no ranks"):
            DeviceMesh("cpu", torch.arange(4))
    assert [t.tolist() for t in found] == [[[0, 1], [2, 3]], [0, 1], [0, 1, 2, 3]]
    assert exported.mesh.tolist() == [0, 2]


def test_a_ranks_memory_grows_only_with_its_own_groups():
    simulate((2, 2), "ab").flatten()
    tracemalloc.start()
    mesh = simulate((16, 512, 2, 8), ("pp", "dp", "cp", "tp"), rank=131_071)
    assert mesh["dp", "cp"].flatten().comm().size == 1024
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"device_type": "cuda:0"}, "'cpu', 'cuda'.*no index"),
        ({"device_type": "cdua"}, "one of 'auto', 'cpu', 'cuda'"),
        ({"mesh_shape": (3, 2)}, "holds 6 ranks, but the world has 4"),
        ({"mesh_shape": (-1, 3)}, "multiple of 3"),
        ({"mesh_shape": (-1, -1)}, "one may be -1"),
        ({"mesh_shape": (2**20, 2**20)}, r"at most 2\^24"),
        ({"timeout": 0}, "timeout must be a number of seconds"),
        ({"timeout": float("nan")}, "timeout must be a number of seconds"),
        ({"backend": 3}, "a name, an Options"),
        ({"backend": ("nccl", GlooOptions())}, "GlooOptions belongs to 'gloo'"),
        ({"backend_override": {"pp": "gloo"}}, "no dimension 'pp'"),
        ({"backend_override": {"dp": "gloo", 0: "gloo"}}, "twice"),
        ({"backend_override": ["gloo"]}, "must map dimensions"),
        ({"world": 4}, "must be a meshcore.World"),
    ],
)
def test_bad_constructor_arguments(keywords, message):
    good = {"device_type": "cpu", "mesh_shape": (2, 2), "mesh_dim_names": ("dp", "tp")}
    with pytest.raises(MeshError, match=message):
        meshcore.init_device_mesh(**{**good, "world": World.simulated(4), **keywords})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mesh: mesh["z"], "no dimension 'z'.*'a', 'b', 'c', 'ab'"),
        (lambda mesh: mesh["a"]["b"], "no dimension 'b'"),
        (lambda mesh: mesh["a", "a"], "repeats 'a'.*'a', 'b', 'c'"),
        (lambda mesh: mesh[()], "at least one"),
        (lambda mesh: mesh[3], "index below 3"),
        (lambda mesh: mesh.get_local_rank(), "3 dimensions. Say which"),
        (lambda mesh: mesh["b", "c"].flatten("ab"), "'ab' already names 'a', 'b'"),
        (lambda mesh: mesh["b", "a"].flatten("ab"), "'ab' already names 'a', 'b'"),
        (lambda mesh: mesh["a", "b"].flatten("ab", backend="gloo"), "with another backend"),
        (lambda mesh: mesh["a", "b"].flatten("c"), "'c' is already a dimension"),
        (lambda mesh: mesh.unflatten("a", (3,), ("x",)), "dimension 'a' has 2"),
        (lambda mesh: mesh.unflatten("a", (2, 1), ("x", "b")), "repeats 'b'"),
        (lambda mesh: mesh.get_group("a"), r"world\.install\(\)"),
        (lambda mesh: DeviceMesh("cpu", [0, 8], world=mesh.world), "only ranks 0 to 7"),
    ],
)
def test_bad_views(call, message):
    mesh = simulate((2, 2, 2), "abc")
    mesh["a", "b"].flatten("ab")
    with pytest.raises(MeshError, match=message):
        call(mesh)
