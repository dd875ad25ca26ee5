"""`meshcore doctor`, alone and under a launcher. test_launchers.py runs it under Slurm."""

import json
import socket
import sys
import time

import pytest
import torch

import meshcore
from meshcore.cli import main
from meshcore.cli.doctor import host, probe
from support.programs import execute
from support.ranks import outcomes

pytestmark = pytest.mark.shm


def doctor(*arguments, code, **env):
    command = [sys.executable, "-m", "meshcore", "doctor", *arguments]
    output = execute(command, code=code, env={"COLUMNS": 80, **env})
    assert "Traceback" not in output
    return json.loads(output) if arguments else output


def test_a_healthy_host():
    output = doctor(code=0, MESHCORE_TIMEOUT=77, HF_TOKEN="hush", MESHCORE_SECRET="hush")
    for expected in (torch.__version__, "127.0.0.1", "free of", "MESHCORE_TIMEOUT=77", "mpiexec"):
        assert expected in output
    assert "hush" not in output
    assert max(map(len, output.splitlines())) <= 80


@pytest.mark.slow
def test_settings_that_would_stop_a_job():
    report = doctor("--json", code=1, GLOO_SOCKET_IFNAME="ib9", MESHCORE_TIMEOUT="soon")
    timeout, interface = report["problems"]
    assert "MESHCORE_TIMEOUT must be a number" in timeout
    assert "'gloo' cannot connect: GLOO_SOCKET_IFNAME is 'ib9'" in interface
    assert report["variables"]["GLOO_SOCKET_IFNAME"] == "ib9"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("raise OSError('libcudnn.so.9 is missing')", "OSError: libcudnn.so.9 is missing"),
        ("import os; os.abort()", 'signal 6 ended the process, at File "'),
    ],
)
def test_a_broken_torch(tmp_path, source, expected):
    (tmp_path / "torch.py").write_text(source)
    report = doctor("--json", code=1, PYTHONPATH=tmp_path, RANK=1)
    assert report["problems"][0].startswith(f"Importing torch failed: {expected}")
    assert "WORLD_SIZE is not set" in report["problems"][1]
    assert "torch is broken" in doctor(code=1, PYTHONPATH=tmp_path)


@pytest.mark.slow
def test_broken_plugins(tmp_path):
    (tmp_path / "meshcore_gloo.py").write_text("print('noise'); raise ImportError('no libgloo')")
    report = execute(
        [sys.executable, "-m", "meshcore", "doctor"],
        env={"PYTHONPATH": tmp_path, "MESHCORE_SHM": 0, "COLUMNS": 200},
        code=1,
    )
    assert "(ImportError: no libgloo). Reinstall torch-meshcore-gloo" in report
    assert "No backend can connect several ranks on 'cpu'" in report
    (tmp_path / "meshcore_gloo.py").write_text("import os; os.abort()")
    (problem,) = doctor("--json", code=1, PYTHONPATH=tmp_path)["problems"]
    assert "Loading the plugins failed: signal 6" in problem
    assert "meshcore_gloo.py" in problem


def preflight(hosts, prepare=lambda rank, answers: None, *arguments, **how):
    """Run `doctor` on ranks with different host names. They probe in-process, to save time."""

    def job(rank):
        socket.gethostname = lambda: f"node-{hosts[rank]}"
        answers = {topic: answer() for topic, (_, answer) in probe.TOPICS.items()}
        prepare(rank, answers)
        host.probe.ask = lambda: (answers, None)
        return main(["doctor", "--json", *arguments])

    found = outcomes(len(hosts), job, **how)
    assert len({outcome.value for outcome in found}) == 1
    (printed,) = [outcome.log for outcome in found if '"ok"' in outcome.log]
    report = json.loads(printed[printed.index("{") :])
    assert found[0].value == (not report["ok"])
    return report


def test_slow_hosts_and_other_versions_are_warnings():
    def prepare(rank, answers):
        def slowed(function):
            def call(*arguments):
                time.sleep(0.2)
                return function(*arguments)

            return call

        if rank == 2:
            torch.mm = slowed(torch.mm)
            answers["torch"]["version"] = "2.12.0"
        if rank == 3:
            meshcore.Communicator.send = slowed(meshcore.Communicator.send)

    report = preflight("aabc", prepare)
    assert report["ok"]
    assert [host["ranks"] for host in report["allocation"]["hosts"]] == [[0, 1], [2], [3]]
    checks = [(c["backend"], c["over"], c["ok"]) for c in report["allocation"]["all_reduce"]]
    assert checks == [
        ("gloo", "all ranks", True),
        ("shm", "each host's ranks", True),
        ("two_level", "all ranks", True),
    ]
    warnings = "\n".join(report["warnings"])
    for expected in ("node-a, node-c; 2.12.0 on node-b", "node-b computes", "node-c sends"):
        assert expected in warnings


def test_a_wrong_sum_and_a_missing_plugin_are_problems():
    def prepare(rank, answers):
        right = meshcore.Communicator.all_reduce
        if rank == 1:
            meshcore.Communicator.all_reduce = lambda self, t: right(self, t) or t[-1].add_(1)

    report = preflight("ab", prepare, env=lambda rank: {"MESHCORE_SHM": 1 - rank})
    assert report["problems"] == [
        "The usable backends differ: gloo, local, shm, two_level on node-a; "
        "gloo, local, two_level on node-b.",
        "'gloo' failed on rank 1: it gave a wrong sum",
        "'two_level' failed on rank 1: it gave a wrong sum",
    ]


@pytest.mark.slow
def test_a_rank_that_never_starts():
    report = preflight("aaa", lambda rank, answers: None, "--timeout", "2", started=2)
    assert "rank 2 did not join" in report["problems"][0]
