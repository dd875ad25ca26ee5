"""`meshcore status`, on running jobs."""

import json
import os
import pty
import select
import signal
import socket
import subprocess
import sys
import termios
import time

import pytest
import torch.distributed as dist

from meshcore._util.processes import free_port
from meshcore.cli import main
from support.programs import finish, python, started
from support.watched import plain_job

pytestmark = pytest.mark.bridge


def query(job, capsys, wanted=lambda found: True):
    def ask():
        code = main(["status", "--json", job.address])
        if code == 2:  # The job has not started yet.
            return None
        found = json.loads(capsys.readouterr().out)
        return (code, found) if wanted(found) else None

    return job.until(ask)


def test_a_hang_is_shown_before_warn_after(capsys):
    with plain_job("hsdp", "stall", culprit=3, settings={"warn_after": 600}) as job:
        code, found = query(job, capsys, lambda found: "Only waiting: ranks 0-2" in str(found))
        assert (code, found["at_fault"], found["kind"]) == (1, [3], "absent")
        assert found["places"][0]["ranks"] == [3]
        assert {rank for place in found["places"] for rank in place["waits_for"]} >= {3}
        assert main(["status", f" tcp://{job.address}\n"]) == 1
        screen = capsys.readouterr().out
        assert screen.startswith("4 ranks on 1 host, after step 3.\n  rank 3: is at plain_job.py:")
        assert job.entries() == []


@pytest.mark.parametrize(
    ("name", "backend"), [("hsdp", "gloo"), pytest.param("ddp", "shm", marks=pytest.mark.shm)]
)
def test_a_rank_that_is_always_late_is_named_alone(name, backend, capsys):
    with plain_job(name, "straggler", culprit=2, backend=backend) as job:
        query(job, capsys, lambda found: found["stragglers"])
        time.sleep(2)  # More steps, so that start-up no longer affects the figures.
        code, found = query(job, capsys)
        assert (code, found["at_fault"]) == (0, [])
        assert [late["rank"] for late in found["stragglers"]] == [2]


@pytest.mark.slow
def test_an_even_job_names_nobody_until_a_rank_is_frozen(capsys, monkeypatch):
    with plain_job("ddp", "none", settings={"warn_after": 600}) as job:
        query(job, capsys)
        time.sleep(3)  # Enough steps for a straggler to be named, if there were one.
        code, found = query(job, capsys)
        assert (code, found["at_fault"], found["stragglers"]) == (0, [], [])
        job.signal(signal.SIGSTOP, [1])
        assert query(job, capsys)[1]["at_fault"] == [1]
        job.signal(signal.SIGSTOP, [0])
        monkeypatch.setenv("MASTER_PORT", job.address.partition(":")[2])
        assert main(["status"]) == 2
        assert "is frozen or cut off" in capsys.readouterr().err


def test_live_redraws_a_terminal_until_q_and_feeds_a_pipe_until_the_end(capsys):
    ours, theirs = pty.openpty()
    modes, drawn = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            drawn.extend(os.read(ours, 65536))
        return text in drawn

    with plain_job("ddp", "none", 2, settings={"warn_after": 600}) as job:
        query(job, capsys, lambda found: found["step"])
        command = [sys.executable, "-m", "meshcore", "status", "--live", job.address]
        terminal = {"stdin": theirs, "stdout": theirs, "env": {**os.environ, "TERM": "xterm"}}
        with started([*command, "--json"]) as piped, subprocess.Popen(command, **terminal) as live:
            try:
                assert json.loads(piped.stdout.readline())["size"] == 2
                job.until(lambda: shows(b"2 ranks on 1 host"))
                job.signal(signal.SIGSTOP, [1])
                job.until(lambda: shows(b"has stopped it"))
            finally:
                os.write(ours, b"q")
            assert live.wait(60) == 1
            job.signal(signal.SIGKILL)
            assert finish(piped, code=None).endswith("has ended since that answer.\n")
    assert shows(b"\x1b[?1049l")  # It has left the alternate screen.
    assert termios.tcgetattr(theirs) == modes
    os.close(ours)
    os.close(theirs)


def test_with_no_job_it_says_so_and_imports_no_torch(capsys):
    output = python(f"""
import sys, meshcore.cli
print(meshcore.cli.main(["status", "127.0.0.1:{free_port()}"]), "torch" in sys.modules)
""")
    assert "No job is at 127.0.0.1:" in output
    assert output.endswith("2 False\n")
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    keys = store.num_keys()
    assert main(["status", str(port)]) == 2
    assert "No watched job is at" in capsys.readouterr().err
    assert store.num_keys() == keys


def test_with_no_address_it_finds_the_users_job_on_this_host(monkeypatch):
    import psutil

    from meshcore import MeshError
    from meshcore.cli._addresses import default_address

    def rank_of_job(port):
        env = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return started(
            [sys.executable, "-c", "import time; print(flush=True); time.sleep(60)"], env=env
        )

    with rank_of_job(1234) as first, rank_of_job(4321) as second:
        assert first.stdout.readline() == second.stdout.readline() == "\n"
        processes = [psutil.Process(), psutil.Process(first.pid)]  # Other tests have jobs too.
        monkeypatch.setattr(psutil, "process_iter", lambda: processes)
        assert default_address() == ("127.0.0.1", 1234)
        processes.append(psutil.Process(second.pid))
        with pytest.raises(MeshError, match=r"Name one of: 127.0.0.1:1234, 127.0.0.1:4321"):
            default_address()
