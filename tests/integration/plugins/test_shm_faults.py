"""Shared memory that is missing, small or another user's, and members that differ or die."""

import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore import BackendUnavailableError, CommError, MismatchError, init_device_mesh
from meshcore._util.processes import plain_environments
from support.expect import assert_all_raise
from support.hosts import dealt, two_hosts
from support.programs import finish, need, started
from support.ranks import on_ranks, outcomes, run
from support.watched import eventually

pytestmark = pytest.mark.shm


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as pair:
        yield pair


def limit_shared_memory(host, size):
    host.shell(f"mount -t tmpfs -o size={size} tmpfs /dev/shm")


def used_shared_memory():
    status = os.statvfs("/dev/shm")
    return (status.f_blocks - status.f_bfree) * status.f_frsize


def backends_of_a_square(rank):
    mesh = init_device_mesh("cpu", (2, 2))
    t = torch.ones(1)
    for dim in (0, 1):
        mesh.comm(dim).all_reduce(t)
    return mesh.comm(0).backend, mesh.comm(1).backend, t.item()


@pytest.mark.parametrize("same_name", [False, True])
def test_tp_on_shm_and_dp_on_gloo(hosts, same_name):
    if same_name:
        hosts[1].shell("hostname node-a")
    env = dealt(hosts, "aabb", MASTER_ADDR=hosts[0].address)
    assert run(4, backends_of_a_square, env=env) == [("gloo", "shm", 4)] * 4


@pytest.mark.slow
def test_containers_that_share_a_name_and_a_network_but_no_memory():
    need("unshare", root=True)
    source = "import meshcore; print('on', meshcore.init_device_mesh('cpu', (2,)).comm().backend)"
    command = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", source]
    first, second = plain_environments(2)
    with started(command, env=first) as zero, started(command, env=second) as one:
        outputs = finish(zero), finish(one)
    assert all("on gloo" in output for output in outputs)
    assert "rank 1 cannot open the memory of rank 0" in outputs[1]


def test_the_memory_is_private_to_its_user():
    need(root=True)

    def main(rank):
        init_device_mesh("cpu", (2,))
        files = [
            path for path in Path("/proc/self/fd").iterdir() if "/dev/shm/#" in str(path.resolve())
        ]
        assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
        os.seteuid(65534 * rank)
        try:
            with pytest.raises(BackendUnavailableError, match=r"PermissionError.*as one user"):
                init_device_mesh("cpu", (2,), backend=("shm", meshcore.Options(share=False)))
        finally:
            os.seteuid(0)

    run(2, main)


def test_too_little_shared_memory(hosts):
    def main(rank):
        assert backends_of_a_square(rank) == ("gloo", "gloo", 4)
        with pytest.raises(BackendUnavailableError, match=r"needs \S+ MiB.*0.5 MiB free.*shm-size"):
            init_device_mesh("cpu", (4,), backend="shm")
        meshcore.shutdown()
        meshcore.register_with_torch()
        with pytest.raises(BackendUnavailableError, match="shm-size"):
            dist.init_process_group("shm", f"file://{hosts_folder}/store", rank=rank, world_size=4)

    hosts_folder = hosts[0].shell("mount -t tmpfs tmpfs /mnt; echo /mnt").strip()
    limit_shared_memory(hosts[0], "512k")
    found = outcomes(4, main, env=dealt(hosts, "aaaa"))
    assert [outcome.error for outcome in found] == [None] * 4
    assert "'shm' is not used for mesh_dim_0: it needs" in found[0].log


def test_other_causes_get_their_own_cures(hosts):
    def main(rank):
        meshcore.init()
        with pytest.raises(BackendUnavailableError, match=r"Read-only file system\). Mount a"):
            init_device_mesh("cpu", (2,), backend="shm")

    def without_descriptors(rank):
        init_device_mesh("cpu", (2,))
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        for short in (0, 1):
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]) if rank == short else limits)
            with pytest.raises(BackendUnavailableError, match="limit on open files, with ulimit"):
                init_device_mesh("cpu", (2,), backend=("shm", meshcore.Options(share=False)))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    hosts[0].shell("mount -t tmpfs -o ro tmpfs /dev/shm")
    run(2, main, env=dealt(hosts, "aa"))
    run(2, without_descriptors)


def test_a_square_fits_dockers_default_and_a_kill_leaves_nothing(hosts):
    def main(rank):
        mesh = init_device_mesh("cpu", (2, 2), backend="shm")
        mesh.comm().barrier()
        before = used_shared_memory()
        for comm in (mesh.comm(0), mesh.comm(1), mesh.comm()):
            comm.all_reduce(torch.ones(20 * 2**20))
        assert 0 < before == used_shared_memory() < 16 * 2**20
        print("measured", flush=True)
        mesh.comm().barrier()
        if rank != 0:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1)

    limit_shared_memory(hosts[0], "64m")
    found = outcomes(4, main, env=dealt(hosts, "aaaa"), unawaited=[1, 2, 3])
    assert all("measured" in outcome.log for outcome in found)
    assert hosts[0].shell("ls -A /dev/shm; df --output=used /dev/shm").split() == ["Used", "0"]


@pytest.mark.slow
@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("operation", ["all_reduce", "recv", "send"])
def test_a_killed_member_is_named_while_its_child_lives(culprit, operation, tmp_path):
    def be_child():
        """Like a `DataLoader` worker. It must not make its parent look alive."""
        try:
            eventually(lambda: len(list(tmp_path.glob("raised-*"))) == 2, 20)
        finally:
            (tmp_path / "child ended").touch()
            os._exit(0)

    def main(rank):
        comm, t = init_device_mesh("cpu", (3,)).comm(), torch.ones(2**20)
        if rank == culprit:
            if os.fork() == 0:
                be_child()
            time.sleep(0.3)  # The other ranks are asleep in their calls by then.
            os.kill(os.getpid(), signal.SIGKILL)
        arguments = [t] if operation == "all_reduce" else [t, culprit]
        try:
            getattr(comm, operation)(*arguments)
        finally:
            assert not (tmp_path / "child ended").exists()
            (tmp_path / f"raised-{rank}").touch()

    found = outcomes(3, main, unawaited=[culprit])
    del found[culprit]
    assert_all_raise(found, CommError, f"{operation} on .*rank {culprit} has died", (culprit,))


@on_ranks(2)
def test_a_waiting_rank_sleeps(rank):
    comm = init_device_mesh("cpu", (2,)).comm()
    comm.barrier(async_op=True).wait()
    began = time.process_time()
    if rank == 1:
        time.sleep(2)
    comm.barrier()
    assert time.process_time() - began < 0.5


@on_ranks(3)
def test_members_that_disagree(rank):
    odd, ones, large = rank == 1, torch.ones, 2**20
    for call, message, ranks in [
        (lambda c: c.all_reduce(ones(large if odd else 4)), "rank 1: all_reduce of 4194304", (1,)),
        (lambda c: c.all_reduce(ones(4 if odd else large)), "rank 1: all_reduce of 16 b", (1,)),
        (lambda c: c.all_reduce(ones(4).int() if odd else ones(4)), "sum of torch.int32", (1,)),
        (lambda c: c.all_reduce(ones(4), "max" if odd else "sum"), "max of torch.float32", (1,)),
        (lambda c: c.all_reduce(ones(0 if odd else 4)), "rank 1: .* on empty tensors", (1,)),
        (lambda c: c.broadcast(ones(4), 2 * odd), "member 2 as its root", (1,)),
        (lambda c: c.barrier() if odd else c.all_gather(ones(3), ones(1)), "1: barrier", (1,)),
        (
            lambda c: c.all_to_all(
                ones(3), ones(3 + odd * large), [1] * 3, [1, 1, 1 + odd * large]
            ),
            "rank 1 sends 4194308 bytes to rank 2, which expects 4",
            (1, 2),
        ),
    ]:
        comm = init_device_mesh("cpu", (3,)).comm()
        with pytest.raises(MismatchError, match=message) as caught:
            call(comm)
        assert caught.value.ranks == ranks
    comm, memory = init_device_mesh("cpu", (3,)).comm(), torch.zeros(8)
    if rank == 0:
        comm.send(ones(8), 1)
    elif odd:
        with pytest.raises(MismatchError, match="rank 0 sends 32 bytes to rank 1, which expects 8"):
            comm.recv(memory[:2], 0)
        assert not memory.any()
    dist.barrier()


@on_ranks(2)
def test_an_empty_message_is_a_message(rank):
    comm = init_device_mesh("cpu", (2,)).comm()
    if rank == 0:
        for size in (0, 0, 2):
            comm.send(torch.ones(size), 1)
    else:
        comm.recv(torch.ones(0), 0)
        with pytest.raises(MismatchError, match="sends 0 bytes to rank 1, which expects 8"):
            comm.recv(torch.ones(2), 0)
    dist.barrier()


@on_ranks(2)
def test_calls_that_overlap_on_one_rank(rank):
    comm, tensors = init_device_mesh("cpu", (2,)).comm(), [torch.ones(1), torch.full((1,), 9.0)]
    comm.all_reduce(torch.full((1,), 1000.0))  # A call that failed to wait would read this value.
    if rank == 0:
        second = threading.Timer(0.3, comm.all_reduce, tensors[1:])
        second.start()
        comm.all_reduce(tensors[0])
        second.join()
    else:
        time.sleep(1.5)
        for t in tensors:
            comm.all_reduce(t)
    assert tensors == [2, 18]

    if rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: comm.all_reduce(tensors[1]))
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(CommError, match="a signal handler used the group in the middle"):
            comm.all_reduce(tensors[0])
    dist.barrier()


def test_members_that_are_threads_of_one_process():
    store = dist.HashStore()

    def member(rank):
        with meshcore.World(store, rank, 3, device="cpu", timeout=30) as world:
            comm, t = (
                init_device_mesh("cpu", (3,), backend="shm", world=world).comm(),
                torch.ones(1),
            )
            if rank == 1:
                time.sleep(1)  # Meanwhile rank 2 closes.
                comm.send(t + 6, 0)
            elif rank == 0:
                comm.recv(t, 1)
        return t.item()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(member, range(3))) == [7, 1, 1]
