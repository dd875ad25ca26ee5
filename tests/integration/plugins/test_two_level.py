"""The two-level backend on hosts made of namespaces."""

import time

import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore import init_device_mesh
from meshcore.testing._checks import CHECKS
from meshcore.testing._operations import OPERATIONS
from meshcore_two_level import TwoLevelOptions
from support.expect import assert_all_raise
from support.hosts import dealt, three_hosts
from support.plugins import Accelerator, register
from support.ranks import outcomes, run
from support.shrinking import BROKEN, kill, meet, survive
from support.two_level import assert_conforms, check_collectives, parts_of
from support.watched import on_hosts, summed

pytestmark = pytest.mark.shm


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with three_hosts(tmp_path_factory.mktemp("hosts")) as made:
        yield made


def two_level(**how):
    return init_device_mesh("cpu", (-1,), **{"backend": "two_level", **how})


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["aabb", "babab", "abcbca", "aaba"])
def test_large_tensors_on_islands_of_any_size_and_order(hosts, pattern):
    run(
        len(pattern),
        lambda rank: check_collectives(two_level().comm(), "cpu"),
        env=dealt(hosts, pattern, MASTER_ADDR=f"node-{pattern[0]}"),
    )


def test_islands_use_shared_memory_and_members_share_the_lanes(hosts):
    def main(rank):
        comm = meshcore.DeviceMesh("cpu", [4, 1, 0, 3, 2], backend="two_level").comm()
        check_collectives(comm, "cpu", lengths=[3])
        return parts_of(comm)

    found = run(5, main, env=dealt(hosts, "ababa"))
    everyone = {"everyone": ("gloo", (4, 1, 0, 3, 2))}
    assert found[0] == {"island0": ("shm", (4, 0, 2)), "lane1": ("gloo", (0, 3)), **everyone}
    assert found[1] == {"island1": ("shm", (1, 3)), "lane0": ("gloo", (4, 1)), **everyone}
    assert found[2] == {"island0": ("shm", (4, 0, 2)), **everyone}


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        list(OPERATIONS),
        [c.name for c in CHECKS if c.name not in OPERATIONS and not c.destructive],
        *([c.name] for c in CHECKS if c.destructive),
    ],
    ids=lambda names: names[0],
)
def test_the_kit_passes_across_hosts(hosts, tmp_path, names):
    assert_conforms(4, names, tmp_path, env=dealt(hosts, "abab"))


@pytest.mark.parametrize(
    ("pattern", "shm", "expected"),
    [
        ("aaaabbbb", "1", "two_level"),
        ("aaaabbbb", "0", "gloo"),
        ("aaaabbb", "1", "gloo"),
        ("aaaa", "1", "shm"),
        ("aaaa", "0", "gloo"),
    ],
)
def test_it_is_chosen_only_where_it_is_faster(hosts, pattern, shm, expected):
    size = len(pattern)

    def main(rank):
        mesh = init_device_mesh("cpu", (size,))
        assert summed(group=mesh.get_group()) == size
        return mesh.comm().backend, dist.get_backend()

    assert set(run(size, main, env=dealt(hosts, pattern, MESHCORE_SHM=shm))) == {(expected, "gloo")}


def test_options_name_the_backends(hosts):
    def main(rank):
        for inner in ("gloo", {" CPU ": "gloo", "cuda": "nccl"}):
            comm = two_level(backend=TwoLevelOptions(inner=inner, outer="gloo")).comm()
            check_collectives(comm, "cpu", lengths=[5])
            assert {backend for backend, _ in parts_of(comm).values()} == {"gloo"}
        with pytest.raises(meshcore.BackendUnavailableError, match="not all on one host"):
            two_level(backend=TwoLevelOptions(outer="shm"))
        with pytest.raises(meshcore.BackendUnavailableError, match="'glue' is unknown"):
            two_level(backend=TwoLevelOptions(inner="glue"))
        mesh = init_device_mesh("cpu", (2, 2), backend="two_level", backend_override={1: "auto"})
        assert [mesh.comm(dim).backend for dim in (0, 1)] == ["two_level", "shm"]

    run(4, main, env=dealt(hosts, "aabb"))


def test_accelerators_are_one_island_if_their_backend_crosses_hosts(hosts):
    def main(rank):
        if rank != 1:
            register(Accelerator())
        mesh = init_device_mesh("cpu" if rank == 1 else "hpu", (3,), backend="two_level")
        return parts_of(mesh.comm()).get("kind0")

    found = run(3, main, env=dealt(hosts, "aab", MOCK_DEVICES="first second"))
    assert found == [("mock", (0, 2)), None, ("mock", (0, 2))]


def test_autocast_and_autograd_are_as_on_gloo(hosts):
    def main(rank):
        comm = two_level().comm()
        for length in (4, 400_001):
            saved = torch.zeros(length, requires_grad=True).exp()
            comm.all_reduce(saved.detach(), "avg")
            comm.broadcast(saved.detach(), 0)
            saved.sum().backward()
        whole, part = torch.zeros(8, dtype=torch.float16), torch.ones(2, dtype=torch.float16)
        with torch.autocast("cpu"):
            comm.all_gather(whole, part)
            comm.reduce_scatter(part, whole)
        return part.tolist()

    assert run(4, main, env=dealt(hosts, "aabb")) == [[4, 4]] * 4


def test_islands_in_different_calls_of_one_size_get_an_error(hosts):
    def main(rank):
        comm, whole, part = two_level().comm(), torch.ones(16), torch.ones(4)
        if rank < 2:
            comm.reduce_scatter(part, whole)
        else:
            comm.all_gather(whole, part)

    found = outcomes(4, main, env=dealt(hosts, "aabb"))
    assert_all_raise(found, meshcore.CommError, "(?=.*reduce_scatter 1)(?=.*all_gather 1)")


def test_a_mismatch_inside_an_island_does_not_blame_its_minority(hosts):
    def main(rank):
        two_level().comm().all_reduce(torch.ones(4 if rank else 5))

    found = outcomes(4, main, env=dealt(hosts, "aabb"))
    assert_all_raise(found[:2], meshcore.MismatchError, "rank 0: all_reduce of 20 bytes", (0, 1))
    assert_all_raise(found[2:], meshcore.CommError, "all_reduce")


def test_torch_makes_groups_on_it(hosts):
    def main(rank):
        meshcore.register_with_torch()
        dist.init_process_group("two_level")
        group = dist.new_group([0, 1, 3])
        assert summed() == 4
        assert rank == 2 or summed(group=group) == 3
        assert two_level().comm().all_gather_object(rank) == [0, 1, 2, 3]
        dist.destroy_process_group()

    run(4, main, env=dealt(hosts, "aabb"))


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 5_000_000])
@pytest.mark.parametrize("fault", ["stall", "kill"])
def test_a_fault_names_the_global_rank_on_all_islands(hosts, fault, count):
    def main(rank):
        mesh = meshcore.DeviceMesh("cpu", [4, 3, 2, 1], backend="two_level")
        if rank:
            mesh.comm().barrier()
            mesh.set_timeout(2)
        meet(mesh.world)
        if rank == 2 and fault == "kill":
            kill()
        if rank in (0, 2):
            time.sleep(600)
        mesh.comm().all_reduce(torch.ones(count))

    found = outcomes(5, main, env=dealt(hosts, "ababa"), unawaited=[0, 2])
    kind = meshcore.CommTimeoutError if fault == "stall" else meshcore.CommError
    assert_all_raise([found[rank] for rank in (1, 3, 4)], kind, "rank 2", (2,))


@pytest.mark.slow
def test_the_world_shrinks_to_islands_of_other_sizes(hosts):
    def main(rank):
        world = meshcore.init(backend="two_level", survive=True)
        comm = two_level().comm()
        meet(world)
        if rank == 2:
            kill()
        with pytest.raises(BROKEN):
            comm.all_reduce(torch.ones(3))
        world.shrink()
        check_collectives(two_level().comm(), "cpu", lengths=[5])
        return summed(), dist.get_backend()

    assert survive(4, main, [2], env=dealt(hosts, "aabb")) == [(3, "two_level")] * 3


@pytest.mark.slow
def test_the_watchdog_names_the_global_rank(hosts):
    def main(rank):
        meshcore.watch()
        group = two_level().get_group()
        assert summed(group=group) == 4
        if dist.get_rank() == 3:
            time.sleep(600)
        summed(group=group)

    with on_hosts(hosts, main, "abab") as job:
        entry = job.verdict()
    assert (entry["kind"], entry["ranks"]) == ("absent", [3])
