"""The conformance kit catches faulty backends. Also tests of transports that the kit lacks."""

import importlib
import json
import re
import sys
import time

import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore.cli import main
from meshcore.testing import _runner, check_backend
from support.programs import ROOT, execute
from support.ranks import run


@pytest.fixture(autouse=True)
def _examples_importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "socket_backend")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "check", "message"),
    [
        ("wrongorder", "all_gather", "all_gather of torch.float32 .* from index 0 to 13"),
        ("droppedtail", "broadcast", r"float32 \(20011,\).* from index 16384 to 20010"),
        ("swappedmessages", "message order", "damaged or reordered a message"),
        ("flippedbit", "send", "1 of 7 elements are wrong, from index 6"),
        ("ignoredtimeout", "timeouts", "hung .* must raise TimeoutError"),
        ("swallowedtimeout", "timeouts", "returned without an error"),
        ("onlysums", "all_reduce", r"all_reduce \(avg\) of .* elements are wrong"),
        ("differentbits", "same bits", "must give all ranks the same bits"),
        ("scribblesoninput", "sendrecv", "changed its input"),
        ("emptybarrier", "barrier", "let rank . pass before rank . came"),
        ("leaks", "close and leaks", "leaked 3 open files"),
        ("crashes", "send", r"a process ended, with the codes \[7"),
        ("ignoredsendtimeout", "timeouts", "hung .* must raise TimeoutError"),
        ("ignoredgathertimeout", "timeouts", "hung .* must raise TimeoutError"),
        ("closedoesnotwake", "close unblocks", "hung .* must raise when close"),
        ("ignoresdeath", "dead peer", "returned without an error"),
        ("rootisalwaysfirst", "broadcast", "broadcast of .* elements are wrong"),
        ("wrongwhenverylarge", "send", r"float32 \(8388613,\).* from index 8388608"),
        ("moveslargehalvesbadly", "all_gather", r"bfloat16 \(1048585,\)"),
        ("rejectswhatitdeclares", "all_gather", "no int16"),
        ("wrongpart", "reduce_scatter", "on rank 1: reduce_scatter"),
        ("largeintegerslosearank", "all_reduce", r"int\d\d \(\d{6},\)"),
        ("mediumhalveslosetheirminimum", "all_reduce", r"\(min\) of torch.float16 \(20485,\)"),
        ("oddranksloseafactor", "all_reduce", r"With 3 rank.*\(prod\)"),
        ("sumsdoublesasfloats", "all_reduce", r"\(sum\) of torch.float64"),
        ("losesthelastbit", "all_reduce", r"\(sum\) of torch.float64"),
        ("numbersbeatnan", "all_reduce", r"\(max\).* should be nan"),
        ("nanwinsonlyfromthefirst", "all_reduce", r"\(min\).* should be nan"),
        ("clampsinfinity", "all_reduce", "should be -?inf"),
        ("comparesbytesunsigned", "all_reduce", r"\(min\) of torch.int8"),
        ("xorisor", "all_reduce", r"\(bxor\)"),
        ("onereceiveatatime", "receives from any rank", "timed out"),
        ("droppedtail", "tags", "the message with tag 1, out of order"),
        ("wrongorder", "uneven lists", "all_gather into an uneven list"),
        ("breakspremulsum", "PREMUL_SUM", "PREMUL_SUM"),
    ],
)
def test_a_faulty_transport_is_caught(monkeypatch, backend, check, message):
    monkeypatch.setattr(_runner, "_FAULT_HANG", 4)
    ranks = 3 if backend.startswith(("odd", "onereceive")) else 2
    (result,) = check_backend(backend, ranks, only=[check], plugins=["support.faulty"])
    assert result.status == "failed"
    assert re.search(message, result.failure, re.DOTALL), result.failure


def test_the_base_of_the_faulty_transports_passes():
    results = check_backend("correct", 2, only=["all_reduce"], plugins=["support.faulty"])
    assert [result.failure or result.status for result in results] == ["native"]


@pytest.mark.slow
def test_a_send_may_buffer_without_limit():
    (result,) = check_backend(
        "bufferswithoutlimit", 2, only=["timeouts"], plugins=["support.faulty"]
    )
    assert (result.failure or result.status) == "passed"


@pytest.mark.slow
def test_the_command(tmp_path, capsys):
    command = [sys.executable, "-m", "meshcore", "check", "gloo", "-n", 2, "--only", "reduce"]
    assert re.search(r"reduce +native +\d+ +\d+", execute(command, cwd=tmp_path))

    meshcore.register_plugin(importlib.import_module("support.faulty"))
    assert main(["check", "emptybarrier", "-n", "1", "--only", "barrier", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)  # The ranks lack a plugin that is not installed.
    assert (report["ok"], report["checks"][0]["status"]) == (False, "failed")
    assert main(["check", "glo"]) == 2
    assert "'glo' is unknown" in capsys.readouterr().err


def test_a_large_all_reduce_sends_about_twice_the_tensor():
    def main(rank):
        import acme_sockets

        sent, send = [], acme_sockets.SocketTransport.send
        acme_sockets.SocketTransport.send = lambda s, t, *a: (sent.append(t.nbytes), send(s, t, *a))
        meshcore.register_plugin(acme_sockets)
        t = torch.ones(2**18)
        meshcore.init_device_mesh("cpu", (5,), backend="sockets").comm().all_reduce(t)
        assert dist.get_backend() == "gloo"
        return sum(sent) / t.nbytes

    assert all(1.5 < share < 1.7 for share in run(5, main))


@pytest.mark.bridge
def test_a_plugins_name_in_init_process_group():
    def main(rank):
        import acme_sockets

        meshcore.register_plugin(acme_sockets)
        meshcore.register_with_torch()
        dist.init_process_group("sockets")
        t = torch.tensor([rank + 1.0])
        dist.all_reduce(t)
        pair = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(t, dist.ReduceOp.SUM, pair)
        dist.barrier()
        dist.destroy_process_group()
        assert "meshcore_mpi" in dist.Backend.backend_list
        return t.item()

    assert run(3, main) == [12, 6, 12]


def test_calls_that_nobody_awaits():
    def main(rank):
        import acme_sockets

        meshcore.register_plugin(acme_sockets)
        meshcore.init(backend="sockets")
        assert dist.get_backend() == "gloo"
        comm, t = meshcore.init_device_mesh("cpu", (2,)).comm(), torch.zeros(2**18)
        if rank == 0:
            for number in range(3):  # Closing must deliver them.
                comm.send(t + number, 1, async_op=True)
        else:
            time.sleep(0.5)
            assert [comm.recv(t, 0) or t[-1].item() for _ in range(3)] == [0, 1, 2]
        meshcore.shutdown()

        mesh = meshcore.init_device_mesh("cpu", (2,), backend="sockets")
        mesh.set_timeout(0.3)
        if rank == 0:
            mesh.comm().recv(t, 1, async_op=True)  # Its timeout would run from a wait.
            time.sleep(1)
        mesh.set_timeout(20)
        dist.barrier()
        if rank == 0:
            mesh.comm().recv(second := torch.zeros(1), 1)
            assert (t[-1].item(), second.item()) == (7, 8)
        else:
            mesh.comm().send(torch.full_like(t, 7), 0)
            mesh.comm().send(torch.tensor([8.0]), 0)

    run(2, main)
