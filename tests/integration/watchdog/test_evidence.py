"""The evidence and the metrics of real jobs, and files that cannot be written."""

import ctypes
import gzip
import json
import math
import os
import re
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from prometheus_client.parser import text_string_to_metric_families

import meshcore
from meshcore._torch.compat import RELEASE
from meshcore.cli import main as command
from support.programs import ROOT, execute, need
from support.watched import (
    begin,
    plain_job,
    set_flag,
    summed,
    wait_for_flag,
    wait_for_monitors,
    wait_for_report,
    watched,
)
from support.watched_suite import stall


def test_a_verdict_keeps_all_calls_and_stacks_and_no_values(capsys, tmp_path):
    def main(rank):
        begin()
        threading.Thread(target=stall, name="prefetch", daemon=True).start()
        token = os.environ["TOKEN"]
        try:
            raise KeyError(token)
        except KeyError:
            summed(5)
        stall() if rank == 2 else summed(7)

    with watched(3, main, lambda rank: {"TOKEN": "hunter2"}) as job:
        entry, evidence = job.verdict(then=0), job.evidence()
        assert b"hunter2" not in gzip.decompress(Path(entry["evidence"]).read_bytes())
        assert command(["explain", str(job.report), "--trace", str(tmp_path / "trace")]) == 0
        assert psutil.Process(evidence.ranks[2].pid).status() != psutil.STATUS_STOPPED
    last_calls = [(found.calls[-1].size, found.calls[-1].state) for found in evidence.ranks]
    assert last_calls == [("7 x float32", "unfinished")] * 2 + [("5 x float32", "finished")]
    plain = [(s.is_main, s.ranks) for s in evidence.stacks if not s.is_native]
    assert sorted(plain) == [(False, [0, 1, 2]), (True, [0, 1]), (True, [2])]
    (native,) = (stack for stack in evidence.stacks if stack.is_native and stack.is_main)
    assert native.ranks == [2]
    assert "nanosleep" in native.frames[0][2]
    shown = capsys.readouterr().out
    assert "The first difference is call 3" in shown
    assert [">", "3", "not", "made", "all_reduce"] in [w.split()[:5] for w in shown.splitlines()]
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert len({event["tid"] for event in events if event["ph"] == "X"}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("handler", [False, True])
def test_sigterm_to_a_job_that_hangs_leaves_a_verdict_and_evidence(handler):
    def main(rank):
        begin()
        if handler:  # It never runs while the rank is stuck in C.
            signal.signal(signal.SIGTERM, lambda *_: None)
        wait_for_monitors()
        set_flag(f"hanging {rank}")
        stall() if rank == 1 else summed()

    with watched(3, main, warn_after=600) as job:
        job.until(lambda: all(job.has_flag(f"hanging {rank}") for rank in range(3)))
        time.sleep(7)  # A wait counts as a hang from 5 s.
        job.signal(signal.SIGTERM)
        for monitor in job.monitors() if handler else ():  # As Slurm does.
            monitor.terminate()
        entry = job.verdict()
        assert (entry["kind"], entry["ranks"]) == ("terminated", [1])
        assert entry["where"][0]["function"] == "stall"
        stacks = job.evidence().stacks
    assert sorted(rank for stack in stacks for rank in stack.ranks) == [0, 1, 2]
    assert [stack.ranks for stack in stacks if stack.frames[0][2] == "stall"] == [[1]]


@pytest.mark.slow
def test_a_stopped_rank_stays_stopped_and_one_in_c_goes_on_after_its_native_stack_is_read():
    def main(rank):
        begin()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        if rank == 2:
            set_flag(f"slept with {ctypes.CDLL(None).sleep(6)} s left")
        summed()

    with watched(3, main) as job:
        job.until(job.entries)
        assert psutil.Process(job.ranks.processes[1].pid).status() == psutil.STATUS_STOPPED
        job.signal(signal.SIGCONT, [1])
        assert job.exit_codes() == [0] * 3
        assert job.has_flag("slept with 0 s left")


def samples_in(path):
    families = text_string_to_metric_families(path.read_text()) if path.exists() else ()
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_metrics_follow_a_hang_and_keep_only_counts_after_the_end(tmp_path):
    name, path = 'a "job"/1', tmp_path / "a__job__1.prom"
    settings = {"metrics": tmp_path / "{job}.prom", "job_id": name, "warn_after": 4}
    with plain_job("ddp", "stall", 2, culprit=1, settings=settings) as job:
        job.until(lambda: samples_in(path).get(("meshcore_faults_total", name, "absent")))
        found = samples_in(path)
        assert found["meshcore_steps_total", name, "1"] == job.entries()[0]["step"] == 3
        assert found["meshcore_waiting_ranks", name] == 1
        assert found["meshcore_last_call_age_seconds", name, "0"] >= 4
        assert found["meshcore_faults_total", name, "died"] == 0
        job.signal(signal.SIGKILL, [1])
        job.until(job.has_ended)
    found = samples_in(path)
    assert (
        found["meshcore_faults_total", name, "died"],
        found["meshcore_waiting_ranks", name],
    ) == (1, 0)
    assert not [key for key in found if "age" in key[0]]
    assert list(tmp_path.iterdir()) == [path]
    rules = (ROOT / "examples" / "alerts.yml").read_text()
    used, exported = re.findall(r"meshcore_\w+", rules), re.findall(r"TYPE (\w+)", path.read_text())
    assert len(set(used)) == 4
    assert set(used) <= set(exported)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no folder", "a full disk"])
def test_files_that_cannot_be_written_are_named_and_the_job_goes_on(fault, tmp_path):
    folder = tmp_path / "disk"

    def main(rank):
        os.environ.update(MESHCORE_REPORT=f"{folder}/report", MESHCORE_METRICS=f"{folder}/m.prom")
        meshcore.watch(on_fault=lambda fault: (tmp_path / fault.kind).touch())
        begin()
        while rank and not (tmp_path / "absent").exists():
            time.sleep(0.05)
        assert summed() == 2

    if fault == "a full disk":
        need("mount", root=True)
        folder.mkdir()
        execute(["mount", "-t", "tmpfs", "-o", "size=4k", "none", folder])
        (folder / "full").write_bytes(bytes(4096))
    try:
        with watched(2, main) as job:
            assert job.exit_codes() == [0, 0], job.log()
            log, left = job.log(), sorted(path.name for path in folder.glob("*"))
    finally:
        if folder.exists():
            execute(["umount", "--lazy", folder])
    assert "rank 1 (" in log
    assert "the report could not be written" in log
    assert log.count("the metrics could not be written") == 1
    if fault == "no folder":
        assert log.count("Name a file in a writable folder") == 1
    else:
        assert "the evidence could not be written (OSError: [Errno 28]" in log
        assert left == ["full", "report"]


@pytest.mark.slow
def test_paths_that_are_pipes_are_not_replaced_and_do_not_hold_an_abort(tmp_path):
    """Nobody reads this pipe, so opening it hangs, as on a stale mount."""
    os.mkfifo(pipe := tmp_path / "pipe")

    def main(rank):
        meshcore.watch(report=pipe, metrics=pipe)
        begin()
        stall() if rank else summed()

    with watched(2, main, abort_after=3) as job:
        assert job.exit_codes() == [75, 75]
        assert "the report could not be written (TimeoutError: the file system" in job.log()
        assert job.log().count("is not a regular file") == 1
    assert pipe.is_fifo()


def test_a_line_that_was_cut_off_does_not_spoil_the_next():
    def main(rank):
        if rank == 0:
            Path(os.environ["MESHCORE_REPORT"]).write_text('{"kind": "abs')
        begin()
        wait_for_report(lines=2) if rank else summed()
        wait_for_flag("never")

    with watched(2, main) as job:
        job.until(lambda: job.report.exists() and job.report.read_text().count("\n") == 2)
        assert json.loads(job.report.read_text().splitlines()[1])["kind"] == "absent"


@pytest.mark.bridge
@pytest.mark.skipif(RELEASE < (2, 14), reason="torch checks for NaN on Gloo from 2.14")
@pytest.mark.parametrize(("culprits", "named"), [([2], [2]), ([0, 1, 2], [])])
def test_under_torchs_nan_check_the_rank_whose_input_held_it_is_named(culprits, named):
    def main(rank):
        begin()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if rank == 0:  # A NaN that the script gets over is no fault.
            with pytest.raises(RuntimeError, match="NaN"):
                dist.all_reduce(torch.tensor([math.nan]))
        for step in range(6):
            batch = torch.full((2,), math.nan if rank in culprits and step == 4 else 1.0)
            model(batch).sum().backward()
            optimizer.step()

    with watched(3, main, lambda rank: {"TORCH_DIST_NAN_CHECK": "1"}, warn_after=30) as job:
        entry = job.verdict(then=0.5)
    assert (entry["kind"], entry["ranks"], entry["step"]) == ("nan", named, 4)
    line = main.__code__.co_firstlineno + 9
    assert re.search(rf"an input with NaN, after step 4, at \S+:{line} in main", entry["message"])
