"""Verdicts and stragglers from made-up records. For streams, these stand in for NCCL's."""

import json
import random
from dataclasses import replace
from datetime import datetime

import pytest

from meshcore._control.identity import Process, RankSet
from meshcore._diagnosis.job_verdict import judge_hang
from meshcore._diagnosis.job_wording import describe
from meshcore._diagnosis.status import Status
from meshcore._diagnosis.stragglers import Arrivals, ClockOffset, Series, find_stragglers
from meshcore._torch.flight_recorder import read_entry
from meshcore._watchdog import report
from meshcore._watchdog.observing.progress import TorchGroup, read_progress

GROUPS = {"a": (0, 1), "b": (1, 2), "all": (0, 1, 2)}


def on_stream(rank, *calls, groups=GROUPS, where="train.py:1 in main"):
    """A call is its group, its number or 0, its title, and whether the device has finished it."""
    entries = [
        read_entry(
            {
                "process_group": (group, group),
                "pg_id": 0,
                "profiling_name": f"nccl:{title}",
                "collective_seq_id": number,
                "is_p2p": not number,
                "input_sizes": [[8]],
                "input_dtypes": ["Float"],
                "time_created_ns": index,
                "retired": finished,
                "state": "scheduled",
            }
        )
        for index, (group, number, title, finished) in enumerate(calls)
    ]
    known = {
        name: TorchGroup(name, name, ranks, RankSet.of(ranks), 600, frozenset(["nccl"]))
        for name, ranks in groups.items()
    }
    progress = read_progress(entries, known)
    return Status(
        Process(rank, f"node-{rank // 8}", 7),
        groups=progress.groups,
        waits_in=progress.pending_on_device,
        last_call=progress.last_call,
        waited=40,
        where=where,
    )


def judged(*statuses):
    verdict = judge_hang(dict(enumerate(statuses)), 30)
    return verdict and (verdict.kind, verdict.ranks)


def test_a_call_that_is_queued_behind_another_has_not_been_made():
    first = on_stream(0, ("a", 1, "all_reduce", False))
    second = on_stream(1, ("b", 1, "all_reduce", False), ("a", 1, "all_reduce", False))
    assert judged(first, second, on_stream(2)) == ("absent", (2,))


def test_a_host_that_has_run_ahead_waits_in_its_oldest_call():
    calls = [("all", number, "all_reduce", number < 3) for number in range(1, 6)]
    statuses = dict(
        enumerate([on_stream(0, *calls), on_stream(1, *calls), on_stream(2, *calls[:2])])
    )
    said = describe(judge_hang(statuses, 30), statuses)
    assert said.startswith("ranks 0-1 have waited 40 s in all_reduce 3 on all. The timeout is 600")


def test_the_parts_of_a_finished_batch_are_no_wait():
    batch = [
        ("a", 0, "send 0->1", False),
        ("a", 0, "recv 0<-1", False),
        ("a", 0, "coalesced", True),
    ]
    assert not on_stream(0, *batch).is_waiting


def test_sends_on_a_stream():
    send = on_stream(1, ("b", 0, "send 0->1", False))
    assert judged(on_stream(0), send, on_stream(2)) == ("absent", (2,))
    back = on_stream(2, ("b", 0, "send 1->0", False))
    assert judged(on_stream(0), send, back) == ("deadlock", (1, 2))
    matching = on_stream(2, ("b", 0, "recv 1<-0", False))
    assert judged(on_stream(0), send, matching) == ("all present", ())


def test_all_present_is_said_only_when_the_last_has_waited_too():
    statuses = [on_stream(rank, ("all", 1, "all_reduce", False)) for rank in range(3)]
    assert judged(*statuses) == ("all present", ())
    assert judged(*statuses[:2], replace(statuses[2], waited=5)) is None
    assert judged(*statuses[:2], replace(statuses[2], waited=0.1, waits_in=None)) is None


def test_of_two_that_differ_the_one_on_another_line_is_named():
    pair = [on_stream(0, ("a", 1, "all_reduce", False)), on_stream(1, ("a", 1, "broadcast", False))]
    third = on_stream(2, ("b", 1, "all_reduce", False))
    assert judged(*pair, third) == ("mismatch", (0, 1))
    assert judged(pair[0], replace(pair[1], where="train.py:9 in main"), third) == (
        "mismatch",
        (1,),
    )


def test_a_verdict_for_4000_ranks_fits_a_screen_and_keeps_text_as_text():
    groups, call = {"all": range(4000)}, ("all", 1, "all_reduce", False)
    waiter = on_stream(0, call, groups=groups)
    statuses = {
        rank: replace(waiter, process=Process(rank, f"node-{rank // 8}", 7))
        if rank % 50
        else on_stream(rank, groups=groups, where=f"\x1b[2J\n.py:{rank} in load")
        for rank in range(4000)
    }
    verdict = judge_hang(statuses, 30)
    assert verdict.ranks == tuple(range(0, 4000, 50))
    said = describe(verdict, statuses)
    assert len(said.splitlines()) <= 10
    assert r"\x1b[2J\n.py:0 in load" in said


def test_a_line_of_the_report_keeps_the_fields_of_format_1(tmp_path):
    statuses = dict(enumerate([on_stream(0, ("a", 1, "barrier", False)), on_stream(1)]))
    report.write(report.Entry.of(judge_hang(statuses, 30), statuses), tmp_path / "report")
    line = json.loads((tmp_path / "report").read_text())
    assert datetime.fromisoformat(line.pop("time")).tzinfo
    assert line.pop("message").startswith("rank 0 has waited 40 s in barrier 1 on a.")
    expected = {"kind": "absent", "ranks": [1], "hosts": ["node-0"], "only_waiting": [0]}
    assert line == {**expected, "seconds": 40, "format": 1}


def arrivals(seed, delays, clocks=(0, 0, 0, 0), jitter=0.0):
    """A 2 x 2 job, which computes, meets in rows, and then meets in columns."""
    draw, now = random.Random(seed), [0.0] * 4
    series = [[Series(g, False, [], []) for g in (f"row{r // 2}", f"col{r % 2}")] for r in range(4)]
    for step in range(1, 41):
        now = [t + 0.2 + delays.get(r, 0) + draw.random() * jitter for r, t in enumerate(now)]
        for index, peer in enumerate((1, 2)):
            for rank in range(4):
                series[rank][index].numbers.append(step)
                series[rank][index].microseconds.append(int(1e6 * (now[rank] + clocks[rank])))
            now = [max(now[rank], now[rank ^ peer]) + 0.001 for rank in range(4)]
    return [
        Arrivals(
            Process(rank, "host", 7, f"host {rank}"), own, ClockOffset(int(1e6 * clocks[rank]), 900)
        )
        for rank, own in enumerate(series)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_stragglers(seed):
    clocks = [random.Random(seed + rank).uniform(-5, 5) for rank in range(4)]
    assert find_stragglers(arrivals(seed, {}, clocks, jitter=0.03)) == []
    found = find_stragglers(arrivals(seed, {3: 0.1, 0: 0.05}, clocks, jitter=0.01))
    assert [late.rank for late in found] == [3, 0]
    assert [late.seconds_per_step for late in found] == pytest.approx([0.1, 0.05], abs=0.01)
    assert found[0].step_seconds == pytest.approx(0.307, abs=0.01)


def test_a_poor_reading_of_a_clock_makes_no_straggler():
    even = arrivals(0, {})
    even[1] = replace(even[1], clock=ClockOffset(-80_000, 100_000))
    assert find_stragglers(even) == []
