"""A meshcore mesh has every member of torch's, and meshes derived from it are meshcore's too."""

import inspect
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as funcol
from torch.distributed.device_mesh import DeviceMesh as TorchMesh
from torch.distributed.device_mesh import init_device_mesh as init_torch_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import meshcore
from meshcore import DeviceMesh, MeshError, init_device_mesh
from support.plugins import OtherGloo, register
from support.ranks import on_ranks, run

pytestmark = pytest.mark.bridge

NAMES = ("pp", "dp", "tp")

#: The methods that are inherited unchanged, each with a call that must give torch's result.
INHERITED = {
    "_compute_coordinate_on_dim": lambda m: m._compute_coordinate_on_dim(),
    "_compute_coordinates_from_mesh": lambda m: m._compute_coordinates_from_mesh(m.mesh, 1),
    "_get_mesh_dim_by_name": lambda m: m._get_mesh_dim_by_name("tp"),
    "_get_mesh_tensor_from_full_mesh": lambda m: m._get_mesh_tensor_from_full_mesh(
        torch.arange(8).view(4, 2)
    ).tolist(),
    "_get_root_mesh": lambda m: (m["dp"]._get_root_mesh() is m, m._get_root_mesh() is m),
    "_get_root_mesh_dim": lambda m: m["dp"]._get_root_mesh_dim(),
    "_hash_key": lambda m: m["tp"]._hash_key()[:4],
    "_init_one_process_group": lambda m: (
        m._init_one_process_group is TorchMesh._init_one_process_group
    ),
    "_init_process_groups": lambda m: m._init_process_groups is TorchMesh._init_process_groups,
    "_is_current_rank_part_of_mesh": lambda m: m._is_current_rank_part_of_mesh(),
    "_setup_world_group_and_device": lambda m: (
        m._setup_world_group_and_device() is dist.group.WORLD
    ),
    "_stable_hash": lambda m: len(
        {m._stable_hash(), m[NAMES]._stable_hash(), m["dp"]._stable_hash()}
    ),
    "_sym_get_coordinate": lambda m: [m._sym_get_coordinate(index) for index in range(3)],
    "__enter__": lambda m: (m.__enter__() is m, m.__exit__(None, None, None)),
    "__exit__": lambda m: (m.__enter__() is m, m.__exit__(None, None, None)),
}


@pytest.fixture
def pair():
    meshcore.World.simulated(8, rank=5).install()
    return [
        make("cpu", (2, 2, 2), mesh_dim_names=NAMES) for make in (init_device_mesh, init_torch_mesh)
    ]


def uncovered(theirs):
    """The members of torch's mesh that meshcore neither overrides nor lists in `INHERITED`."""
    ours = DeviceMesh.__mro__[: DeviceMesh.__mro__.index(TorchMesh)]
    members = {*vars(TorchMesh), *vars(theirs), *TorchMesh.__annotations__}
    members -= {
        "__static_attributes__",
        "__firstlineno__",
        "__slotnames__",
        "__dict__",
        "__weakref__",
    }
    return members - {name for kind in ours for name in vars(kind)} - set(INHERITED)


def test_every_member_of_torchs_class_is_covered(pair, monkeypatch):
    ours, theirs = pair
    assert isinstance(ours, TorchMesh)
    assert uncovered(theirs) == set()
    for name, call in INHERITED.items():
        if hasattr(TorchMesh, name):
            assert call(ours) == call(theirs), name
    monkeypatch.setattr(TorchMesh, "_new_method", len, raising=False)
    theirs._new_attribute = 1
    assert uncovered(theirs) == {"_new_method", "_new_attribute"}


def test_signatures_accept_every_call_that_torchs_accept():
    methods = [(init_torch_mesh, init_device_mesh)]
    methods += [
        (method, getattr(DeviceMesh, name))
        for name, method in inspect.getmembers(TorchMesh, inspect.isfunction)
        if not name.startswith("__") or name == "__init__"
    ]
    assert len(methods) > 25
    for theirs, ours in methods:
        wanted, taken = inspect.signature(theirs).parameters.values(), inspect.signature(ours)
        taken.bind(**{p.name: None for p in wanted})
        taken.bind(*(None for p in wanted if p.kind is p.POSITIONAL_OR_KEYWORD))
        taken.bind(*(None for p in wanted if p.default is p.empty))


def test_private_attributes_and_methods_give_what_torchs_give(pair):
    def described(mesh):
        names = "_rank _device_type _mesh_dim_names _flatten_rank_map _coordinate_on_dim"
        values = [getattr(mesh, name) for name in names.split()]
        members = [dist.get_process_group_ranks(group) for group in mesh.get_all_groups()]
        assert mesh._dim_group_names == [group.group_name for group in mesh.get_all_groups()]
        assert set(mesh._dim_group_names) <= set(mesh._get_root_mesh()._pg_registry)
        return values, mesh._layout.remap_to_tensor(mesh._rank_map).tolist(), members

    def derived(mesh):
        mesh["pp", "dp"]._create_flatten_mesh("outer")
        sliced = mesh._create_sub_mesh(mesh._get_slice_mesh_layout(("pp", "tp")), ("pp", "tp"))
        cut = mesh._flatten("all")._create_unflatten_mesh(0, (4, 2), ("a", "b"), [(None, None)] * 2)
        assert sorted(mesh._flatten_mapping) == ["all", "outer"]
        return [mesh, sliced, cut, mesh._flatten_mapping["outer"]]

    ours, theirs = map(derived, pair)
    assert {type(mesh) for mesh in ours} == {DeviceMesh}
    assert list(map(described, ours)) == list(map(described, theirs))
    ours, theirs = (
        [(m.mesh.tolist(), m.get_coordinate()) for m in mesh._get_all_submeshes("dp")]
        for mesh in pair
    )
    assert ours == theirs


def test_torchs_constructor_arguments(pair):
    ours, theirs = pair
    named = DeviceMesh("cpu", ours.mesh, mesh_dim_names=NAMES, backend_override=((None, None),) * 3)
    assert named == ours
    private = {"_layout": theirs._layout, "_rank_map": theirs._rank_map}
    assert DeviceMesh("cpu", mesh_dim_names=NAMES, **private) == ours
    assert DeviceMesh("cpu", [4, 5], _init_backend=False).get_coordinate() == (1,)
    with pytest.raises(TypeError, match="timout"):
        DeviceMesh("cpu", [4, 5], timout=3)


def test_a_mesh_that_equals_torchs_hashes_like_it(pair):
    ours, theirs = pair
    joint = TorchMesh._concatenate([ours["dp"], ours["tp"]])
    assert type(joint) is TorchMesh
    assert joint == ours["dp", "tp"] == joint
    assert len({joint, ours["dp", "tp"]}) == 1
    assert ours != theirs != ours, "their groups differ"


def test_frameworks_ask_for_a_dimension_by_catching_keyerror(pair):
    for mesh in pair:
        with pytest.raises(KeyError, match="cp"):
            mesh["cp"]


def test_concatenate_rejects_views_that_form_no_grid(pair):
    mesh = pair[0]
    other = DeviceMesh("cpu", [4, 5], mesh_dim_names=["x"])
    for parts, cause in (
        ([], "at least one"),
        ([mesh["dp"], other], "views of one mesh"),
        ([mesh["dp"], mesh["dp", "tp"]._flatten()], "overlap"),
    ):
        with pytest.raises(MeshError, match=cause):
            DeviceMesh._concatenate(parts)


def summed(mesh):
    return funcol.all_reduce(torch.tensor(float(dist.get_rank())), "sum", mesh).item()


@on_ranks(4)
def test_meshes_derived_by_torchs_methods_inherit_backend_timeout_and_groups(rank):
    register(OtherGloo())
    root = init_device_mesh("cpu", (4,), mesh_dim_names=["world"], backend="other", timeout=33)
    square = root.to_torch()._unflatten(0, (2, 2), ("dp", "tp"))
    again = root._unflatten("world", (2, 2), ("x", "y"))
    flat, joint = square._flatten(), DeviceMesh._concatenate([square["dp"], again["y"]])
    for mesh in (square, again, flat, joint):
        assert type(mesh) is DeviceMesh
        assert (mesh.comm(0).backend, mesh.comm(0).timeout.seconds) == ("other", 33)
    assert flat.get_group() is root.get_group()
    assert joint.get_all_groups() == square.get_all_groups() == again.get_all_groups()
    assert (summed(flat), summed(joint["y"])) == (6, 5 if rank > 1 else 1)

    options = dist.ProcessGroupGloo._Options()
    options._timeout = timedelta(seconds=44)
    own = square._flatten("own", ("gloo", options)).comm()
    assert (own.backend, own.timeout.seconds) == ("gloo", 44)
    with square:
        assert distribute_tensor(torch.ones(4), None, [Shard(0)] * 2).device_mesh is square


def test_fake_dimensions(backend):
    def main(rank):
        fake = {"cp": " Fake", "tp": "fake"}
        mesh = init_device_mesh(
            "cpu", (1, 2, 2), mesh_dim_names=("dp", "cp", "tp"), backend_override=fake
        )
        assert {comm.size for comm in mesh.world.communicators} <= {1, 4}
        assert mesh["cp"].get_local_rank() == mesh.get_group("cp").rank() == rank // 2
        with pytest.raises(MeshError, match="'cp' is 'fake', so it has no communicator"):
            mesh.comm("cp")
        cp, peer, t = mesh.get_group("cp"), rank ^ 2, torch.arange(2.0)
        for call in (
            lambda: summed(mesh["cp"]),
            lambda: dist.send(t, peer, cp),
            lambda: dist.batch_isend_irecv([dist.P2POp(dist.irecv, t, peer, cp)]),
        ):
            with pytest.raises(MeshError, match=r"dimension 'cp'.* is 'fake'"):
                call()
        alone = mesh["dp"]._unflatten(0, (1, 1), ("x", "y"), backend_override={"x": "fake"})["x"]
        assert distribute_tensor(t, alone, [Shard(0)]).full_tensor().tolist() == [0, 1]
        out = torch.full((2,), -1.0)
        dist.all_gather_into_tensor(out, t, alone.get_group())
        assert out.tolist() == [0, 1]
        for dims, expected in ((("dp", "cp"), 2 + rank % 2 * 2), (("cp", "tp"), 6)):
            flat = mesh[dims]._flatten()
            assert (flat.comm().backend, summed(flat)) == (backend, expected)
        cut = flat._unflatten(0, (2, 2), ("a", "b"), backend_override={"a": "fake"})
        assert (cut.comm("b").backend, summed(cut["a"]._flatten("real"))) == (
            backend,
            2 + rank % 2 * 2,
        )
        mesh.set_timeout(30)

    run(4, main)


@pytest.mark.shm
@on_ranks(4)
def test_dimensions_take_shm_beside_the_scripts_own_gloo_group(rank):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (4,), mesh_dim_names=["world"])
    views = [mesh, mesh._unflatten(0, (2, 2), ("dp", "tp"))["tp"]]
    assert [dist.get_backend(view.get_group()) for view in views] == ["shm", "shm"]
    assert (dist.get_backend(), summed(mesh)) == ("gloo", 6)
    dist.destroy_process_group()


@on_ranks(2)
def test_abort(rank):
    mesh = init_device_mesh("cpu", (2, 1), backend=meshcore.Options(share=False))
    with pytest.raises(MeshError, match="sub-mesh cannot be aborted"):
        mesh[0].abort()
    mesh.abort()
    with pytest.raises(meshcore.ClosedError):
        mesh.get_group(0)
    assert summed(init_device_mesh("cpu", (2,))) == 1


@pytest.mark.slow
@on_ranks(4, deadline=200)
def test_compiled_code_slices_and_flattens(rank):
    register(OtherGloo())

    def work(t, mesh):
        across = funcol.all_reduce(t, "sum", mesh["tp"]) + mesh.size(0) + mesh.get_local_rank("dp")
        return across, funcol.all_reduce(t, "sum", mesh.get_group("dp"))

    compiled = torch.compile(work, fullgraph=True, backend="aot_eager")
    for backend in ("gloo", "other"):  # The meshes differ only in their groups.
        mesh = init_device_mesh(
            "cpu", (2, 2), mesh_dim_names=("dp", "tp"), backend=backend, timeout=150
        )
        t = torch.tensor(float(rank))
        assert [x.item() for x in compiled(t, mesh)] == [x.item() for x in work(t, mesh)]
        native = mesh.get_group("tp")._get_backend(t.device)
        assert native._get_sequence_number_for_group() == 2

    def flattened(t):
        return funcol.all_reduce(t, "sum", mesh._flatten("all")) + 0

    assert torch.compile(flattened, fullgraph=True, backend="aot_eager")(t).item() == 6
    assert mesh["all"].comm().backend == "other"


@pytest.mark.slow
@on_ranks(2, deadline=200)
def test_compiled_code_may_use_the_members_that_torchs_class_lacks(rank):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"), timeout=150)

    def reads(t):
        return torch.ones(1, device=mesh.device) + t + mesh.layout.ndim + mesh.world.size

    def calls(t, mesh):
        t = t + ("tp" in mesh) + mesh.flatten().size() + mesh.to_torch().ndim
        mesh.comm("tp").all_reduce(t)
        return t * 2

    assert torch.compile(reads, backend="aot_eager")(torch.zeros(1)).item() == 5
    assert torch.compile(calls, backend="aot_eager")(torch.zeros(1), mesh).item() == 20


@on_ranks(1, deadline=200)
def test_comm_in_compiled_code_that_catches_its_error_or_is_not_traced(rank):
    mesh = init_device_mesh("cpu", (1,), mesh_dim_names=("dp",))

    def size_or_zero(name):
        try:
            return mesh.comm(name).size
        except MeshError:
            return 0

    @torch.compiler.allow_in_graph
    def untraced(t):  # Dynamo runs this function while it traces the caller.
        return t + mesh.comm("dp").size

    def work(t):
        return untraced(t) + 10 * size_or_zero("dp") + 100 * size_or_zero("tp")

    assert torch.compile(work, fullgraph=True, backend="aot_eager")(torch.zeros(1)).item() == 11


def test_local_tensor_mode_simulates_every_rank():
    from torch.distributed._local_tensor import LocalTensorMode

    meshcore.World.simulated(4).install()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    with LocalTensorMode(4):
        t = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)] * 2, src_data_rank=None)
        parts = t.to_local()._local_tensors
    assert {rank: part.item() for rank, part in parts.items()} == {0: 0, 1: 1, 2: 2, 3: 3}
    assert mesh.get_coordinate() == (0, 0)
