"""What all commands share, and `meshcore bench`."""

import json
import sys
from xml.etree import ElementTree

import pytest
import torch

import meshcore
from meshcore.cli import bench, main
from meshcore.cli.bench.cases import Case
from support.programs import execute
from support.ranks import outcomes

pytestmark = pytest.mark.shm


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "COMMAND"),
        ("plan dp", "as NAME=SIZE, such as tp=8, got 'dp'"),
        ("plan dp=two", "got 'dp=two'"),
        ("plan ,", "got ','"),
        ("plan dp=0", "1 or more"),
        ("plan dp=-1 tp=2", "dp=-1 needs --world-size"),
        ("plan dp=-1 tp=3 --world-size 8", "a multiple of 3"),
        ("plan dp=2 dp=2", "repeats 'dp'"),
        ("plan dp=99999 tp=99999", "at most 2^24"),
        ("plan dp=2 --rank 2", "from 0 to 1"),
        ("plan dp=2 --ranks-per-host 0", "1 or more"),
        ("plan dp=2 --svg no/such/folder.svg", "cannot write"),
        ("plan dp=2 --svg plan.png", "ends in .svg"),
        ("plan dp=2 --colour", "unknown argument '--colour'"),
        ("doctor --timeout soon", "whole number"),
        ("bench --backend ncl", "'ncl' is unknown"),
        ("bench --op sum", "invalid choice"),
        ("bench --size big", "no size such as"),
        ("bench --plot bench.txt", ".svg, .png or .pdf"),
    ],
)
def test_bad_arguments_get_one_line(capsys, line, complaint):
    try:
        code = main(line.split())
    except SystemExit as ending:
        code = ending.code
    output = capsys.readouterr()
    assert (code, output.out, output.err.count("\n")) == (2, "", 1)
    assert complaint in output.err


@pytest.mark.parametrize("command", ["doctor", "plan", "bench", "check"])
def test_help_has_examples(command):
    output = execute([sys.executable, "-m", "meshcore", command, "--help"], env={"COLUMNS": 80})
    assert f"examples:\n  meshcore {command}" in output
    assert "--json" in output
    assert max(map(len, output.splitlines())) <= 80


def test_bench_starts_its_own_ranks(capsys, tmp_path):
    line = f"bench --op all --size 3K --rounds 1 -n 3 --json --plot {tmp_path}/bench.svg"
    assert main(line.split()) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    cases = [(row["operation"], row["backend"], row["wrong"]) for row in rows]
    assert cases == [(op, backend, 0) for op in bench.OPERATIONS for backend in ("shm", "gloo")]
    first = rows[0]
    assert first["algorithm_bandwidth"] == pytest.approx(3072 / first["microseconds"] / 1e3)
    assert first["bus_bandwidth"] == pytest.approx(first["algorithm_bandwidth"] * 4 / 3)
    labels = ElementTree.parse(tmp_path / "bench.svg").getroot().itertext()
    assert {"shm", "gloo", "all_reduce: latency"} <= set(labels)


def test_bench_under_a_launcher_reports_once_and_fails_on_wrong_results():
    def job(rank):
        def forgetful(self, t, src, **how):
            self.barrier()

        meshcore.Communicator.broadcast = forgetful
        return main(["bench", "--backend", "SHM", "--op", "broadcast", "--size", "1 KiB"])

    first, second = outcomes(2, job)
    assert (first.value, second.value, second.log) == (1, 1, "")
    assert first.log.splitlines()[1].split()[::7] == ["broadcast", "256"]


@pytest.mark.parametrize("operation", sorted(set(bench.OPERATIONS) - {"barrier"}))
def test_a_call_that_does_nothing_is_wrong(operation):
    rank = operation == "broadcast"
    assert Case.make(operation, 1024, rank, 2, torch.device("cpu")).count_wrong(lambda: None)
