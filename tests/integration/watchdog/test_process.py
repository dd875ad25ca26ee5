"""The watchdog and its process: signals, children, the monitor's death, and switching it off."""

import ctypes
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore._diagnosis.verdict import Kind
from meshcore._store.identity import RankSet
from meshcore._torch.intercept import recording
from meshcore._util.processes import free_port, plain_environments
from meshcore._watchdog.bus import Announcement, Bus, Known, Outcome
from support.programs import execute, python
from support.ranks import run
from support.watched import (
    begin,
    eventually,
    monitors_answer,
    monitors_with,
    read_report,
    summed,
    wait_for_flag,
    watched,
)
from support.watched_suite import stall

pytestmark = pytest.mark.bridge


def looping(prepare=lambda: None, step_seconds=0):
    def main(rank):
        begin()
        prepare()
        summed()
        print("ready", flush=True)
        while True:
            summed()
            if step_seconds:
                time.sleep(step_seconds)

    return main


def ready(job, size):
    job.until(lambda: job.log().count("ready") == size)


def handle_sigterm():
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))


@pytest.mark.parametrize("handler", [False, True])
def test_sigterm_to_a_healthy_job_blames_nobody(handler):
    with watched(3, looping(handle_sigterm) if handler else looping(), warn_after=30) as job:
        ready(job, 3)
        job.signal(signal.SIGTERM)
        assert job.exit_codes() == [7 if handler else -signal.SIGTERM] * 3
        job.until(lambda: not job.monitors())
        assert (job.entries(), job.log().count("meshcore: ")) == ([], 0)


def test_sigterm_to_one_rank_names_it():
    with watched(3, looping(), warn_after=30) as job:
        ready(job, 3)
        job.signal(signal.SIGTERM, [1])
        assert job.exit_codes() == [1, -signal.SIGTERM, 1]
        assert [ranks for _, ranks in job.faults()] == [[1]]


def test_it_installs_no_signal_handler_so_a_rank_holding_the_gil_dies_at_once():
    def caught():
        with open("/proc/self/status") as status:
            return next(line for line in status if line.startswith("SigCgt"))

    def main(rank):
        before = caught()
        begin()
        assert (caught(), signal.set_wakeup_fd(-1)) == (before, -1)
        print("ready", flush=True)
        ctypes.PyDLL(None).sleep(600)

    with watched(2, main, warn_after=30) as job:
        ready(job, 2)
        job.signal(signal.SIGTERM)
        assert job.exit_codes() == [-signal.SIGTERM] * 2


def test_the_monitor_is_no_child_and_a_childs_death_is_no_fault():
    def main(rank):
        begin()
        assert not psutil.Process().children()
        multiprocessing.current_process().daemon = False
        for _ in range(10):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            child.start()
            child.terminate()
            child.join()
        summed()

    with watched(2, main, warn_after=30) as job:
        assert (job.exit_codes(), job.log(), job.entries()) == ([0, 0], "", [])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_job_goes_on_when_its_monitor_is_killed_or_stopped(seed):
    number = signal.SIGSTOP if seed == 0 else signal.SIGKILL

    def main(rank):
        begin()
        for step in range(100):
            group = dist.new_group() if step % 10 == 0 else None
            assert summed(group=group) == 3
            time.sleep(0.02)

    with watched(3, main, warn_after=30) as job:
        monitor = job.until(job.monitors)[-1]
        if seed % 2:  # At a random moment of the job. Otherwise, while the monitor starts.
            time.sleep(random.Random(seed).random())
        for monitor in job.monitors():
            monitor.send_signal(number)
        assert job.exit_codes() == [0] * 3
        assert job.log().count("the watchdog's monitor has ended") <= 1
        assert job.log().count("\n") <= 1
        if number == signal.SIGSTOP:
            monitor.resume()
        job.until(lambda: not job.monitors())


@pytest.mark.slow
def test_time_suspended_does_not_count_as_waiting():
    def main(rank):
        begin()
        print("ready", flush=True)
        if rank == 1:
            wait_for_flag("resumed")
            time.sleep(0.5)  # Rank 0 is still waiting when the monitor next samples it.
        summed()

    with watched(2, main, warn_after=5, abort_after=5) as job:
        ready(job, 2)
        job.signal(signal.SIGSTOP)
        time.sleep(6)
        job.signal(signal.SIGCONT)
        job.set_flag("resumed")
        assert (job.exit_codes(), job.entries()) == ([0, 0], [])


def test_a_long_call_does_not_keep_later_calls_works_alive():
    def main(rank):
        begin()
        side = dist.new_group()
        work = None if rank else dist.barrier(side, async_op=True)
        for _ in range(200):
            summed()
        kept = len(recording.recorder.tracker.on_host)
        if rank == 0:
            work.wait()
        else:
            dist.barrier(side)
        return kept

    assert run(2, main) == [1, 0]


def test_a_monitors_death_gives_one_warning():
    with watched(3, looping(step_seconds=0.02), warn_after=30) as job:
        ready(job, 3)
        (monitor,) = job.monitors()
        assert not any("torch/lib" in mapped.path for mapped in monitor.memory_maps())
        monitor.kill()
        job.until(lambda: "monitor has ended" in job.log())
        time.sleep(1)  # Time for a second warning, or for a rank to fail.
        assert (job.log().count("meshcore: "), job.ranks.exit_codes()) == (1, [None] * 3)


def test_a_store_client_cannot_end_a_job_that_has_no_abort_after():
    def main(rank):
        if rank < 2:  # The monitor then listens to the store for the third.
            meshcore.watch()
        dist.init_process_group("gloo")
        print("ready", flush=True)
        stall()

    with watched(3, main, warn_after=30) as job:
        ready(job, 3)
        port = int(job.address.partition(":")[2])
        bus = Bus("127.0.0.1", port)
        job.until(bus.job_size)
        bus.subscribe()
        bus.post(Outcome("a stranger", Known((Kind.ABSENT, (1,))), abort=True))
        forged = meshcore.ReportEntry(kind="aborted", ranks=(1,), message="")
        bus.post(Announcement("a stranger", forged, RankSet.of([0, 1])))
        # The monitor handles messages in order, and an abort returns only once the ranks are gone.
        assert monitors_answer(port, size=2, seconds=60)
        bus.close()
        assert job.ranks.exit_codes() == [None] * 3


def test_a_finished_calls_tensors_are_freed():
    def main(rank):
        begin()
        for next_call in (dist.barrier, lambda: None):
            t = torch.ones(4)
            storage = weakref.ref(t.untyped_storage())
            dist.all_reduce(t, async_op=True).get_future().wait()
            del t
            next_call()
            eventually(lambda storage=storage: storage() is None, 10)

    run(2, main)


def test_a_mesh_starts_no_watchdog_unasked_and_stop_leaves_nothing():
    def state():
        names = [thread.name for thread in threading.enumerate() if "recorder" in thread.name]
        functions = dist.Work.wait, dist.TCPStore.get, dist.distributed_c10d.rendezvous
        return names, list(map(type, functions)), functions[-1], dict(os.environ)

    def main(rank):
        meshcore.init()
        before = state()
        assert before[0] == []
        watchdog = meshcore.watch()
        assert state()[0] == ["meshcore recorder"]
        summed()
        watchdog.stop()
        assert state() == before
        assert meshcore.watch(warn_after=0) is watchdog
        return state() == before and summed()

    assert run(2, main) == [2, 2]


def test_an_error_inside_it_does_not_reach_the_job():
    def main(rank):
        from meshcore._watchdog.recorder.lines import Lines

        begin()
        Lines.find = None
        assert summed() == summed() == 2

    with watched(2, main) as job:
        assert job.exit_codes() == [0, 0]
        assert job.log().count("the watchdog has failed") == 2


def test_a_healthy_job_sends_the_store_nothing_and_opens_no_port():
    with watched(2, looping(step_seconds=0.02), warn_after=30) as job:
        ready(job, 2)
        host, _, port = job.address.partition(":")
        store, (monitor,) = dist.TCPStore(host, int(port)), job.monitors()
        job.until(lambda: store.check(["meshcore/watchdog/2/move"]))
        keys = store.num_keys()
        time.sleep(2)  # The monitor samples the ranks several times meanwhile.
        assert store.num_keys() == keys
        assert [link.raddr.port for link in monitor.net_connections()] == [int(port)]


@pytest.mark.slow
def test_a_process_that_is_no_rank_starts_nothing():
    source = """
import os, sys, threading, torch
print(threading.active_count(), any("meshcore." in name for name in sys.modules))
print("meshcore._watchdog.recorder.registration" in sys.modules)
"""
    as_a_worker = plain_environments(2)[1]
    assert python(source, env=as_a_worker) == "1 False\nFalse\n"
    assert python(source, env={**as_a_worker, "MESHCORE_WATCH": " On "}) == "1 True\nFalse\n"
    message = python(source, env={"MESHCORE_WATCH": 1, "MESHCORE_WARN_AFTER": "soon"})
    assert message.startswith("meshcore: this process is not watched: MESHCORE_WARN_AFTER must be")


SPAWNS = """
import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp

def train(rank, fault):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    dist.barrier()
    if rank and fault == "raises":
        raise KeyError("no label")
    if not rank:
        dist.barrier()

if __name__ == "__main__":
    mp.start_processes(train, (sys.argv[2],), 2, start_method=sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(("fault", "message"), [("returns", "or ended"), ("raises", "KeyError")])
def test_ranks_that_the_script_starts(method, fault, message, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(SPAWNS)
    report = tmp_path / "report"
    env = {"MESHCORE_WATCH": 1, "MESHCORE_REPORT": report}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    execute([sys.executable, script, method, fault], env=env, code=1)
    (entry,) = read_report(report)
    assert (entry["kind"], entry["ranks"]) == ("ended", [1])
    assert message in entry["message"]
    eventually(lambda: not monitors_with("MESHCORE_REPORT", report), 10)


WRITES_A_FILE = """
import os, sys, time
with open(sys.argv[1], "wb", buffering=0) as data:
    assert data.fileno() == 2
    import torch.distributed as dist
    dist.init_process_group("gloo")
    data.write(b"AAAA")
    while dist.get_rank() == 1 and not os.path.exists(os.environ["MESHCORE_REPORT"]):
        time.sleep(0.05)
    dist.barrier()
"""


@pytest.mark.slow
def test_no_verdict_goes_into_a_file_that_has_the_number_of_standard_error(tmp_path):
    report, closed = tmp_path / "report", ["sh", "-c", 'exec "$@" 2>&-', "sh"]
    variables = {"MESHCORE_WATCH": "1", "MESHCORE_WARN_AFTER": "2", "MESHCORE_REPORT": str(report)}
    ranks = [
        subprocess.Popen(
            [*closed, sys.executable, "-c", WRITES_A_FILE, tmp_path / str(rank)],
            env=env | variables,
        )
        for rank, env in enumerate(plain_environments(2))
    ]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    assert read_report(report)
    assert [(tmp_path / name).read_bytes() for name in "01"] == [b"AAAA"] * 2


def test_another_user_cannot_register():
    if os.geteuid() != 0:
        pytest.skip("needs root")

    def intrude(name):
        os.setuid(65534)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
            link.settimeout(20)
            link.connect(name)
            assert link.recv(100) == b""

    with watched(2, looping(step_seconds=0.02), warn_after=30) as job:
        ready(job, 2)
        links = job.monitors()[0].net_connections("unix")
        name = "\0" + next(link.laddr for link in links if link.laddr)[1:]
        run(1, lambda rank: intrude(name) or os._exit(0))
