"""`meshcore run` compared with `python`, and under the real launchers."""

import contextlib
import re
import sys
import zipfile

import pytest

from meshcore._util.processes import free_port, plain_environments
from support.programs import MPICH, OPEN_MPI, TORCHRUN, execute, finish, need, started
from support.slurm import cluster
from support.watched import PLAIN_JOB, eventually, monitors_with, read_report

RUN = ["-m", "meshcore", "run"]

SCRIPT = """\
import atexit, multiprocessing, os, signal, sys

def square(x):
    return x * x

if __name__ == "__main__":
    print(sys.argv, sys.path[:2], __file__, __package__, __spec__ and __spec__.name)
    print("torch" in sys.modules, sys.modules["__main__"].square is square)
    atexit.register(lambda: print("at exit", square(3)))
    ending = sys.argv[1]
    if ending == "spawn":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.map(square, [2, 3]))
    sys.stdout.flush()
    if ending == "raise":
        raise FileNotFoundError("it is the script's")
    if ending == "interrupt":
        raise KeyboardInterrupt
    if ending == "exit":
        sys.exit(3)
    if ending == "message":
        sys.exit("a message")
"""


@pytest.mark.parametrize(
    "words",
    [
        ["tool/job.py", "spawn", "--report", "-m", "--", "--help", "a b", "--w"],
        ["tool/job.py", "raise"],
        ["tool/job.py", "interrupt"],
        ["tool/job.py", "exit"],
        ["tool/broken.py"],
        ["-m", "tool.job", "spawn", "--warn-after"],
        ["-mtool.job", "raise"],
        ["-m", "tool.absent"],
        ["tool", "message"],
        ["tool.zip", "exit"],
    ],
    ids=lambda words: " ".join(words[:3]),
)
def test_it_runs_a_program_as_python_does(words, tmp_path):
    (tmp_path / "tool").mkdir()
    for name, source in (("job", SCRIPT), ("__main__", SCRIPT), ("broken", "def (")):
        (tmp_path / "tool" / f"{name}.py").write_text(source)
    with zipfile.ZipFile(tmp_path / "tool.zip", "w") as archive:
        archive.writestr("__main__.py", SCRIPT)

    def outcome(*before):
        with started([sys.executable, *before, *words], cwd=tmp_path) as process:
            return finish(process, code=None), process.returncode

    assert outcome(*RUN, "--warn-after=5", "--abort-after", " 9 ") == outcome()


@pytest.mark.slow
@pytest.mark.shm
def test_without_a_launcher_it_sets_no_rank_but_registers_the_plugins(tmp_path):
    """A script such as Lightning's starts its own ranks only if it finds none set."""
    (tmp_path / "job.py").write_text("""
import os, sys, torch.distributed as dist
print({"RANK", "LOCAL_RANK", "WORLD_SIZE"} & set(os.environ), sys.argv[1:], sys.flags.optimize)
dist.init_process_group("shm", store=dist.HashStore(), rank=0, world_size=1)
""")
    as_deepspeed = ["-O", "-u", "-m", "meshcore", "--local_rank=0", "run", tmp_path / "job.py", "a"]
    assert execute([sys.executable, *as_deepspeed]) == "set() ['--local_rank=0', 'a'] 1\n"


@pytest.mark.slow
def test_it_imports_no_standard_module_that_a_script_could_shadow():
    """A user's statistics.py or secrets.py works beside plain torch."""
    source = """
import os, sys, torch, torch.distributed as dist, torch.distributed.device_mesh
def loaded():
    return {name.partition(".")[0] for name in sys.modules} & sys.stdlib_module_names
before = loaded()
import meshcore
meshcore.watch()
meshcore.init_device_mesh("cpu", (2,)).comm().barrier()
print("new:", *sorted(name for name in loaded() - before if not name.startswith("_")))
"""
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", source]
        ranks = [stack.enter_context(started(command, env=env)) for env in plain_environments(2)]
        for rank in ranks:  # msgspec, psutil and the shrink's secret need these.
            assert set(finish(rank).split()) <= {"new:", "decimal", "hmac", "resource"}


def watched_under(launcher, folder, *job, flags=(), python=(sys.executable,)):
    report = folder / "faults.jsonl"
    command = [*launcher, *python, *RUN, "--warn-after", 2, "--report", report, *flags]
    with started([*command, PLAIN_JOB, *job], env={"MARK": folder}) as process:
        output = finish(process, code=None)
    eventually(lambda: not monitors_with("MARK", folder))  # It may outlive the launcher.
    return [(e["kind"], e["ranks"]) for e in read_report(report)], output, process.returncode


@pytest.mark.bridge
def test_the_monitor_outlives_torchruns_sigterm(tmp_path):
    launcher = [
        *TORCHRUN,
        "--standalone",
        "--nproc-per-node",
        3,
        "--local-ranks-filter=0",
        "--tee=3",
    ]
    launcher.append(f"--log-dir={tmp_path}")
    # A death is reported at once. The long warn_after allows for slow starts on a busy machine.
    no_warnings = {"flags": ["--warn-after", 60], "python": ()}
    faults, _, code = watched_under(launcher, tmp_path, "ddp", "kill", "--culprit=2", **no_warnings)
    assert (faults, code) == ([("died", [2])], 1)
    (log,) = tmp_path.glob("*/*/0/stderr.log")
    assert log.read_text().count("meshcore: the job has failed") == 1


@pytest.mark.slow
def test_torchrun_restarts_a_job_that_was_ended_and_it_is_watched_again(tmp_path):
    script = tmp_path / "job.py"
    script.write_text("""
import os, time, torch.distributed as dist
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
if rank == int(attempt):
    time.sleep(600)
dist.barrier()
""")
    launcher = [*TORCHRUN, "--standalone", "--nproc-per-node", 2, "--max-restarts", 2]
    report = tmp_path / "report"
    execute([*launcher, *RUN, "--abort-after=2", "--report", report, script])
    found = [(entry["kind"], entry["ranks"], entry["attempt"]) for entry in read_report(report)]
    assert found == [(kind, [n], n) for n in (0, 1) for kind in ("absent", "aborted")]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [OPEN_MPI, MPICH], ids=lambda words: words[0])
def test_under_mpirun(launcher, tmp_path):
    need(launcher[0])
    job, flags = ("ddp", "stall", "--culprit=1"), ["--abort-after", 3]
    faults, output, code = watched_under([*launcher, "-n", 2], tmp_path, *job, flags=flags)
    assert (faults, code) == ([("absent", [1]), ("aborted", [1])], 75), output


BY_ITS_OWN_VARIABLES = """
import os, time, torch.distributed as dist
names = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"
rank = int(next(os.environ[name] for name in names if name in os.environ))
dist.init_process_group("gloo", rank=rank, world_size=2)
if rank == 1:
    time.sleep(600)
dist.barrier()
"""


def watched_by_variable(launcher, folder, address="127.0.0.1"):
    """The launcher returns only once nothing holds the job's output open."""
    script = folder / "job.py"
    script.write_text(BY_ITS_OWN_VARIABLES)
    env = {"MESHCORE_WATCH": 1, "MESHCORE_WARN_AFTER": 2, "MESHCORE_ABORT_AFTER": 10}
    env |= {"MASTER_ADDR": address, "MASTER_PORT": free_port()}
    output = execute([*launcher, sys.executable, script], env=env, code=None)
    assert re.search(r"rank 1 .* has not made the call: it is at job.py:7", output), output
    assert "ending the job with exit code 75" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        [*TORCHRUN, "--standalone", "--nproc-per-node", 2, "--no-python"],
        [*OPEN_MPI, "-n", 2],
        [*MPICH, "-n", 2],
    ],
    ids=["torchrun", "Open MPI", "MPICH"],
)
def test_the_variable_alone_switches_it_on(launcher, tmp_path):
    need(launcher[0])
    watched_by_variable(launcher, tmp_path)


@pytest.mark.services
def test_under_srun_on_two_hosts(tmp_path):
    script = tmp_path / "variables.py"
    script.write_text("""
import os
print(*(os.environ[n] for n in "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR".split()))
""")
    with cluster(tmp_path) as prefix:
        srun = [*prefix, "srun", "-N", 2, "-n", 3]
        lines = sorted(execute([*srun, sys.executable, *RUN, script]).splitlines())
        assert lines == ["0 0 3 2 node-a", "1 1 3 2 node-a", "2 0 3 1 node-a"]
        watched_by_variable([*prefix, "srun", "-N", 2, "-n", 2], tmp_path, "node-a")
        killing = [*srun, "--kill-on-bad-exit"]
        no_warnings = {"flags": ["--warn-after", 60]}
        faults, output, _ = watched_under(
            killing, tmp_path, "ddp", "kill", "--culprit=2", **no_warnings
        )
        assert faults == [("died", [2])], output
        job, flags = ("trainer", "stall", "--culprit=2"), ["--abort-after", 15, "--warn-after", 12]
        faults, output, code = watched_under(srun, tmp_path, *job, flags=flags)
    assert (faults[-2:], code) == ([("absent", [2]), ("aborted", [2])], 75), output
    assert re.search(r"rank 2 \(node-b, pid \d+\) .* plain_job.py:\d+ in next_batch", output)
