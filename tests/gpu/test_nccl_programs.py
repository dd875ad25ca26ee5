"""The demo and the commands on NCCL, started as a user starts them."""

import json
import re
import sys

import pytest
import torch

from support.on_nccl import needs_cuda
from support.programs import ROOT, TORCHRUN, execute

pytestmark = needs_cuda
RANKS = min(torch.cuda.device_count(), 4)


def torchrun(ranks, *command, **how):
    return execute([*TORCHRUN, "--standalone", "--nproc-per-node", ranks, *command], **how)


def test_the_demo_has_the_same_losses_as_on_the_cpu(tmp_path):
    ranks, tp = (4, 2) if RANKS == 4 else (1, 1)

    def losses(backend, **env):
        arguments = "--steps", 21, "--tp", tp, "--checkpoint", tmp_path / backend
        output = torchrun(ranks, ROOT / "examples" / "train.py", *arguments, env=env, deadline=280)
        assert ranks == 1 or f"dp on {backend}, tp on {backend}" in output
        assert "saved a distributed checkpoint" in output
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    expected = losses("gloo", CUDA_VISIBLE_DEVICES="")
    assert expected[-1] < 0.8 * expected[0]
    assert losses("nccl") == pytest.approx(expected, abs=0.002)


def test_doctor_on_this_host():
    report = json.loads(execute([sys.executable, "-m", "meshcore", "doctor", "--json"]))
    nccl = next(backend for backend in report["backends"] if backend["name"] == "nccl")
    assert (report["problems"], nccl["available"], nccl["failure"]) == ([], True, None)
    assert len(report["devices"]["names"]) == torch.cuda.device_count()


@pytest.mark.skipif(RANKS < 2, reason="needs two cuda devices")
def test_doctor_on_an_allocation():
    output = torchrun(RANKS, "-m", "meshcore", "doctor")
    assert re.search(r"nccl +right +on cuda", output)
    assert "Nothing found that would stop a job." in output
