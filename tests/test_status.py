"""`meshcore status`, on running jobs."""

import json
import signal
import socket
import sys
import time

import pytest
import torch.distributed as dist

from meshcore._util.processes import free_port
from meshcore.cli import main
from support.programs import python
from support.watched import plain_job

pytestmark = pytest.mark.bridge


def asked(job, capsys, wanted=lambda found: True):
    def ask():
        code, out = main(["status", "--json", job.address]), capsys.readouterr().out
        return code != 2 and wanted(found := json.loads(out)) and (code, found)

    return job.until(ask)


def test_a_hang_is_shown_before_it_is_warned_of(capsys):
    with plain_job("hsdp", "stall", culprit=3, settings={"warn_after": 600}) as job:
        code, found = asked(job, capsys, lambda found: "Only waiting: ranks 0-2" in str(found))
        assert (code, found["at_fault"], found["kind"]) == (1, [3], "absent")
        assert found["places"][0]["ranks"] == [3]
        assert {rank for place in found["places"] for rank in place["waits_for"]} >= {3}
        assert main(["status", f" tcp://{job.address}\n"]) == 1
        screen = capsys.readouterr().out
        assert screen.startswith("4 ranks on 1 host.\n  rank 3: is at plain_job.py:")
        assert job.entries() == []


@pytest.mark.parametrize(
    ("name", "backend"), [("hsdp", "gloo"), pytest.param("ddp", "shm", marks=pytest.mark.shm)]
)
def test_a_rank_that_is_always_late_is_named_alone(name, backend, capsys):
    with plain_job(name, "straggler", culprit=2, backend=backend) as job:
        asked(job, capsys, lambda found: found["stragglers"])
        time.sleep(2)
        code, found = asked(job, capsys)
        assert (code, found["at_fault"]) == (0, [])
        assert [late["rank"] for late in found["stragglers"]] == [2]


def test_an_even_job_names_nobody_until_a_rank_is_frozen(capsys, monkeypatch):
    with plain_job("ddp", "none", settings={"warn_after": 600}) as job:
        asked(job, capsys)
        time.sleep(3)
        code, found = asked(job, capsys)
        assert (code, found["at_fault"], found["stragglers"]) == (0, [], [])
        job.signal(signal.SIGSTOP, [1])
        assert asked(job, capsys)[1]["at_fault"] == [1]
        job.signal(signal.SIGSTOP, [0])
        monkeypatch.setenv("MASTER_PORT", job.address.partition(":")[2])
        assert main(["status"]) == 2
        assert "is frozen or cut off" in capsys.readouterr().err


def test_with_no_job_it_says_so_and_imports_no_torch(capsys):
    said = python(f"""
import sys, meshcore.cli
print(meshcore.cli.main(["status", "127.0.0.1:{free_port()}"]), "torch" in sys.modules)
""")
    assert "No job is at 127.0.0.1:" in said
    assert said.endswith("2 False\n")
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
    from support.programs import started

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
