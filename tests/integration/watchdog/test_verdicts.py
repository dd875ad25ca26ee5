"""The watchdog's verdicts on plain torch jobs on the CPU."""

import ctypes
import json
import os
import re
import signal
import socket
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import meshcore
from meshcore._diagnosis import call_log
from meshcore._torch.intercept import recording
from support.programs import unavailable
from support.watched import (
    KINDS,
    begin,
    eventually,
    plain_job,
    set_flag,
    summed,
    wait_for_flag,
    wait_for_report,
    watched,
)
from support.watched_suite import Watched, stall

pytestmark = pytest.mark.bridge


def fault_of(size, main, **settings):
    with watched(size, main, **settings) as job:
        entry = job.verdict(then=0.5)
        return entry["kind"], entry["ranks"], entry["message"]


@pytest.mark.slow
class TestGloo(Watched):
    backend, device_type = "gloo", "cpu"

    def env(self, size):
        return lambda rank: {}


@pytest.mark.parametrize(
    ("job", "fault", "culprit", "pattern"),
    [
        ("ddp", "stall", 3, r"ranks 0-2 have waited \d+ s in all_reduce \d+ on default_pg, at "
         r"plain_job.py:\d+ in train. The timeout is 1800 s.\n  rank 3 \(.*, pid \d+\) has not "
         r"made the call: it is at plain_job.py:\d+ in next_batch.$"),
        ("pipeline", "stall", 1, r"\n  rank 1 .* in next_batch.\n  Only waiting"),
        ("ddp", "kill", 0, r"rank 0 .* has died.* last call was barrier \d+ .*:\d+ in train"),
        ("pipeline", "crash", 2, r"ValueError: a bad sample, at plain_job.py:\d+ in next_batch"),
        ("ddp", "crash", 0, "ValueError: a bad sample"),
        ("ddp", "freeze", 2, r"rank 2 .* has stopped it, at plain_job.py:\d+ in next_batch"),
        ("ddp", "freeze", 0, r"rank 0 .* has stopped it, at plain_job.py:\d+ in next_batch"),
        ("ddp", "lock", 0, r"holds the GIL, at plain_job.py:\d+ in next_batch"),
        ("ddp", "skip backward", 1, r"rank 1 .* called barrier.*\n.*called all_reduce \d+ of 544"),
        ("hsdp", "skip backward", 1, "rank 1 .* called barrier"),
    ],
    ids=lambda value: str(value)[:13],
)  # fmt: skip
def test_a_fault_in_a_plain_job(job, fault, culprit, pattern):
    with plain_job(job, fault, culprit=culprit, settings={"warn_after": 4}) as running:
        entry = running.verdict()
        how = running.ranks.exit_codes(), running.log()
        assert (entry["kind"], entry["ranks"]) == (KINDS[fault], [culprit]), how
        assert re.search(pattern, entry["message"])
        assert entry["hosts"] == [socket.gethostname()]
        assert entry["message"] in running.log()
        if fault in ("kill", "crash"):
            assert set(running.exit_codes()) <= {1, -signal.SIGKILL}
        elif fault != "skip backward":
            assert running.ranks.exit_codes() == [None] * 4


def test_a_line_of_the_report_keeps_the_fields_of_format_1():
    def main(rank):
        begin()
        if rank:
            stall()
        else:
            summed()

    launcher = {"SLURM_JOB_ID": "4711", "TORCHELASTIC_RESTART_COUNT": "2", "SLURMD_NODENAME": "n1"}
    with watched(2, main, lambda rank: launcher) as job:
        job.verdict(then=0)
        line = json.loads(job.report.read_text())
        assert Path(line.pop("evidence")).parent.samefile(job.report.parent)
    (where,) = line.pop("where")
    assert where.pop("file").endswith("watched_suite.py")
    assert where == {"rank": 1, "line": stall.__code__.co_firstlineno + 1, "function": "stall"}
    assert datetime.fromisoformat(line.pop("time")).tzinfo
    assert line.pop("message").startswith("rank 0 has waited ")
    assert line.pop("seconds") >= 2
    expected = {"kind": "absent", "ranks": [1], "only_waiting": [0], "format": 1}
    expected |= {"step": 0, "job": "4711", "attempt": 2, "nodes": ["n1"]}
    assert line == {**expected, "hosts": [socket.gethostname()]}


@pytest.mark.slow
@pytest.mark.shm
@pytest.mark.parametrize("fault", ["stall", "kill", "skip backward"])
def test_shm_as_torchs_default_backend(fault):
    with plain_job("ddp", fault, culprit=1, backend="shm", settings={"warn_after": 4}) as job:
        job.verdict(then=0.5)
        assert job.faults() == [(KINDS[fault], [1])]


@pytest.mark.slow
def test_a_mesh_watches_if_the_environment_asks(backend):
    def main(rank):
        mesh = meshcore.init_device_mesh("cpu", (2, 2))
        if rank == 3:
            stall()
        mesh.comm(1).all_reduce(torch.ones(1))
        if rank == 0:
            meshcore.init_device_mesh("cpu", (4,))  # This waits in the store.
        mesh.comm(0).all_reduce(torch.ones(1))

    with watched(4, main) as job:
        entry = job.verdict(then=0.5)
        assert (entry["ranks"], entry["only_waiting"]) == ([3], [0, 1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("missing", [0, 2])
@pytest.mark.parametrize("start", [begin, meshcore.init])
def test_a_rank_that_never_arrives(missing, start):
    kind, ranks, message = fault_of(3, lambda rank: stall() if rank == missing else start())
    assert (kind, ranks) == ("absent", [missing])
    assert re.search(r"in init_process_group, at .*\n.* has not called init_process_group", message)


def test_a_rank_that_skips_new_group():
    def main(rank):
        begin()
        if rank != 2:
            dist.new_group([0, 1, 2])
        dist.barrier()

    kind, ranks, message = fault_of(3, main)
    assert (kind, ranks) == ("mismatch", [2])
    assert re.search(r"rank 2 .* barrier .*\n.* new_group, at \S+ in main", message)


@pytest.mark.slow
@pytest.mark.parametrize(("busy", "fault"), [([2], ("absent", [2])), ([1, 2], ("undecided", []))])
def test_a_key_that_is_never_set(busy, fault):
    def main(rank):
        begin()
        if rank in busy:
            stall()
        else:
            dist.distributed_c10d._get_default_store().wait(["data"])

    *found, message = fault_of(3, main)
    assert tuple(found) == fault
    assert "Store.wait for ['data']" in message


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
    assert (entry["kind"], entry["ranks"], entry["only_waiting"]) == ("deadlock", [0, 1, 2], [3])
    assert re.search(r"rank 0 .* recv from rank 1 .* waits for rank 1\.", entry["message"])


@pytest.mark.slow
def test_a_receive_from_any_rank_blames_the_rank_that_is_not_waiting(backend):
    def main(rank):
        meshcore.register_with_torch()
        begin(backend)
        if rank == 0:
            dist.recv(torch.ones(1))
        if rank == 2:
            dist.send(torch.ones(1), 0)
            stall()
        dist.recv(torch.ones(1), 0 if rank else None)

    with watched(3, main) as job:
        entry = job.verdict(then=0)
        assert (entry["ranks"], entry["only_waiting"]) == ([2], [0, 1])


def test_a_receive_from_one_rank_after_one_from_any():
    def main(rank):
        begin()
        if rank:
            dist.send(torch.ones(1), 0)
            stall()
        for source in (None, 1):
            dist.recv(torch.ones(1), source)

    assert fault_of(2, main)[:2] == ("absent", [1])


def test_a_repeated_wait_with_a_short_timeout_is_not_a_failure():
    def main(rank):
        begin()
        if rank == 1:
            wait_for_flag("timed out")
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if rank == 0:
            with pytest.raises(RuntimeError):
                work.wait(timedelta(seconds=0.1))
            time.sleep(0.6)  # The recorder's thread polls the call between the two waits.
            set_flag("timed out")
        work.wait()
        if rank:
            stall()
        else:
            summed()

    assert fault_of(2, main, warn_after=4)[:2] == ("absent", [1])


@pytest.mark.slow
def test_a_receive_that_was_posted_thousands_of_calls_ago():
    def main(rank):
        begin()
        work = None if rank else dist.irecv(torch.ones(1), 1)
        for _ in range(2100):
            dist.barrier()
        if rank:
            stall()
        else:
            work.wait()

    assert fault_of(2, main)[:2] == ("absent", [1])


def test_the_rank_whose_call_differs_is_named_whoever_gloo_aborts():
    def main(rank):
        begin()
        if rank == 0:
            dist.broadcast(torch.ones(1000), 0)
        else:
            dist.broadcast(torch.ones(10), 0)
        summed()

    kind, ranks, message = fault_of(3, main)
    assert (kind, ranks) == ("mismatch", [0])
    first, second = re.findall(r"broadcast 2 of ([\d,]+) x float32 .*:(\d+) in main", message)
    assert (first[0], second[0], int(second[1]) - int(first[1])) == ("1,000", "10", 2)


def test_replicas_that_differ_give_the_errors_ranks():
    def main(rank):
        begin()
        meshcore.check_replicas(torch.nn.ParameterList([torch.tensor(4.1 if rank == 2 else -0.9)]))

    kind, ranks, message = fault_of(3, main)
    assert (kind, ranks) == ("mismatch", [2])
    assert "ended with MismatchError: replicas differ" in message
    assert "The calls differ" not in message


def test_a_stray_call_that_returns_is_shown_at_its_line():
    def stray():
        dist.all_reduce(torch.ones(1), async_op=True)

    def main(rank):
        begin()
        if rank == 1:
            stray()
            stall()
        dist.barrier()

    kind, ranks, message = fault_of(3, main)
    assert (kind, ranks) == ("mismatch", [1])
    assert re.search(r"rank 1 .* called all_reduce 2 .* in stray", message)


def test_of_two_ranks_that_differ_neither_is_named():
    def main(rank):
        begin()
        if rank:
            dist.barrier()
        else:
            dist.broadcast(torch.ones(1), 1)

    kind, ranks, message = fault_of(2, main)
    assert (kind, ranks) == ("mismatch", [])
    assert re.search(r"called broadcast 2 .*\n.*called barrier 2 (.|\n)*does not show", message)
    assert not message.startswith("ranks 0-1")


@pytest.mark.slow
def test_a_call_that_torch_rejected_is_not_counted():
    def main(rank):
        begin()
        if rank == 0:
            with pytest.raises((RuntimeError, ValueError), match="root"):
                dist.group.WORLD.broadcast(torch.ones(1), 7)
            wait_for_report()
        summed()
        if rank:
            stall()
        else:
            summed()

    with watched(2, main) as job:
        job.until(lambda: len(job.faults()) == 3)
        assert job.faults() == [("absent", [0]), ("resolved", [0]), ("absent", [1])]


@pytest.mark.slow
@pytest.mark.parametrize("cleanup", [dist.barrier, stall, dist.destroy_process_group])
def test_an_exception_whose_cleanup_hangs_or_leaves(cleanup):
    def main(rank):
        begin()
        try:
            if rank == 1:
                raise KeyError("no label")
            summed()
        finally:
            cleanup()

    _, ranks, message = fault_of(2, main)
    assert ranks == [1]
    assert re.search(r"KeyError: 'no label', (raised )?at \S+ in main", message)


def test_a_connection_error_outside_a_call_blames_its_own_rank():
    def main(rank):
        begin()
        if rank == 1:
            raise ConnectionResetError("Connection reset by peer")
        summed()

    kind, ranks, message = fault_of(3, main)
    assert (kind, ranks) == ("ended", [1])
    assert "ended with ConnectionResetError" in message


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loaders_worker_that_is_stuck(method):
    def main(rank):
        from support.watched import StuckSamples

        torch.multiprocessing.current_process().daemon = False
        begin()
        if rank:
            list(DataLoader(StuckSamples(), num_workers=2, multiprocessing_context=method))
        for index in range(2):  # Spawned workers take seconds to start.
            wait_for_flag(f"sample {index}")
        summed()

    with watched(2, main, warn_after=3) as job:
        assert re.search(
            r"worker, which is at \S+ in \S*__getitem__", job.verdict(then=0)["message"]
        )
        assert (job.faults(), len(job.monitors())) == ([("absent", [1])], 1)


@pytest.mark.slow
def test_a_rank_that_cannot_be_read_is_still_named():
    def main(rank):
        os.environ["PATH"] = ""
        sys.executable = os.path.realpath(sys.executable)  # py-spy is not beside this one.
        begin()
        if rank:
            ctypes.PyDLL(None).sleep(600)
        else:
            summed()

    kind, ranks, message = fault_of(2, main, warn_after=3)
    assert (kind, ranks) == ("unresponsive", [1])
    assert "its stack could not be read: py-spy is not installed" in message


def test_the_out_of_memory_killer():
    root = Path("/sys/fs/cgroup")
    limited = (root / "memory" if (root / "memory").is_dir() else root) / f"meshcore-{os.getpid()}"
    try:
        limited.mkdir()
    except OSError as error:
        unavailable(f"cannot make a cgroup: {error}")

    def main(rank):
        begin()
        if rank:
            (limited / "cgroup.procs").write_text(str(os.getpid()))
            torch.ones(2**29)
        summed()

    try:
        limit = next(
            filter(Path.exists, [limited / "memory.max", limited / "memory.limit_in_bytes"])
        )
        limit.write_text("64M")
        for swap in limited.glob("memory.swap.max"):
            swap.write_text("0")
        kind, ranks, message = fault_of(2, main, warn_after=30)
    finally:
        limited.rmdir()
    assert (kind, ranks) == ("died", [1])
    assert "out-of-memory killer is the likely cause" in message


def test_a_call_that_all_have_made_and_that_does_not_end():
    class Stuck(meshcore.Transport):
        def send(self, t, dst, timeout):
            time.sleep(timeout)

        recv = send

        def close(self):
            pass

    class StuckBackend(meshcore.Backend):
        name, device_types = "stuck", ("cpu",)

        def connect(self, spec):
            return Stuck()

    def main(rank):
        from support.plugins import register

        register(StuckBackend())
        meshcore.init_device_mesh("cpu", (2,), backend="stuck").comm().all_reduce(torch.ones(1))

    kind, ranks, message = fault_of(2, main)
    assert (kind, ranks) == ("all present", [])
    assert f"Suspect the network, or a device, of {socket.gethostname()}" in message


def test_a_timeout_that_comes_before_the_warning():
    def main(rank):
        begin()
        group = dist.new_group(timeout=timedelta(seconds=2))
        if rank == 1:
            stall()
        summed(group=group)

    kind, ranks, message = fault_of(3, main, warn_after=60)
    assert (kind, ranks) == ("absent", [1])
    assert "gave up waiting in all_reduce 1" in message


@pytest.mark.slow
def test_a_timeout_that_the_script_catches_is_not_resolved():
    def main(rank):
        begin()
        group = dist.new_group(timeout=timedelta(seconds=4))
        if rank == 0:
            with pytest.raises(RuntimeError):
                summed(group=group)
            time.sleep(1)  # The monitor samples the rank while it is in no call.
            set_flag("caught")
        wait_for_flag("caught")
        summed()
        time.sleep(2)  # Time for a wrong "resolved".

    with watched(2, main) as job:
        assert (job.exit_codes(), job.faults()) == ([0, 0], [("absent", [1])])


@pytest.mark.slow
def test_an_error_and_the_watchdog_say_the_same(backend):
    def main(rank):
        comm = meshcore.init_device_mesh("cpu", (3,), timeout=20).comm()
        meshcore.init_device_mesh("cpu", (3,), timeout=20).set_timeout(4)
        if rank == 2:
            stall()
        else:
            comm.all_reduce(torch.ones(1))

    with watched(3, main) as job:
        job.until(lambda: job.ranks.exit_codes()[1] is not None)
        finding = job.verdict(then=0)["message"].splitlines()[1]
        assert finding in job.ranks.logs[1].read_text()


@pytest.mark.slow
def test_a_recurring_wait_is_reported_and_resolved_once():
    def main(rank):
        begin()
        meshcore.watch(warn_after=1)
        for _ in range(3):
            if rank == 0:
                time.sleep(3)
            summed()

    with watched(3, main, warn_after=30) as job:
        assert job.exit_codes() == [0] * 3
        assert job.faults() == [("absent", [0]), ("resolved", [0])]
        assert job.log().count("meshcore: ") == 2


@pytest.mark.slow
def test_a_wait_at_the_very_end_is_resolved():
    def main(rank):
        begin()
        if rank == 0:  # The monitor sets this word once it has announced the wait.
            eventually(lambda: recording.recorder.words[call_log.ATTENTION])
        summed()
        dist.destroy_process_group()

    with watched(3, main) as job:
        assert job.exit_codes() == [0] * 3
        assert job.faults() == [("absent", [0]), ("resolved", [0])]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "culprit"), [("stall", 1), ("lock", 1), ("freeze", 0)])
def test_abort_after_ends_every_rank(fault, culprit):
    settings = {"warn_after": 4, "abort_after": 5}
    with plain_job("ddp", fault, size=3, culprit=culprit, settings=settings) as job:
        expected = [75] * 3
        expected[culprit] = 75 if fault == "stall" else -signal.SIGKILL
        assert job.exit_codes() == expected
        assert job.faults() == [(KINDS[fault], [culprit]), ("aborted", [culprit])]
        assert job.log().count("ending the job with exit code 75") == 1


@pytest.mark.slow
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
                time.sleep(1)  # Otherwise a rank could connect to the old store.
        if rank == 1:
            stall()
        summed()

    kind, ranks, message = fault_of(2, main, warn_after=3)
    assert (kind, ranks) == ("absent", [1])
    assert "in all_reduce 2 on" in message
