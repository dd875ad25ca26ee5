"""`on_fault`, and the abort that waits for it."""

import dataclasses
import json
import os
import signal
import time

import pytest
import torch

import meshcore
from support.watched import begin, set_flag, summed, wait_for_flag, wait_for_report, watched
from support.watched_suite import stall


def keeping(folder, rank):
    def on_fault(fault):
        with (folder / str(rank)).open("a") as file:
            print(json.dumps(dataclasses.asdict(fault)), file=file)

    return on_fault


def kept(folder, rank):
    return [json.loads(line) for line in (folder / str(rank)).read_text().splitlines()]


def test_every_rank_gets_every_line_and_an_exception_there_harms_nothing(tmp_path):
    def main(rank):
        def on_fault(fault):
            keeping(tmp_path, rank)(fault)
            raise SystemExit("no\x1b pager")

        meshcore.watch(on_fault=on_fault)
        begin()
        if rank == 1:
            wait_for_report()
        assert summed() == 2

    with watched(2, main) as job:
        assert job.exit_codes() == [0, 0]
        assert job.faults() == [("absent", [1]), ("resolved", [1])]
        assert kept(tmp_path, 0) == kept(tmp_path, 1) == job.entries()
        assert (
            job.log().count(r"on_fault has failed, which changes nothing: SystemExit: no\x1b") == 4
        )


@pytest.mark.bridge
def test_an_abort_waits_for_the_saves_and_no_optimizer_steps_meanwhile(tmp_path):
    def main(rank):
        weight = torch.zeros(1, requires_grad=True)
        optimizer, weight.grad = torch.optim.SGD([weight], lr=1), -torch.ones(1)

        def save(fault):
            if fault.kind == "aborted":
                set_flag(f"saving {rank}")
                time.sleep(1.5)  # Time for the wait to end, and for another step.
                torch.save((fault.step, weight.item()), tmp_path / str(rank))

        begin()
        for step in range(100):
            if step == 3:
                meshcore.watch(abort_after=2, on_fault=save)
            if (rank, step) == (1, 3):
                wait_for_flag("saving 0")
                wait_for_flag("saving 1")
            summed()
            optimizer.step()

    with watched(2, main, warn_after=30) as job:
        assert job.exit_codes() == [75, 75]
        assert job.faults() == [("absent", [1]), ("aborted", [1])]
        assert len({entry["evidence"] for entry in job.entries()}) == 1
    assert [torch.load(tmp_path / name) for name in "01"] == [(3, 3.0)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("monitor_dies", [False, True])
def test_a_callback_that_hangs_holds_an_abort_only_for_the_grace(monitor_dies):
    def main(rank):
        def hang(fault):
            set_flag(f"{fault.kind} {rank}")
            if fault.kind == "aborted":
                stall()

        begin()
        meshcore.watch(abort_after=2, on_fault=hang)
        stall() if rank else summed()

    with watched(2, main, warn_after=30, abort_grace=2) as job:
        job.until(lambda: job.has_flag("aborted 0") and job.has_flag("aborted 1"))
        for monitor in job.monitors() if monitor_dies else ():
            monitor.kill()
        assert job.exit_codes() == [75, 75]


@pytest.mark.slow
def test_a_callback_that_hangs_stops_neither_the_job_nor_later_calls():
    def main(rank):
        def on_fault(fault):
            set_flag(f"{fault.kind} {rank}")
            stall()

        meshcore.watch(on_fault=on_fault)
        begin()
        if rank == 1:
            wait_for_report()
        summed()
        wait_for_flag(f"resolved {rank}")

    with watched(2, main) as job:
        assert job.exit_codes() == [0, 0]


def test_a_rank_that_fails_for_a_peers_death_finishes_saving(tmp_path):
    def main(rank):
        def save(fault):
            time.sleep(3.5)  # Longer than an exit waits for a verdict.
            keeping(tmp_path, rank)(fault)

        meshcore.watch(on_fault=save)
        begin()
        if rank:
            os.kill(os.getpid(), signal.SIGKILL)
        summed()

    with watched(2, main, warn_after=30) as job:
        assert job.exit_codes() == [1, -signal.SIGKILL]
    assert [(line["kind"], line["ranks"]) for line in kept(tmp_path, 0)] == [("died", [1])]


@pytest.mark.slow
def test_a_shrink_reaches_every_survivor(tmp_path):
    def main(rank):
        meshcore.watch(on_fault=keeping(tmp_path, rank))
        world = meshcore.init()
        try:
            world.shrink(exclude=[2])
        except meshcore.LeftOutError:
            assert rank == 2

    with watched(3, main, warn_after=30) as job:
        assert job.exit_codes() == [0] * 3, job.log()
        assert job.faults() == [("shrunk", [])]
    assert [[line["kind"] for line in kept(tmp_path, rank)] for rank in (0, 1)] == [["shrunk"]] * 2
