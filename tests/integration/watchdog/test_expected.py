"""`expected_wait` in real jobs, and jobs in which no rank waits."""

import json
import os
import signal
import time

import pytest
import torch.distributed as dist

import meshcore
from meshcore.cli import main as command
from support.programs import python
from support.watched import (
    WARN_AFTER,
    begin,
    set_flag,
    summed,
    wait_for_flag,
    wait_for_report,
    watched,
)
from support.watched_suite import stall


@pytest.mark.slow
@pytest.mark.parametrize("side", ["the busy rank", "the waiting ranks"])
def test_it_is_neither_reported_nor_aborted_but_a_later_hang_is(side, capsys):
    def main(rank):
        begin()
        pair = dist.new_group([0, 1])

        def evaluate():
            with meshcore.expected_wait("an inner block", timeout=0):
                set_flag(f"inside {rank}")
            if rank == 0:
                for other in range(3):
                    wait_for_flag(f"inside {other}")
                meshcore.watch(warn_after=1.5, abort_after=1.5)
                set_flag("evaluating")
                wait_for_flag("evaluated")
            if rank < 2:
                summed(group=pair)
            summed()  # Rank 2 waits for rank 0 through rank 1 too.

        is_marked = (rank == 0) == (side == "the busy rank")
        (meshcore.expected_wait("evaluation")(evaluate) if is_marked else evaluate)()
        stall() if rank == 2 else summed()

    with watched(3, main, warn_after=30) as job:
        job.until(lambda: job.has_flag("evaluating"))
        time.sleep(4)
        assert command(["status", "--json", job.address]) == 0
        places = json.loads(capsys.readouterr().out)["places"]
        assert any("inside expected_wait('evaluation')" in place["activity"] for place in places)
        assert job.entries() == []
        job.set_flag("evaluated")
        assert job.exit_codes() == [75] * 3
        assert job.faults() == [("absent", [2]), ("aborted", [2])]


@pytest.mark.slow
def test_its_timeout_ends_the_excuse_even_for_a_block_from_before_the_start():
    def main(rank):
        began = time.time()
        with meshcore.expected_wait("loading", timeout=4 if rank else 0):
            begin()
            if rank:
                wait_for_report()
                assert time.time() - began > 4 + WARN_AFTER
            summed()

    with watched(2, main) as job:
        assert job.exit_codes() == [0, 0], job.log()
        assert job.faults()[0] == ("absent", [1])


def test_a_death_is_still_reported():
    def main(rank):
        begin()
        with meshcore.expected_wait("serving"):
            if rank:
                os.kill(os.getpid(), signal.SIGKILL)
            summed()

    with watched(2, main, warn_after=30) as job:
        job.verdict(then=0)
        assert job.faults() == [("died", [1])]


def test_an_unwatched_job_loads_nothing_for_it():
    python("""
import sys, threading, meshcore
with meshcore.expected_wait("evaluation", timeout=5), meshcore.expected_wait("saving"):
    assert threading.active_count() == 1
assert not [name for name in sys.modules if name == "torch" or "recorder" in name]
""")


@pytest.mark.slow
def test_a_job_whose_stacks_stand_still_gets_one_warning_and_is_not_ended():
    def main(rank):
        begin()
        with meshcore.expected_wait("idle"):
            set_flag(f"idle {rank}")
            wait_for_flag(f"idle {1 - rank}")
            meshcore.watch(warn_after=0.25, abort_after=0.25)
            time.sleep(3.5)
        set_flag(f"expected no more {rank}")
        stall()

    with watched(2, main, warn_after=30) as job:
        job.until(job.entries)
        assert job.has_flag("expected no more 0")
        entry = job.verdict(then=3)
        assert (entry["kind"], entry["ranks"], entry["hosts"]) == ("stalled", [], [])
        assert "ranks 0-1" in entry["message"]
        assert entry["message"].endswith("in stall.")
        assert job.ranks.exit_codes() == [None, None]
