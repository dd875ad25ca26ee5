"""`MESHCORE_WATCH=1` under the real programs that start a job's ranks."""

import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

from meshcore._util.processes import free_port
from support.programs import need, started
from support.watched import eventually, monitors_with, read_report

BIN = Path(sys.executable).parent
SCRIPT = Path(__file__).parents[1] / "support" / "launched_stall.py"
# Ray looks for an outside address, so it gets a network with only loopback.
ONLY_LOOPBACK = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]


def command(launcher, folder):
    port = free_port()
    if launcher == "accelerate":
        flags = ["--multi_gpu", "--num_processes", 2, "--main_process_port", port]
        return [BIN / "accelerate", "launch", *flags, SCRIPT, "with_accelerate"]
    if launcher == "deepspeed":
        flags = ["--num_gpus", 2, "--master_port", port]
        return [BIN / "deepspeed", *flags, SCRIPT, "with_deepspeed"]
    if launcher == "lightning":
        return [sys.executable, "-m", "meshcore", "run", SCRIPT, "with_lightning"]
    need("unshare", "ip", root=True)
    return [*ONLY_LOOPBACK, sys.executable, SCRIPT, "with_ray", folder]


@pytest.mark.parametrize("launcher", ["accelerate", "deepspeed", "lightning", "ray"])
def test_a_stall_is_named(launcher, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with tempfile.TemporaryDirectory() as name:  # Ray's sockets need a short path.
        folder = Path(name)
        report, log = folder / "report", folder / "log"
        env = {"MESHCORE_WATCH": 1, "MESHCORE_WARN_AFTER": 5, "MESHCORE_REPORT": report}
        env |= {"PATH": f"{BIN}:{os.environ['PATH']}", "RAY_USAGE_STATS_ENABLED": 0}

        def stalls():
            assert process.poll() is None, log.read_text()
            return [entry for entry in read_report(report) if "next_batch" in entry["message"]]

        with (
            log.open("w") as output,
            started(command(launcher, folder), env=env, cwd=folder, output=output) as process,
        ):
            (entry,) = eventually(stalls, 200, log.read_text)
            assert (entry["kind"], entry["ranks"]) == ("absent", [1])
            assert re.search(r"launched_stall.py:\d+ in next_batch", entry["message"])
            eventually(lambda: "in next_batch" in log.read_text(), 20, log.read_text)
            assert len(monitors_with("MESHCORE_REPORT", report)) == 1
        eventually(lambda: not monitors_with("MESHCORE_REPORT", report), 10)
