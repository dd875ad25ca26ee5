"""Start-up that goes wrong must end on every rank, soon, and name the ranks at fault."""

import os
import re
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

import meshcore
from meshcore import CommError, CommTimeoutError, LaunchError, MismatchError, init_device_mesh
from meshcore._store import rendezvous
from meshcore._util.processes import free_port
from meshcore._util.timeouts import Timeouts
from meshcore._world.world import state_of
from meshcore_gloo import GlooOptions
from support.expect import assert_all_raise, works
from support.plugins import OtherGloo, register
from support.ranks import on_ranks, outcomes, run


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (
            {"mesh_shape": (4, 1)},
            r"disagree on the mesh.*\n  ranks 0-1, 3 \(.*\): \(dp=2, tp=2\)\n"
            r"  rank 2 \(.*\): +\(dp=4, tp=1\)\nEvery rank must pass the same mesh_shape",
        ),
        ({"mesh_shape": (3, 2)}, "does not fit the world"),
        ({"mesh_dim_names": ("tp", "dp")}, r"\(tp=2, dp=2\)"),
        ({"backend": "other"}, "backend of dimension 'dp'"),
        ({"backend": "nccl"}, "'nccl' is unavailable"),
        ({"backend_override": {"tp": GlooOptions(threads=3)}}, "backend of dimension 'tp'"),
        ({"timeout": 41}, "options of dimension 'dp'.*timeout=41"),
    ],
)
def test_one_rank_asks_for_something_else(odd, message):
    def main(rank):
        register(other := OtherGloo(priority=99))
        usual = {"mesh_shape": (2, 2), "mesh_dim_names": ("dp", "tp")}
        try:
            init_device_mesh("cpu", **(usual | odd if rank == 2 else usual))
        finally:
            assert not other.events, "a backend connected before the ranks had agreed"

    assert_all_raise(outcomes(4, main), MismatchError, message, (2,))


def test_one_rank_lacks_a_plugin():
    def main(rank):
        if rank != 0:
            register(OtherGloo())
        meshcore.init()

    own = "rank 0 .*: +automatic, from two_level, gloo, local"
    assert_all_raise(outcomes(3, main), MismatchError, own, (0,))


@pytest.mark.parametrize(
    ("odd", "variables", "topic"),
    [
        (3, {"WORLD_SIZE": 5}, "world size"),
        (0, {"WORLD_SIZE": 3}, "world size"),
        (1, {"MESHCORE_CHECK": 1}, "MESHCORE_CHECK"),
    ],
)
def test_one_rank_has_another_environment(odd, variables, topic):
    found = outcomes(4, lambda rank: works(), env=lambda rank: variables if rank == odd else {})
    assert_all_raise(found, MismatchError, f"disagree on the {topic}")
    assert all(odd in outcome.error.ranks for outcome in found)


@on_ranks(4)
def test_later_disagreements_leave_the_world_usable(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    with pytest.raises(MismatchError, match=r"over \[1, 0\]"):
        meshcore.DeviceMesh("cpu", [1, 0] if rank == 3 else [0, 1])
    with pytest.raises(MismatchError, match="order of the members"):
        mesh[("tp", "dp") if rank == 1 else ("dp", "tp")].flatten(
            "x", backend=GlooOptions(threads=1)
        )
    with pytest.raises(MismatchError, match="disagree on the call"):
        mesh.comm("tp", "dp") if rank == 0 else init_device_mesh("cpu", (4,))
    assert works()


@pytest.mark.slow
@pytest.mark.parametrize("absent", [3, 0])
def test_a_rank_never_starts(absent):
    present = [rank for rank in range(4) if rank != absent]
    found = outcomes(
        4, lambda _: meshcore.init(timeout=3), started=3, env=lambda i: {"RANK": present[i]}
    )
    assert_all_raise(found, CommTimeoutError, f"rank {absent}", (absent,))
    assert re.search(f"Still waiting.* for rank {absent}", found[0].log)


def test_a_rank_never_makes_the_mesh():
    def main(rank):
        meshcore.init()
        if rank == 1:
            signal.pause()
        init_device_mesh("cpu", (3,), timeout=3)

    found = outcomes(3, main, unawaited=[1])
    assert_all_raise(found[::2], CommTimeoutError, r"rank 1 .* it is at .*:\d+ in main", (1,))
    assert "for rank 1 in making a mesh" in found[0].log


def test_a_rank_crashes_before_the_mesh():
    def main(rank):
        meshcore.init()
        init_device_mesh("cpu", (3,), mesh_dim_names=("a", "b") if rank == 1 else None)

    found = outcomes(3, main)
    assert_all_raise(found[::2], CommError, "rank 1 .* ended with MeshError: Give one name", (1,))


@pytest.mark.parametrize("dimension", ["dp", "tp"])
def test_one_rank_cannot_connect(dimension):
    def main(rank):
        class Flaky(OtherGloo):
            def connect(self, spec):
                if rank == 2:
                    raise OSError("no route to the fabric")
                return super().connect(spec)

        register(Flaky())
        meshcore.init()
        with pytest.raises(CommError, match=r"on rank 2 .*no route to the fabric") as caught:
            init_device_mesh(
                "cpu", (2, 2), mesh_dim_names=("dp", "tp"), backend_override={dimension: "other"}
            )
        assert caught.value.ranks == (2,)
        assert len(meshcore.init().communicators) == 1
        assert works()

    assert [outcome.error for outcome in outcomes(4, main)] == [None] * 4


@pytest.mark.slow
@pytest.mark.parametrize("rank_claimed", [1, 0])
def test_two_processes_claim_one_rank(rank_claimed):
    def main(index):
        print("pid", os.getpid(), flush=True)
        meshcore.init()

    found = outcomes(3, main, env=lambda i: {"RANK": rank_claimed} if i == 2 else {})
    assert_all_raise(found, LaunchError, f"2 processes claim rank {rank_claimed}")
    for claimant in (found[rank_claimed], found[2]):
        pid = re.search(r"pid (\d+)", claimant.log)[1]
        assert f"({socket.gethostname()}, pid {pid})" in str(found[0].error)


def test_a_decision_that_was_read_outlives_the_store():
    def main(index):
        accept = rendezvous.Rendezvous._accept

        def dawdle_and_accept(self, decision):
            time.sleep(0 if self._client.server else 1)
            return accept(self, decision)

        rendezvous.Rendezvous._accept = dawdle_and_accept
        rendezvous.TIMEOUTS = Timeouts(late_arrivals=0.5)
        meshcore.init()

    found = outcomes(3, main, env=lambda i: {"RANK": 0} if i == 2 else {})
    assert_all_raise(found, LaunchError, "2 processes claim rank 0")


@pytest.mark.parametrize(
    ("intruder", "late", "message"),
    [
        ({"RANK": 1, "MESHCORE_JOB_ID": "b"}, False, "belongs to the job 'a'.* job 'b'"),
        ({"RANK": 0, "MESHCORE_JOB_ID": "b"}, True, "belongs to the job 'a'"),
        ({"RANK": 1}, True, "2 processes claim rank 1"),
    ],
)
def test_an_intruder_is_turned_away_and_the_job_goes_on(intruder, late, message, tmp_path):
    def await_file(name):
        while not (tmp_path / name).exists():
            time.sleep(0.02)

    def main(index):
        if index == 2:
            if late:
                await_file("started")
            try:
                return meshcore.init()
            finally:
                (tmp_path / "gone").touch()
        if index == 1 and not late:
            await_file("gone")
        meshcore.init()
        (tmp_path / "started").touch()
        await_file("gone")
        return works()

    def env(index):
        return {"MESHCORE_JOB_ID": "a"} | (intruder if index == 2 else {})

    found = outcomes(2, main, started=3, env=env)
    assert [outcome.value for outcome in found[:2]] == [True, True]
    assert_all_raise(found[2:], LaunchError, message)


def test_the_port_is_taken_by_another_program():
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        found = outcomes(
            2, lambda _: meshcore.init(), started=1, env=lambda _: {"MASTER_PORT": port}
        )
    assert_all_raise(found, LaunchError, f"Port {port} .* in use .* Set MASTER_PORT")


@on_ranks(2)
def test_after_torchs_own_group_on_the_same_port(rank):
    dist.init_process_group("gloo")
    kept = dist.group.WORLD  # It keeps torch's store listening.
    dist.barrier()
    dist.destroy_process_group()
    assert works()
    assert kept is not dist.group.WORLD


@pytest.mark.slow
@pytest.mark.parametrize("attempt_dies", ["before rank 0 came", "while joining", "while running"])
@pytest.mark.parametrize("late", [0, 2])
def test_a_restart_on_the_launchers_store(attempt_dies, late):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def env(rank):
        agent = {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": rank}
        return {**agent, "MESHCORE_LAUNCHER": "torchrun", "MASTER_PORT": store.port}

    def doomed(rank):
        absent = {"before rank 0 came": 0, "while joining": 2}.get(attempt_dies)
        if rank == absent:
            return time.sleep(0.5)
        threading.Timer(0.5, os._exit, [0]).start()
        works()
        time.sleep(9)

    def restarted(rank):
        time.sleep(0.5 * (rank == late))
        return works()

    outcomes(3, doomed, env=env)
    assert run(3, restarted, env=env) == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("address", ["127.0.0.1", "localhost", "::1", "[::1]"])
def test_a_one_host_job_listens_on_loopback_only(address):
    if ":" in address and not any(a.address == "::1" for a in psutil.net_if_addrs()["lo"]):
        pytest.skip("loopback has no IPv6 address")

    def main(rank):
        assert works()
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
        assert listening
        assert listening <= {"127.0.0.1", "::1"}

    run(2, main, env=lambda _: {"MASTER_ADDR": address})


@pytest.mark.parametrize("rank_started", [0, 1])
def test_ctrl_c_during_start_up(rank_started):
    def main(index):
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        meshcore.init()

    found = outcomes(2, main, started=1, env=lambda _: {"RANK": rank_started})
    assert_all_raise(found, KeyboardInterrupt, "")


class CountingStore(dist.Store):
    """Counts the calls of one rank, by passing them on."""

    def __init__(self, inner, calls):
        super().__init__()
        self.inner, self.calls = inner, calls


def _counted(name):
    def method(self, *arguments):
        self.calls[name] += 1
        return getattr(self.inner, name)(*arguments)

    return method


for _name in ("set", "get", "add", "check", "wait", "append", "compare_set", "multi_set"):
    setattr(CountingStore, _name, _counted(_name))


def _most_store_calls(size):
    server = dist.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)
    counters, ready = [Counter() for _ in range(size)], threading.Barrier(size, timeout=60)

    def main(rank):
        store = CountingStore(server.clone(), counters[rank])
        ready.wait()
        with meshcore.World(store, rank, size, device="cpu", timeout=60) as world:
            with state_of(world).collective(
                range(size), "a test", world.timeout, {"mesh": "equal"}
            ):
                pass
            counters[rank] = counters[rank].copy()
            ready.wait()

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(main, range(size)))
    assert all(counter.total() >= 10 for counter in counters)
    return max(counter.total() for counter in counters)


def test_store_calls_do_not_grow_with_the_world():
    # A rank that waits over a second looks around, with two calls.
    assert _most_store_calls(24) <= _most_store_calls(2) + 8
