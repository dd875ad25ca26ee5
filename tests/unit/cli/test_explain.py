"""`meshcore explain`, on stored reports and on evidence that real jobs cannot give on cue."""

import gzip
import json
import shutil
from dataclasses import asdict
from itertools import pairwise

import pytest

from meshcore import ReportEntry
from meshcore._watchdog import evidence_file
from meshcore._watchdog.evidence_file import Call, Channel, EvidenceFile, RankCalls, Stack
from meshcore.cli import main
from support.programs import ROOT

STORED = ROOT / "tests" / "formats" / "evidence-1"
RELEASED = ROOT / "tests" / "releases" / "61a5a1e" / "report.jsonl"


@pytest.fixture
def explain(capsys):
    def run(*arguments, code=0):
        assert main(["explain", *map(str, arguments)]) == code
        return capsys.readouterr()

    return run


@pytest.fixture
def stored(tmp_path):
    """A copy, so that the evidence is not where the report says."""
    return shutil.copytree(STORED, tmp_path / "copy") / "faults.jsonl"


def line(kind, ranks=(), hosts=(), minute=0, **fields):
    fields = {"message": f"{kind}.", "time": f"2026-01-01T00:{minute:02}:00+00:00", **fields}
    return json.dumps(asdict(ReportEntry(kind=kind, ranks=ranks, hosts=hosts, **fields))) + "\n"


def test_evidence_of_format_1_opens_whole(explain, stored):
    found = json.loads(explain(stored, "--json").out)
    assert [(f["kind"], f["step"]) for f in found["faults"]] == [("absent", 12), ("aborted", 12)]
    (group,) = found["evidence"]["groups"]
    assert (group["label"], group["first_difference"]) == ("default_pg", 18)
    last = [(column["ranks"], column["cells"][-1]["state"]) for column in group["columns"]]
    assert last == [([3], "not made"), ([0, 1, 2], "unfinished")]
    assert [stack["ranks"] for stack in found["evidence"]["stacks"]] == [[3], [3], [0, 1, 2]]
    for path in STORED.glob("*.gz"):
        again = evidence_file.encode(evidence_file.read(str(path)))
        assert json.loads(gzip.decompress(again)) == json.loads(gzip.decompress(path.read_bytes()))


def test_it_reads_the_first_releases_report(explain):
    assert "  rank 1 is busy.\n\nThe report names no evidence" in explain(RELEASED).out
    assert explain(RELEASED, "--hosts").out == "node-a\n"


def test_the_trace_has_a_row_for_each_rank_and_no_overlap(explain, stored, tmp_path):
    explain(stored, "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    rows = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    assert list(rows)[2:] == ["rank 2 (node-b)", "rank 3 (node-b), at fault"]
    last = []
    for row in rows.values():
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == row]
        assert all(0 <= a["ts"] <= a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))
        last.append(slices[-1]["name"])
    assert last == ["all_reduce 18, unfinished"] * 3 + ["at cluster.py:43 in next_batch"]
    before = stored.read_bytes()
    assert "would overwrite" in explain(stored, "--trace", stored, code=2).err
    assert stored.read_bytes() == before


def test_hosts_are_those_of_faults_that_were_not_resolved(explain, tmp_path):
    (report := tmp_path / "report").write_text(
        line("absent", [1], ["slow"], 1, job="1")
        + line("absent", [9], ["stuck.example.org"], 1, job="2", nodes=["stuck"])
        + line("absent", [2], ["slow-too"], 2, job="1")
        + line("resolved", [2], [], 3, job="1", seconds=150)
        + line("all present", [], ["waiting"], 4, job="1")
        + line("straggler", [3], ["straggling"], 5, job="1")
        + line("terminated", [3], ["busy"], 6, job="1")
        + line("died", [4], ["dead", "$(reboot)"], 7, job="1", attempt=1)
        + line("absent", [5], ["earlier-run"], 8)
        + line("absent", [5], ["later-run"], 30)
        + line("resolved", [5], [], 31, seconds=90)
    )
    assert explain(report, "--hosts").out == "dead,earlier-run,stuck\n"
    assert explain(report, "--hosts", "--job", " 2 ").out == "stuck\n"
    assert explain(report, "--hosts", "--job", "3").out == "\n"
    assert "Its jobs are '1', '2'." in explain(report, "--job", "3", code=2).err
    assert "Job 1, attempt 1:\nLine 8," in explain(report).out


def test_a_report_that_is_cut_off_anywhere_gives_its_whole_lines(explain, tmp_path):
    first, second = line("died", [1], ["a"]), line("died", [2], ["b"], message='{"kind": é')
    report = tmp_path / "report"
    for end in range(1, len(first) - 1, 7):
        for text in (second + first[:end], first[:end] + second, f"{first[:end]}\n{second}"):
            report.write_text(text)
            out, err = explain(report, "--hosts")
            assert (out, "cut off or damaged in line" in err) == ("b\n", True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_report_as_an_editor_saves_it(explain, tmp_path, encoding):
    text = line("died", [1], ["a"], message="\x1b[2J[bold]x") + "\n" + line("died", [2], ["b"])
    (report := tmp_path / "report").write_text(text, encoding, newline="\r\n")
    assert explain(report, "--hosts") == ("a,b\n", "")
    assert r"  \x1b[2J[bold]x" in explain(report).out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no report"),
        (b"epoch 1\nloss 0.3\n", "is not a report of the watchdog's"),
        (gzip.compress(b"{}", mtime=0), "is not a report of the watchdog's"),
        (line("died", format=2).encode(), "has format 2"),
    ],
)
def test_what_is_no_report_is_refused(explain, tmp_path, content, message):
    if content:
        (tmp_path / "report").write_bytes(content)
    assert message in explain(tmp_path / "report", code=2).err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing. Copy"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "it is damaged"),
        (lambda path: path.write_bytes(gzip.compress(b'{"format": 1}')), "it is damaged"),
        (lambda path: path.write_bytes(gzip.compress(b'{"format": 2}')), "needs a later release"),
    ],
)
def test_the_verdict_is_shown_without_its_evidence(explain, stored, damage, message):
    stored.write_text(stored.read_text().replace("/scratch/job/", f"{stored.parent}/gone/"))
    damage(max(stored.parent.glob("*.gz")))
    out, err = explain(stored)
    assert "has not made the call" in out
    assert message in err
    assert message in explain(stored, "--trace", stored.with_name("trace"), code=2).err
    assert "The first difference" in explain(stored, "--line", 1).out


def with_evidence(folder, operations, at_fault, function=lambda rank: "main"):
    """`operations` has each rank's calls on one group. Each rank is a part of its own."""
    size = len(operations)
    channels = {"all": Channel("[red]all", [(0, size, 1)])}
    parts = []
    for rank, names in enumerate(operations):
        calls = [
            Call("all", number, name, "", name, "train.py:1 in main", "finished", number, number)
            for number, name in enumerate(names, 1)
        ]
        own = RankCalls(rank, "node", 1, 0, {"all": len(calls)}, calls)
        stack = Stack([rank], "MainThread", True, False, (("train.py", 1, function(rank)),) * 99)
        parts.append(EvidenceFile(1, 100, size, channels, [own], [stack]))
    (folder / "evidence").write_bytes(evidence_file.encode(evidence_file.merge(parts)))
    (folder / "report").write_text(line("mismatch", at_fault, evidence=str(folder / "evidence")))
    return folder / "report"


def test_the_first_difference_may_be_a_call_that_has_returned(explain, tmp_path):
    usual = ["barrier", "all_reduce", "barrier", "barrier"]
    report = with_evidence(tmp_path, [usual, ["barrier", "broadcast", "barrier"], usual], [1])
    shown = explain(report).out
    assert "Last calls on [red]all. The first difference is call 2:" in shown
    assert [">", "2", "broadcast", "all_reduce"] in [text.split() for text in shown.splitlines()]


def test_thousands_of_ranks_stay_readable(explain, tmp_path):
    operations = [
        ["barrier", f"call {rank % 7}" if rank < 50 else "barrier"] for rank in range(2000)
    ]
    report = with_evidence(tmp_path, operations, [9], lambda rank: f"f{min(rank, 50)}")
    shown = explain(report).out
    assert len(shown.splitlines()) < 180
    assert "ranks 50-1999, MainThread" in shown
    assert shown.index("rank 9, MainThread") < shown.index("rank 0, MainThread")
    assert "rank 49, MainThread" in explain(report, "--all").out
