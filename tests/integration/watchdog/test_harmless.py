"""Healthy programs give the same results, exit codes, output and files watched as unwatched."""

import contextlib
import gzip
import os
import re
import sys
from pathlib import Path

import pytest

from meshcore._util.processes import plain_environments
from support.programs import finish, need, started
from support.watched import eventually, monitors_with

pytestmark = pytest.mark.bridge

PROGRAMS = Path(__file__).parents[2] / "support" / "healthy_programs.py"


def observed(folder, words, prefix=(), **variables):
    folder.mkdir()
    command = [*prefix, sys.executable, PROGRAMS, folder, *words]
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(started(command, env={**env, **variables}, cwd=folder))
            for env in plain_environments(2)
        ]
        # Mask the times and process ids in the logs.
        output = [re.sub(r"\d+", "0", finish(rank, code=None)) for rank in ranks]
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    for name in (name for name in files if name.endswith(".gz")):
        files[name] = gzip.decompress(files[name])
    return [rank.returncode for rank in ranks], output, files


def compare(tmp_path, *words, prefix=(), fails=False):
    expected = observed(tmp_path / "plain", words, prefix)
    assert expected[0] == [int(fails)] * 2, expected[1]
    in_shared_memory = set(os.listdir("/dev/shm"))
    watch = {"MESHCORE_WATCH": 1, "MESHCORE_WARN_AFTER": 120, "MARK": tmp_path}
    codes, output, files = observed(tmp_path / "watched", words, prefix, **watch)
    if "raise" in words:  # That is a fault, so it gets a verdict.
        assert "meshcore: the job has failed" in output[0]
        output = [re.sub(r"meshcore: .*\n(  .*\n)*", "", text) for text in output]
    assert (codes, output, files) == expected
    eventually(lambda: not monitors_with("MARK", tmp_path), 10)
    assert not [name for name in set(os.listdir("/dev/shm")) - in_shared_memory if "mesh" in name]


@pytest.mark.slow
@pytest.mark.every_release
def test_training(tmp_path):
    compare(tmp_path, "destroy", "ddp", "fsdp_with_tp", "pipeline", "compiled", "fake_tensors")


@pytest.mark.slow
@pytest.mark.every_release
def test_forks_signals_threads_and_unusual_calls(tmp_path):
    programs = "forms_of_calls", "forks", "signal_handlers", "many_threads", "python_work"
    compare(tmp_path, "return", *programs)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["raise", "message", "at once"])
def test_exits(how, tmp_path):
    compare(tmp_path, how, fails=how != "at once")


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["mount -t tmpfs -o size=4k none /dev/shm; yes >/dev/shm/f", ""])
def test_with_shared_memory_full_or_missing(setup, tmp_path):
    need("unshare", root=True)
    setup = setup or "mount -t tmpfs -o ro none /dev/shm"
    script = f'({setup}) 2>/dev/null; exec "$@"'
    compare(tmp_path, "destroy", prefix=["unshare", "--mount", "sh", "-c", script, "sh"])
