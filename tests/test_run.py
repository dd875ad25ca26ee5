"""`meshcore run` beside `python`, and under the real launchers."""

import re
import sys
import zipfile

import pytest

from meshcore.cli import main
from support.programs import MPICH, OPEN_MPI, TORCHRUN, execute, finish, need, started
from support.slurm import cluster
from support.watched import PLAIN_JOB, read_report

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


@pytest.mark.shm
def test_alone_a_script_for_torchrun_is_one_rank_and_knows_the_plugins(tmp_path):
    (tmp_path / "job.py").write_text("""
import importlib.util, os
assert importlib.util.find_spec("torch")
os.environ["OMP_NUM_THREADS"] = "2"
import torch.distributed as dist, torch
dist.init_process_group("shm")
print(dist.get_world_size(), os.environ["LOCAL_RANK"], "local" in dist.Backend.backend_list)
""")
    env = {"LOCAL_RANK": -1}
    assert execute([sys.executable, *RUN, tmp_path / "job.py"], env=env) == "1 0 True\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "Name a script"),
        (["python", "train.py"], "no 'python' before it"),
        (["--warn-after", "soon", "train.py"], "--warn-after must be a number of seconds"),
        (["--report", "/no/such/faults.jsonl", "train.py"], "writable folder"),
    ],
)
def test_bad_arguments(words, said, capsys):
    assert main(["run", *words]) == 2
    assert said in capsys.readouterr().err


def watched_under(launcher, folder, *job, flags=(), python=(sys.executable,)):
    report = folder / "faults.jsonl"
    command = [*launcher, *python, *RUN, "--warn-after", 2, "--report", report, *flags]
    with started([*command, PLAIN_JOB, *job]) as process:
        output = finish(process, code=None)
    return [(e["kind"], e["ranks"]) for e in read_report(report)], output, process.returncode


@pytest.mark.bridge
def test_under_torchrun_the_verdict_comes_before_it_ends_the_job(tmp_path):
    launcher = [
        *TORCHRUN,
        "--standalone",
        "--nproc-per-node",
        3,
        "--local-ranks-filter=0",
        "--tee=3",
    ]
    launcher.append(f"--log-dir={tmp_path}")
    # A death needs no wait, and on a busy machine a rank may start seconds after the others.
    patient = {"flags": ["--warn-after", 60], "python": ()}
    faults, output, code = watched_under(
        launcher, tmp_path, "ddp", "kill", "--culprit=2", **patient
    )
    assert (faults, code) == ([("died", [2])], 1)
    assert output.count("meshcore: the job has failed") == 1


def test_torchrun_restarts_a_job_that_was_ended_and_it_is_watched_again(tmp_path):
    (script := tmp_path / "job.py").write_text("""
import os, time, torch.distributed as dist
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
time.sleep(600 * (rank == int(attempt)))
dist.barrier()
""")
    launcher = [*TORCHRUN, "--standalone", "--nproc-per-node", 2, "--max-restarts", 2]
    execute([*launcher, *RUN, "--abort-after=2", "--report", report := tmp_path / "report", script])
    assert [entry["ranks"] for entry in read_report(report)] == [[0], [1]]


@pytest.mark.parametrize("launcher", [OPEN_MPI, MPICH], ids=lambda words: words[0])
def test_under_mpirun(launcher, tmp_path):
    need(launcher[0])
    job, flags = ("ddp", "stall", "--culprit=1"), ["--abort-after", 3]
    faults, output, code = watched_under([*launcher, "-n", 2], tmp_path, *job, flags=flags)
    assert (faults, code) == ([("absent", [1])], 75), output


@pytest.mark.services
def test_under_srun_on_two_hosts(tmp_path):
    (script := tmp_path / "variables.py").write_text("""
import os
print(*(os.environ[n] for n in "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR".split()))
""")
    with cluster(tmp_path) as prefix:
        srun = [*prefix, "srun", "-N", 2, "-n", 3]
        lines = sorted(execute([*srun, sys.executable, *RUN, script]).splitlines())
        assert lines == ["0 0 3 2 node-a", "1 1 3 2 node-a", "2 0 3 1 node-a"]
        job, flags = ("trainer", "stall", "--culprit=2"), ["--abort-after", 15, "--warn-after", 12]
        faults, output, code = watched_under(srun, tmp_path, *job, flags=flags)
    assert (faults[-1], code) == (("absent", [2]), 75), output
    assert re.search(r"rank 2 \(node-b, pid \d+\) .* plain_job.py:\d+ in next_batch", output)
