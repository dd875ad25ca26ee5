"""Monitors on two hosts, which talk through the job's store."""

import os
import re
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore.cli import main as command
from support.hosts import two_hosts
from support.shrinking import kill
from support.watched import (
    begin,
    on_hosts,
    set_flag,
    summed,
    wait_for_flag,
    wait_for_monitors,
    wait_for_report,
)
from support.watched_suite import stall


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts"), own_name="real") as both:
        yield both


def job_with_fault(culprit, fault):
    def main(rank):
        begin()
        wait_for_monitors()
        if rank == culprit:
            fault()
        summed()

    return main


def crash():
    raise KeyError("no label")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "culprit", "kind"),
    [
        (stall, 3, "absent"),
        (stall, 0, "absent"),
        (crash, 2, "ended"),
        (crash, 0, "ended"),
        (kill, 3, "died"),
    ],
)
def test_one_verdict_for_the_whole_job(hosts, fault, culprit, kind):
    with on_hosts(hosts, job_with_fault(culprit, fault)) as job:
        entry = job.verdict(then=3)
        assert (entry["kind"], entry["ranks"]) == (kind, [culprit])
        assert entry["hosts"] == ["node-a" if culprit < 2 else "node-b"]
        assert entry["message"] in job.ranks.logs[0].read_text()
        assert [found.host for found in job.evidence().ranks] == ["node-a"] * 2 + ["node-b"] * 2


def test_a_finished_rank_is_named_after_its_monitor_has_exited(hosts):
    def main(rank):
        begin()
        wait_for_monitors()
        if rank < 2:
            wait_for_flag("one monitor is left")
            summed()

    with on_hosts(hosts, main, "aab") as job:
        job.until(lambda: job.ranks.exit_codes()[2] == 0 and len(job.monitors()) == 1)
        job.set_flag("one monitor is left")
        entry = job.verdict(then=0)
        assert (entry["kind"], entry["ranks"], entry["hosts"]) == ("ended", [2], ["node-b"])


def test_only_the_other_host_waits_and_the_wait_ends(hosts):
    def main(rank):
        begin()
        pair = dist.new_group([2, 3])
        if rank == 3:
            wait_for_report(lines=1)
        if rank >= 2:
            summed(group=pair)
        wait_for_report(lines=2)

    with on_hosts(hosts, main) as job:
        assert job.exit_codes() == [0] * 4
        assert job.faults() == [("absent", [3]), ("resolved", [3])]


@pytest.mark.slow
def test_another_monitor_judges_when_rank_zeros_is_gone(hosts):
    def main(rank):
        begin()
        wait_for_monitors()
        wait_for_flag("monitor killed")
        if rank == 3:
            stall()
        summed()

    with on_hosts(hosts, main) as job:
        job.until(lambda: job.has_flag("monitors answer"))
        processes_on(hosts[0], job.monitors())[0].kill()
        job.set_flag("monitor killed")
        assert job.until(job.faults) == [("absent", [3])]


@pytest.mark.slow
@pytest.mark.parametrize("missing", [0, 3])
def test_a_host_that_never_arrives(hosts, missing):
    pattern = "abbb" if missing == 0 else "aaab"
    with on_hosts(hosts, lambda rank: stall() if rank == missing else begin(), pattern) as job:
        entry = job.verdict(then=0)
        assert (entry["kind"], entry["ranks"]) == ("absent", [missing])


@pytest.mark.slow
@pytest.mark.parametrize("fault", [kill, lambda: os.kill(os.getpid(), signal.SIGSTOP)])
def test_a_fault_of_rank_zero_also_stops_the_store(hosts, fault):
    with on_hosts(hosts, job_with_fault(0, fault)) as job:
        job.until(lambda: len(job.entries()) == 2)
        assert [0] in [ranks for _, ranks in job.faults()]
        assert {tuple(ranks) for _, ranks in job.faults()} <= {(0,), ()}
        assert re.search("store does not answer", job.ranks.logs[2].read_text())
        assert [found.rank for found in job.evidence().ranks] == [0, 1, 2, 3]


def test_a_tie_across_hosts_names_nobody_after_a_second_survey(hosts):
    def main(rank):
        begin()
        wait_for_monitors()
        group = dist.new_group(timeout=timedelta(seconds=2))
        if rank == 0:
            dist.broadcast(torch.ones(1), 1, group)
        else:
            dist.barrier(group)

    with on_hosts(hosts, main, "ab", warn_after=60) as job:
        entry = job.verdict(then=0)
        assert (entry["kind"], entry["ranks"]) == ("mismatch", [])


def test_an_abort_ends_no_host_until_all_have_saved(hosts):
    def main(rank):
        def on_fault(fault):
            set_flag(f"{fault.kind} {rank}")
            if (fault.kind, rank) == ("aborted", 2):
                wait_for_flag("saved")

        meshcore.watch(on_fault=on_fault)
        job_with_fault(3, stall)(rank)

    with on_hosts(hosts, main, abort_after=4, abort_grace=600) as job:
        flags = [f"{kind} {rank}" for kind in ("absent", "aborted") for rank in range(4)]
        job.until(lambda: all(map(job.has_flag, flags)))
        time.sleep(1.5)  # Time for the first host to exit too early.
        assert job.ranks.exit_codes() == [None] * 4
        job.set_flag("saved")
        assert job.exit_codes() == [75] * 4
        assert job.faults() == [("absent", [3]), ("aborted", [3])]
        job.until(lambda: not job.monitors())


def processes_on(host, processes):
    network = os.readlink(f"/proc/{host.pid}/ns/net")
    return [p for p in processes if os.readlink(f"/proc/{p.pid}/ns/net") == network]


@pytest.mark.slow
def test_a_host_that_stops_answering_is_named_even_in_an_expected_wait(hosts, capsys):
    def main(rank):
        begin()
        wait_for_monitors()
        with meshcore.expected_wait("idle"):
            set_flag(f"idle {rank}")
            stall() if rank == 2 else summed()

    with on_hosts(hosts, main, "aab") as job:
        job.until(lambda: all(job.has_flag(f"idle {rank}") for rank in range(3)))
        job.signal(signal.SIGSTOP, [2])
        processes_on(hosts[1], job.monitors())[0].kill()
        entry = job.verdict(then=0)
        assert (entry["kind"], entry["ranks"], entry["hosts"]) == ("unresponsive", [2], ["node-b"])
        assert command(["explain", str(job.report)]) == 0
        assert "It lacks rank 2, which could not be asked." in capsys.readouterr().out


@pytest.mark.slow
def test_sigterm_takes_the_store_but_each_host_leaves_its_evidence(hosts):
    def main(rank):
        begin()
        wait_for_monitors()
        set_flag(f"hanging {rank}")
        stall() if rank == 2 else summed()

    with on_hosts(hosts, main, "aab", warn_after=600) as job:
        job.until(lambda: all(job.has_flag(f"hanging {rank}") for rank in range(3)))
        time.sleep(7)  # A wait counts as a hang from 5 s.
        for monitor in job.monitors():  # Slurm signals every process of the job.
            monitor.terminate()
        job.signal(signal.SIGTERM)
        job.until(job.has_ended)
        assert {kind for kind, _ in job.faults()} == {"terminated"}, job.log()
        innermost = {s.frames[0][2]: s.ranks for s in job.evidence().stacks if s.is_main}
        assert innermost["stall"] == [2]


@pytest.mark.slow
def test_a_straggler_on_another_host_gets_one_line_and_a_metric(hosts, tmp_path):
    def main(rank):
        begin()
        while True:
            time.sleep(0.1 if rank == 2 else 0.01)
            summed(100)

    with on_hosts(hosts, main, "aab", warn_after=2, metrics=tmp_path / "{host}.prom") as job:
        line = job.until(lambda: [e for e in job.entries() if e["kind"] == "straggler"])[0]
        assert (line["ranks"], line["hosts"]) == ([2], ["node-b"])
        assert re.search(r"rank 2 \(node-b\) costs \d+ ms of each", line["message"])
        job.until(lambda: 'kind="straggler"} 1.0' in (tmp_path / "node-a.prom").read_text())
        assert 'rank="2",rank_host="node-b"} 0.' in (tmp_path / "node-a.prom").read_text()
        time.sleep(2.5)  # Time for another search.
        assert job.faults().count(("straggler", [2])) == 1
        assert 'meshcore_steps_total{job_id="",rank="2"}' in (tmp_path / "node-b.prom").read_text()
