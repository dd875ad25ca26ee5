"""The watchdog's verdicts on plain torch jobs, and what it leaves alone."""

import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore._torch import flight_recorder
from meshcore._util.signal_flag import SignalFlag
from support.ranks import run
from support.watched import KINDS, WARN_AFTER, eventually, plain_job, watched

pytestmark = pytest.mark.bridge


def begin(backend="gloo", **how):
    meshcore.watch()
    dist.init_process_group(backend, **how)
    dist.barrier()
    time.sleep(0.3)


def summed(count=1, group=None):
    dist.all_reduce(t := torch.ones(count), group=group)
    return t[0].item()


@pytest.mark.parametrize(
    ("job", "fault", "culprit", "said"),
    [
        ("ddp", "stall", 3, r"ranks 0-2 have waited \d+ s in all_reduce \d+ on default_pg. The "
         r"timeout is 1800 s.\n  rank 3 \(.*, pid \d+\) has not made the call: it is at "
         r"plain_job.py:\d+ in next_batch.$"),
        ("hsdp", "stall", 3, r"on mesh_.*\n  rank 3 .* in next_batch.\n  Only waiting: ranks 0-2"),
        ("pipeline", "stall", 1, r"in Work.wait.*\n  rank 1 .* in next_batch"),
        ("ddp", "kill", 2, r"has died.*\n.* last called all_reduce \d+ of 544 x float"),
        ("ddp", "kill", 0, "rank 0 .* has died"),
        ("pipeline", "crash", 2, r"ValueError: a bad sample, at plain_job.py:\d+ in next_batch"),
        ("ddp", "crash", 0, "ValueError: a bad sample"),
        ("ddp", "freeze", 2, "rank 2 .* does not answer"),
        ("ddp", "freeze", 0, "rank 0 .* does not answer.*\n.*The store"),
        ("ddp", "lock", 0, "holds the interpreter's lock"),
        ("ddp", "skip backward", 1, r"rank 1 .* called barrier.*\n.*called all_reduce \d+ of 544"),
        ("hsdp", "skip backward", 1, "rank 1 .* called barrier"),
    ],
    ids=lambda value: str(value)[:13],
)  # fmt: skip
def test_a_fault_in_a_plain_job(job, fault, culprit, said):
    with plain_job(job, fault, culprit=culprit) as running:
        entry = running.verdict()
        how = running.ranks.exit_codes(), running.log()
        assert (entry["kind"], entry["ranks"]) == (KINDS[fault], [culprit]), how
        assert re.search(said, entry["message"])
        assert entry["hosts"] == [socket.gethostname()]
        assert entry["message"] in running.log()
        if fault in ("kill", "crash"):
            assert set(running.exit_codes()) <= {1, -signal.SIGKILL}
        else:
            assert running.ranks.exit_codes() == [None] * 4


@pytest.mark.shm
@pytest.mark.parametrize("fault", ["stall", "kill", "skip backward"])
def test_shm_as_torchs_default_backend(fault):
    with plain_job("ddp", fault, culprit=1, backend="shm") as job:
        job.verdict(then=0.5)
        assert job.faults() == [(KINDS[fault], [1])]


def test_the_default_world_watches_by_itself(backend):
    def main(rank):
        mesh = meshcore.init_device_mesh("cpu", (2, 2))
        time.sleep(600 * (rank == 3))
        mesh.comm(1).all_reduce(torch.ones(1))
        if rank == 0:
            meshcore.init_device_mesh("cpu", (4,))  # Which waits in the store.
        mesh.comm(0).all_reduce(torch.ones(1))

    with watched(4, main) as job:
        entry = job.verdict(then=0.5)
        assert (entry["ranks"], entry["only_waiting"]) == ([3], [0, 1, 2])


def test_a_healthy_job_has_its_flight_recorder_left_alone():
    """A dump can crash the process during a group's first call."""

    def main(rank):
        dumps, read = [], flight_recorder.counters
        flight_recorder.counters = lambda backends: dumps.append(1) or read(backends)
        watchdog = meshcore.watch(warn_after=60)
        dist.init_process_group("gloo")
        for _ in range(4):
            summed(group=dist.new_group())
            time.sleep(0.3)
        while_healthy = len(dumps)
        meshcore.watch(warn_after=1)
        eventually(lambda: dumps, 10)
        watchdog.stop()
        return while_healthy

    assert run(2, main) == [0, 0]


def test_ranks_that_wait_for_each_other():
    def main(rank):
        begin()
        pair, t = dist.new_group([1, 2]), torch.ones(1)
        if rank == 0:
            dist.recv(t, 1)
        elif rank == 1:
            summed(group=pair)
        elif rank == 2:
            dist.send(t, 0, tag=5)
        summed()

    with watched(4, main) as job:
        entry = job.verdict(then=0)
        assert (entry["kind"], entry["ranks"], entry["only_waiting"]) == (
            "deadlock",
            [0, 1, 2],
            [3],
        )
        assert re.search(r"rank 0 .* recv from rank 1 .* waits for rank 1\.", entry["message"])


@pytest.mark.shm
def test_a_receive_from_any_rank_waits_for_the_one_that_is_free():
    def main(rank):
        meshcore.register_with_torch()
        begin("shm")
        if rank < 2:
            dist.recv(torch.ones(1), 0 if rank else None)
        time.sleep(600)

    with watched(3, main) as job:
        entry = job.verdict(then=0)
        assert (entry["ranks"], entry["only_waiting"]) == ([2], [0, 1])


def test_waits_with_hidden_peers_and_nobody_free():
    def main(rank):
        begin()
        dist.irecv(torch.ones(1), 1 - rank).wait()

    with watched(2, main) as job:
        entry = job.verdict(then=0)
        assert (entry["kind"], entry["ranks"]) == ("deadlock", [0, 1])
        assert re.search(r"in Work.wait, at .*:\d+ in main", entry["message"])


def test_a_rank_that_gloo_aborts_for_another_size():
    def main(rank):
        begin()
        dist.broadcast(torch.ones(10 if rank == 1 else 1000), 0)
        summed()

    with watched(3, main) as job:
        entry = job.verdict(then=0)
        assert (entry["kind"], entry["ranks"]) == ("died", [1])
        assert re.search(r"last called \w+ \d+ of [\d,]+ x float(.|\n)*mismatch", entry["message"])


def test_a_call_that_all_have_made_and_that_does_not_end():
    class Deaf(meshcore.Transport):
        def send(self, t, dst, timeout):
            time.sleep(timeout)

        recv = send

        def close(self):
            pass

    class DeafBackend(meshcore.Backend):
        name, device_types = "deaf", ("cpu",)

        def connect(self, spec):
            return Deaf()

    def main(rank):
        from support.plugins import register

        register(DeafBackend())
        meshcore.init_device_mesh("cpu", (2,), backend="deaf").comm().all_reduce(torch.ones(1))

    with watched(2, main) as job:
        entry = job.verdict(then=0)
        assert (entry["kind"], entry["ranks"]) == ("all present", [])
        assert f"Suspect the network, or a device, of {socket.gethostname()}" in entry["message"]


def test_a_timeout_that_comes_before_the_warning():
    def main(rank):
        begin()
        group = dist.new_group(timeout=timedelta(seconds=2))
        time.sleep(600 * (rank == 1))
        summed(group=group)

    with watched(3, main, warn_after=60) as job:
        assert "gave up waiting in all_reduce 1" in job.verdict(then=0)["message"]
        assert job.faults() == [("absent", [1])]


def test_a_long_wait_is_one_warning_and_one_resolved_however_often_it_comes():
    def main(rank):
        begin()
        for _ in range(3):
            time.sleep(3 * (rank == 0))
            summed()

    with watched(3, main, warn_after=1) as job:
        assert job.exit_codes() == [0] * 3
        assert job.faults() == [("absent", [0]), ("resolved", [0])]
        assert job.log().count("meshcore: ") == 2


def test_a_wait_at_the_very_end_is_resolved():
    def main(rank):
        begin()
        time.sleep(3 * (rank == 0))
        summed()
        dist.destroy_process_group()

    with watched(3, main, warn_after=1) as job:
        assert job.exit_codes() == [0] * 3
        assert job.faults() == [("absent", [0]), ("resolved", [0])]


def test_busy_ranks_are_no_fault_even_with_a_call_pending():
    def main(rank):
        begin()
        work = dist.all_reduce(torch.ones(1), async_op=True) if rank else None
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        time.sleep(2 * WARN_AFTER)
        work.wait() if work else summed()

    with watched(3, main) as job:
        assert (job.exit_codes(), job.log(), job.entries()) == ([0] * 3, "", [])


@pytest.mark.parametrize(("fault", "culprit"), [("stall", 1), ("lock", 1), ("freeze", 0)])
def test_abort_after_ends_every_rank_that_can_be_reached(fault, culprit):
    with plain_job("ddp", fault, size=3, culprit=culprit, settings={"abort_after": 4}) as job:
        job.until(lambda: job.ranks.exit_codes().count(None) == (culprit == 0))
        expected = [75] * 3
        expected[culprit] = {"stall": 75, "lock": -signal.SIGKILL, "freeze": None}[fault]
        assert job.ranks.exit_codes() == expected
        assert job.faults() == [(KINDS[fault], [culprit])]
        assert job.log().count("ending the job with exit code 75") == 1


def _looping(prepare=lambda rank: None):
    def main(rank):
        begin()
        prepare(rank)
        print("ready", flush=True)
        while True:
            summed()

    return main


def _own_handler(rank):
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))


@pytest.mark.parametrize("handler", [False, True])
def test_sigterm_to_a_healthy_job_blames_nobody(handler):
    with watched(3, _looping(_own_handler) if handler else _looping()) as job:
        job.until(lambda: job.log().count("ready") == 3)
        job.signal(signal.SIGTERM)
        assert job.exit_codes() == [7 if handler else -signal.SIGTERM] * 3
        assert (job.entries(), job.log().count("meshcore: ")) == ([], 0)


def test_sigterm_to_one_rank_names_it():
    with watched(3, _looping()) as job:
        job.until(lambda: job.log().count("ready") == 3)
        job.signal(signal.SIGTERM, [1])
        assert job.exit_codes() == [1, -signal.SIGTERM, 1]
        assert job.faults() == [("ended", [1])]


def test_sigterm_is_noted_safely_while_threads_run_python():
    def main(rank):
        def recurse(depth):
            return depth and next(map(recurse, [depth - 1]))  # Through C, as torch does.

        flag = SignalFlag(signal.SIGTERM)
        threading.Thread(target=lambda: [recurse(50) for _ in range(10**9)], daemon=True).start()
        before = flag.is_set()
        signals = f"for i in $(seq 500); do kill {os.getpid()} || exit; sleep 0.001; done"
        subprocess.run(signals, shell=True, check=True)
        return before, flag.is_set(), flag.restore_default(), flag.is_set()

    assert run(1, main) == [(False, True, True, False)]


def test_a_script_may_put_the_default_action_back():
    def main(rank):
        begin()
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_IGN))
        time.sleep(0.3)
        return summed()

    assert run(2, main) == [2, 2]


def test_sigterm_ends_a_rank_that_waits_and_a_death_before_it_is_named():
    def main(rank):
        begin()
        pair = dist.new_group([0, 1])
        print("ready", flush=True)
        summed(group=pair) if rank == 0 else time.sleep(600)

    with watched(3, main, warn_after=60) as job:
        job.until(lambda: job.log().count("ready") == 3)
        job.signal(signal.SIGKILL, [2])
        job.ranks.processes[2].join()
        job.signal(signal.SIGTERM, [0, 1])
        assert job.exit_codes() == [-signal.SIGTERM, -signal.SIGTERM, -signal.SIGKILL]
        assert job.faults() == [("died", [2])]


def test_children_end_by_sigterm_and_leave_their_parent_alone():
    def main(rank):
        begin()
        for _ in range(10):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
        with subprocess.Popen(["sleep", "600"]) as program:
            program.terminate()
        return summed()

    assert run(2, main) == [2, 2]


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_it_follows_a_default_group_that_is_made_again(store, tmp_path):
    def main(rank):
        for index in range(2):
            port = int(os.environ["MASTER_PORT"])
            methods = {"tcp": f"tcp://127.0.0.1:{port}", "file": f"file://{tmp_path}/{index}"}
            begin(init_method=methods[store], rank=rank, world_size=2)
            if index == 0:
                for _ in range(5):
                    summed()
                dist.destroy_process_group()
                time.sleep(1)
        time.sleep(600 * rank)
        summed()

    with watched(2, main) as job:
        assert "in all_reduce 2 on" in job.verdict(then=0)["message"]
        assert job.faults() == [("absent", [1])]


@pytest.mark.parametrize("how", ["stop", "zero"])
def test_switched_off_it_leaves_nothing_and_a_world_does_not_start_it(how):
    def main(rank):
        watchdog = meshcore.watch()
        assert meshcore.watch(warn_after=0) is watchdog if how == "zero" else not watchdog.stop()
        meshcore.init()
        assert signal.set_wakeup_fd(-1) == -1
        return [t.name for t in threading.enumerate() if re.search("watchdog|sigterm", t.name)]

    assert run(2, main) == [[], []]


def test_an_error_inside_it_does_not_reach_the_job():
    def main(rank):
        from meshcore._torch import flight_recorder

        flight_recorder.counters = None
        begin()
        time.sleep(1)
        summed()

    with watched(2, main) as job:
        assert job.exit_codes() == [0, 0]
        assert job.log().count("The watchdog has failed") == 2


def test_a_healthy_job_sends_the_store_nothing_and_opens_no_port():
    def main(rank):
        from meshcore._torch.store_socket import StoreSocket

        def listening():
            return {link.laddr for link in psutil.Process().net_connections() if not link.raddr}

        dist.init_process_group("gloo")
        ports, sent, send = listening(), [], StoreSocket._send
        StoreSocket._send = lambda *call: (sent.append(call), send(*call))
        meshcore.watch()
        time.sleep(2)
        at_start = len(sent)
        for _ in range(100):
            time.sleep(0.01 * summed())
        counts = at_start > 0, len(sent) - at_start, listening() - ports
        dist.barrier()
        return counts

    assert run(2, main) == [(True, 0, set())] * 2


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"warn_after": -1}, "warn_after must be a number of seconds"),
        ({"abort_after": "soon"}, "abort_after must be a number of seconds"),
        ({"warn_after": float("nan")}, "got nan"),
        (
            {"report": "/no/such/folder/faults.jsonl"},
            "report must name a file in a writable folder",
        ),
    ],
)
def test_bad_settings(given, said):
    with pytest.raises(meshcore.MeshError, match=said):
        meshcore.watch(**given)
