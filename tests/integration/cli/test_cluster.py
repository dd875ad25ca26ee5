"""The manual's recipe for Slurm, on a real cluster of two nodes."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from support.programs import ROOT, blocks, execute, python
from support.slurm import cluster
from support.watched import eventually, read_report

EXAMPLES, PAGE = ROOT / "examples", ROOT / "docs" / "cluster.md"


@pytest.mark.services
def test_a_job_that_hangs_saves_ends_with_75_and_goes_on_without_that_host(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "data").mkdir()
    for index in range(120):
        (work / "data" / f"{index:03}.txt").write_text(f"Sample {index} of the data. " * 20)
    for name in ("cluster.py", "cluster.sbatch"):
        shutil.copy(EXAMPLES / name, work)
    os.mkfifo(tmp_path / "never written")
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env |= {"MESHCORE_WARN_AFTER": 9, "MESHCORE_ABORT_AFTER": 10}

    def logs():
        return [path.read_text() for path in sorted(work.glob("slurm-*.out"))]

    with cluster(tmp_path) as prefix:
        # On node-b alone, reading this file hangs, as on a stale mount. Rank 3 needs it in step 13.
        stale = ["mount", "--bind", tmp_path / "never written", work / "data" / "051.txt"]
        execute([*prefix, "srun", "-w", "node-b", "-n", 1, *stale])
        submit = [*prefix, "sbatch", "--wait", "cluster.sbatch", "data"]
        execute(submit, env=env, cwd=work, code=75)
        eventually(lambda: not execute([*prefix, "squeue", "-h"]), 120, logs)
        second = execute([*prefix, "scontrol", "show", "job", 3])
    assert {"ExcNodeList=node-b", "NodeList=node-a", "ExitCode=0:0"} <= set(second.split()), logs()
    last = read_report(work / "faults.jsonl")[-1]
    assert [last[name] for name in ("kind", "ranks", "job", "step")] == ["aborted", [3], "2", 12]
    assert [torch.load(work / f"state-{rank}.pt")["step"] for rank in range(4)] == [12] * 4
    assert "WARNING aborted of ranks (3,) on ('node-b',)" in logs()[0]
    assert re.search(r"2 ranks start at step 12\n.*finished step 30", logs()[1], re.DOTALL)


def test_the_morning_after_needs_no_torch_and_prints_what_the_page_shows():
    output = python(f"""
import sys, meshcore.cli
meshcore.cli.main(["explain", {str(ROOT / "tests/formats/evidence-1/faults.jsonl")!r}])
assert "torch" not in sys.modules
""")
    assert output in PAGE.read_text()


def test_the_page_shows_the_examples_as_they_are():
    (recipe,) = blocks(PAGE, "bash")
    assert recipe in (EXAMPLES / "cluster.sbatch").read_text()
    lines = {line.strip() for line in (EXAMPLES / "cluster.py").read_text().splitlines()}
    shown = [line.strip() for block in blocks(PAGE, "python") for line in block.splitlines()]
    assert shown
    assert set(shown) <= lines
