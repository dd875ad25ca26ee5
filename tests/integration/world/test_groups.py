"""Which groups a mesh opens, on which backend, and who shares them."""

import os
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore import DeviceMesh, MeshError, Options, init_device_mesh
from meshcore_gloo import GlooOptions
from support.plugins import OtherGloo, OtherOptions, register
from support.ranks import TIMEOUT, on_ranks
from support.shrinking import wait_until

pytestmark = pytest.mark.bridge

NAMES = ("dp", "tp")


def gathered(comm, rank):
    out = torch.empty(comm.size, dtype=torch.int64)
    comm.all_gather(out, torch.tensor(rank))
    return out.tolist()


@on_ranks(4)
def test_equal_meshes_share_their_groups(rank):
    first = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
    sockets = len(psutil.Process().net_connections())
    others = [init_device_mesh("cpu", (2, 2), backend=name) for name in (None, " Gloo ")]
    assert all(other.get_all_groups() == first.get_all_groups() for other in others)
    assert len(first.world.communicators) == 3
    assert len(psutil.Process().net_connections()) == sockets
    assert first.flatten().get_group() is dist.group.WORLD
    assert [group.group_desc for group in first.get_all_groups()] == ["mesh_dp", "mesh_tp"]
    assert type(first.get_group("dp")._get_backend(torch.device("cpu"))) is dist.ProcessGroupGloo

    apart = [init_device_mesh("cpu", (2, 2), backend=Options(share=False)) for _ in range(2)]
    assert len({mesh.comm(1) for mesh in (first, *apart)}) == 3
    assert len({mesh.get_group(1).group_name for mesh in (first, *apart)}) == 3
    assert apart[0].comm() is apart[0].comm() is apart[0].flatten().comm()


@on_ranks(8)
def test_a_mixture_of_experts_job_opens_five_groups(rank):
    world = init_device_mesh("cpu", (8,), mesh_dim_names=("world",))
    loading = world.unflatten(0, (2, 2, 2), ("batch", "cp", "tp"))
    world.unflatten(0, (2, 2, 2), ("dp_shard", "cp", "tp"))
    world.unflatten(0, (2, 2, 2), ("dp", "cp", "tp"))
    world.unflatten(0, (2, 4), ("efsdp", "ep"))
    loading["batch", "cp"].flatten("loss")
    groups = "01 23 45 67  02 13 46 57  04 15 26 37  0246 1357  0123 4567  01234567".split()  # noqa: SIM905
    found = ["".join(map(str, gathered(comm, rank))) for comm in world.world.communicators]
    assert sorted(found) == sorted(group for group in groups if str(rank) in group)
    assert world["loss"].size() == 4


@on_ranks(4)
def test_subsets_and_any_order(rank):
    grids = [[0, 1], [1, 2], [3, 2, 1, 0], [2, 0, 3]]
    meshes = [DeviceMesh("cpu", grid) for grid in grids]
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
    for grid, mesh in zip(grids, meshes, strict=True):
        if rank in grid:
            assert gathered(mesh.comm(), rank) == grid
            assert dist.get_process_group_ranks(mesh.get_group()) == grid
            assert dist.get_rank(mesh.get_group()) == mesh.get_local_rank() == grid.index(rank)
    assert gathered(square.comm("tp", "dp"), rank) == [0, 2, 1, 3]

    # Ranks now hold different numbers of our groups, which must not upset torch's own naming.
    everyone = dist.new_group([0, 1, 2, 3], timedelta(seconds=20), use_local_synchronization=True)
    pair = dist.new_group([0, 3])
    t = torch.ones(1)
    dist.all_reduce(t, group=everyone)
    if rank in (0, 3):
        dist.all_reduce(t, group=pair)
    assert t.item() == (8 if rank in (0, 3) else 4)


@on_ranks(4)
def test_only_members_take_part_in_flatten(rank):
    mesh = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("a", "b", "c"))
    if rank >= 2:
        flat = mesh["c", "b"].flatten(backend=GlooOptions(threads=1))
        view = flat.unflatten(0, (1, 2), ("x", "y"))
        assert gathered(flat.comm(), rank) == gathered(view.comm("y"), rank) == [2, 3]
    assert gathered(init_device_mesh("cpu", (4,)).comm(), rank) == [0, 1, 2, 3]


@on_ranks(4)
def test_overrides_and_inheritance(rank):
    register(OtherGloo())
    threads = lambda group: group._get_backend(torch.device("cpu")).options._threads  # noqa: E731
    mesh = init_device_mesh(
        "cpu",
        (2, 2, 1),
        mesh_dim_names=("a", "b", "c"),
        backend=GlooOptions(threads=3),
        backend_override={"a": "other", 1: ("other", Options(timeout=7)), -1: Options(timeout=9)},
    )
    assert [mesh.comm(dim).backend for dim in "abc"] == ["other", "other", "gloo"]
    assert [threads(mesh.get_group(dim)) for dim in "abc"] == [2, 2, 3]
    assert mesh.comm("a", "b").backend == "other"
    disagreeing = mesh["b", "c"].flatten()
    assert (disagreeing.comm().backend, threads(disagreeing.get_group())) == ("gloo", 3)
    assert disagreeing.get_group()._get_backend(torch.device("cpu")).options._timeout.seconds == 9
    assert mesh.flatten(backend=OtherOptions()).comm().backend == "other"

    native = dist.ProcessGroupGloo._Options()
    native._threads, native._timeout = 5, timedelta(seconds=11)
    mesh = init_device_mesh("cpu", (4,), backend_override={0: ("gloo", native)})
    assert (threads(mesh.get_group()), mesh.comm().timeout.seconds) == (5, 11)


@on_ranks(4)
def test_the_best_backend_that_suits_all_members_is_chosen(rank):
    def objection(spec):
        return "its fabric is down" if rank == 3 else None

    class Picky(OtherGloo):
        priority = 99

        def unsuitable_reason(self, spec):
            return objection(spec)

    register(Picky())
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
    for dim in NAMES:
        comm = mesh.comm(dim)
        assert comm.backend == ("gloo" if 3 in comm.ranks else "other")
        assert gathered(comm, rank) == list(comm.ranks)
    with pytest.raises(meshcore.BackendUnavailableError, match=r"rank 3 .* its fabric is down"):
        init_device_mesh("cpu", (4,), backend="other")
    with pytest.raises(meshcore.BackendUnavailableError, match="one rank only"):
        init_device_mesh("cpu", (4,), backend="local")
    with pytest.raises(meshcore.BackendUnavailableError, match="moves no data"):
        init_device_mesh("cpu", (4,), backend="fake")


@on_ranks(2)
def test_a_backend_that_cannot_be_retimed(rank):
    class Rigid(OtherGloo):
        def set_timeout(self, native, timeout):
            raise RuntimeError("not implemented")

    register(Rigid())
    mesh = init_device_mesh("cpu", (2, 1), backend_override={1: "other"})
    with pytest.raises(meshcore.UnsupportedError, match="'other' cannot change the timeout"):
        mesh.set_timeout(5)
    assert mesh.comm(0).timeout.seconds == TIMEOUT


@on_ranks(4)
def test_from_group(rank):
    dist.init_process_group("gloo", timeout=timedelta(seconds=33))
    timeout = timedelta(seconds=21)
    dp, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]], timeout)
    tp, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]], timeout)
    grid = [[0, 1], [2, 3]]
    if rank == 0:  # It does not communicate.
        assert DeviceMesh.from_group(dp, "cpu").mesh.tolist() == [0, 2]
        with pytest.raises(MeshError, match=r"dimension 'dp' has the ranks \[0, 1\].* \[0, 2\]"):
            DeviceMesh.from_group([tp, dp], "cpu", grid, mesh_dim_names=NAMES)
        with pytest.raises(MeshError, match=r"\[0, 2\].* \[2, 0\]"):
            DeviceMesh.from_group(dp, "cpu", [2, 0])
        with pytest.raises(MeshError, match="needs the grid"):
            DeviceMesh.from_group([dp, tp], "cpu")
        with pytest.raises(MeshError, match="that this rank is in"):
            DeviceMesh.from_group(dist.GroupMember.NON_GROUP_MEMBER, "cpu")
        with pytest.raises(meshcore.UnsupportedError, match="adopted"):
            DeviceMesh.from_group(dist.group.WORLD, "cpu").set_timeout(1)

    mesh = DeviceMesh.from_group([dp, tp], "cpu", grid, mesh_dim_names=NAMES)
    assert mesh.get_all_groups() == mesh.to_torch().get_all_groups() == [dp, tp]
    assert gathered(mesh.comm("dp"), rank) == [rank % 2, rank % 2 + 2]
    assert gathered(mesh.flatten().comm(), rank) == [0, 1, 2, 3]
    assert mesh.flatten().comm().timeout == timeout
    assert DeviceMesh.from_group(mesh.flatten().get_group(), "cpu").comm() is mesh.comm()
    meshcore.shutdown()
    dist.barrier(dp)


@on_ranks(2)
def test_gloo_options_reach_gloo(rank):
    def count(name):
        tasks = (f"/proc/self/task/{task}/comm" for task in os.listdir("/proc/self/task"))
        return sum(open(path).read().startswith(name) for path in tasks)

    meshcore.init()
    mesh = init_device_mesh("cpu", (2,), backend=GlooOptions(interface="=lo", threads=5))
    mesh.comm().barrier()
    # The default group has two. Each thread names itself, some time after it was started.
    wait_until(lambda: count("pt_gloo_runloop") == 2 + 5)
    with pytest.raises(MeshError, match=r"'nope', which selects no .* lo \(127\.0\.0\.1\)"):
        init_device_mesh("cpu", (2,), backend=GlooOptions(interface="nope"))
    assert gathered(mesh.comm(), rank) == [0, 1]


@pytest.mark.parametrize(
    "keywords", [{"threads": 0}, {"interface": 3}, {"timeout": -1}, {"share": 0}]
)
def test_bad_gloo_options(keywords):
    with pytest.raises(MeshError, match=f"{next(iter(keywords))} must be"):
        GlooOptions(**keywords)


@on_ranks(4)
def test_retiming_through_a_subset_does_not_part_the_ranks(rank):
    init_device_mesh("cpu", (2, 2)).comm()
    DeviceMesh("cpu", [0, 1]).set_timeout(3600)
    assert gathered(init_device_mesh("cpu", (2, 2)).comm(), rank) == [0, 1, 2, 3]


@on_ranks(2, env=lambda rank: {"MESHCORE_CHECK": 1})
def test_from_group_under_meshcore_check(rank):
    dist.init_process_group("gloo")
    out = torch.empty(2)
    DeviceMesh.from_group(dist.group.WORLD, "cpu").comm().all_to_all(out, torch.ones(2) * rank)
    assert out.tolist() == [0, 1]
