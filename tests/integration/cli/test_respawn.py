"""`meshcore run --respawn`. test_launchers.py runs it under each launcher."""

import contextlib
import os
import signal
import sys

import pytest

from meshcore._util.processes import plain_environments
from support.programs import execute, finish, started

RESPAWN = [sys.executable, "-m", "meshcore", "run", "--respawn"]

TRAPS = """
import os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"got it\\n"))
print(os.getpid(), flush=True)
time.sleep(600)
"""

#: Rank 1 does what its argument says. The others shrink, and admit that many replacements.
JOB = """
import os, signal, sys, time, meshcore
world, is_new = meshcore.init(timeout=60), "MESHCORE_JOIN" in os.environ
if os.environ["RANK"] == "1":
    exec(sys.argv[1])
for admitted in range(int(sys.argv[2]) + 1):
    while admitted and world.size == 1:
        time.sleep(0.05)
        world = world.grow()
    while not os.path.lexists(f"gone {admitted}"):
        time.sleep(0.01)
    assert sys.argv[3] != "fails"
    world = world.shrink(exclude=[1])
while sys.argv[3] == "awaits the kill" and os.path.exists("gone 0"):
    time.sleep(0.05)
time.sleep(1)
"""
LEAVE = "os.symlink(f'/proc/{os.getpid()}', f'gone {int(is_new)}'); "


@pytest.fixture
def script(tmp_path):
    def write(source):
        (tmp_path / "job.py").write_text(source)
        return tmp_path / "job.py"

    return write


@pytest.mark.parametrize(
    ("source", "code"),
    [("pass", 0), ("raise SystemExit(3)", 3), ("import os; os.kill(os.getpid(), 11)", -11)],
)
def test_a_script_that_was_in_no_job_is_not_started_again(script, source, code):
    output = execute([*RESPAWN, 2, script(f"print('ran', flush=True); {source}")], code=code)
    assert output == "ran\n"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_signals_reach_the_child_once(script, ending):
    with started([*RESPAWN, 2, script(TRAPS)]) as parent:
        assert int(parent.stdout.readline()) != parent.pid
        os.killpg(parent.pid, signal.SIGUSR1)
        assert parent.stdout.readline() == "got it\n"
        parent.send_signal(ending)
        assert finish(parent, code=-ending) == ""  # The pipe closes only when the child has ended.


def test_a_count_is_needed(script):
    assert "as in --respawn 3" in execute([*RESPAWN, script("")], code=2)


def job(size, path, *arguments):
    """The exit codes, and rank 1's output."""
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(started([*RESPAWN, 1, path, *arguments], env=env, cwd=path.parent))
            for env in plain_environments(size)
        ]
        outputs = [finish(rank, code=None, deadline=100) for rank in ranks]
    print(*outputs)
    return tuple(rank.returncode for rank in ranks), outputs[1]


@pytest.mark.slow
def test_after_the_last_replacement_the_exit_code_is_passed_on(script):
    action = f"{LEAVE}os._exit(5 + is_new)"
    codes, output = job(2, script(JOB), action, 1, "goes on")
    assert codes == (0, 6)
    assert output.count("exited with code 5. Starting replacement 1 of 1.") == 1


@pytest.mark.slow
def test_a_death_is_not_hidden_if_the_job_does_not_go_on(script):
    codes, output = job(2, script(JOB), f"{LEAVE}os.kill(os.getpid(), 9)", 0, "fails")
    assert codes == (1, -9)
    assert "replacement" not in output


@pytest.mark.slow
def test_a_frozen_child_is_killed_and_a_replacement_that_is_too_late_succeeds(script):
    action = f"{LEAVE}os.kill(os.getpid(), signal.SIGSTOP)"
    codes, output = job(3, script(JOB), action, 0, "awaits the kill")
    assert codes == (0, 0, 0)
    assert "The job has ended before this process could join it" in output
