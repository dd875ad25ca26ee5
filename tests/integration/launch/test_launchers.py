"""The example training script under each real launcher, compared with a single process."""

import functools
import os
import pydoc_data.topics
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from meshcore._launch.hostlist import first_host
from meshcore._util.processes import free_port
from support import slurm
from support.host_lists import HOST_LISTS
from support.hosts import two_hosts
from support.programs import (
    MPICH,
    OPEN_MPI,
    ROOT,
    TORCHRUN,
    execute,
    finish,
    mpi4py_environment,
    need,
    started,
)

SCRIPT = ROOT / "examples" / "train.py"
STEPS = 6


@functools.cache
def weights_from_one_process():
    example = runpy.run_path(str(SCRIPT))
    text = example["read_text"](Path(pydoc_data.topics.__file__))
    torch.manual_seed(0)
    model = example["Transformer"]()
    optimizer = example["make_optimizer"](model)
    for step in range(STEPS):
        model(example["sample"](text, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def training(folder):
    return [SCRIPT, "--steps", STEPS, "--checkpoint", folder / "checkpoint"]


def assert_trained(output, folder, mesh, tp_on="shm"):
    assert f"DeviceMesh({mesh}, 'cpu')" in output
    assert f"tp on {tp_on}" in output
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first - 1
    expected = weights_from_one_process()
    found = {name: torch.zeros_like(weight) for name, weight in expected.items()}
    dcp.load(found, checkpoint_id=folder / "checkpoint", no_dist=True)
    torch.testing.assert_close(found, dict(expected), atol=1e-5, rtol=0)


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


pytestmark = [pytest.mark.shm, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


@pytest.mark.slow
@pytest.mark.bridge
def test_torchrun(tmp_path):
    command = [*TORCHRUN, "--standalone", "--nproc-per-node", 4, *training(tmp_path)]
    assert_trained(execute(command), tmp_path, "(dp=2, tp=2)")


@pytest.mark.slow
def test_torchrun_on_two_hosts(tmp_path):
    def node(host, number):
        place = ["--nnodes", 2, "--node-rank", number, "--master-addr", "node-a"]
        return started([*host.prefix, *TORCHRUN, *place, *training(tmp_path)])

    with two_hosts(tmp_path) as (a, b), node(a, 0) as first, node(b, 1) as second:
        assert_trained(finish(first) + finish(second), tmp_path, "(dp=1, tp=2)", "gloo")


@pytest.mark.slow
def test_torchrun_restarts_with_one_rank_late(tmp_path):
    (tmp_path / "job.py").write_text("""
import os, time, torch, meshcore
rank, restarted = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
if restarted and rank == 1:
    time.sleep(2)  # The fault under test: rank 0 sees only the first attempt's keys meanwhile.
comm, t = meshcore.init_device_mesh("cpu", (2,), timeout=60).comm(), torch.ones(1)
comm.all_reduce(t)
if not restarted:
    os._exit(1)
print(f"sum {t.item()}\\n", end="")
""")
    options = ["--master-port", free_port(), "--nproc-per-node", 2, "--max-restarts", 1]
    assert execute([*TORCHRUN, *options, tmp_path / "job.py"]).count("sum 2.0") == 2


@pytest.mark.slow
@pytest.mark.parametrize("mpiexec", [OPEN_MPI, MPICH], ids=["Open MPI", "MPICH"])
def test_mpiexec(tmp_path, mpiexec):
    need(mpiexec[0])
    output = execute([*mpiexec, "-n", 2, sys.executable, *training(tmp_path), "--tp", 1])
    assert_trained(output, tmp_path, "(dp=2, tp=1)")


REPORT = """import meshcore
found = meshcore.detect_launch()
print(f"{found.launcher} {found.rank}/{found.world_size} {found.master_addr}:{found.master_port}\\n", end="")"""  # noqa: E501


def one_master(output, launcher):
    """Check that both ranks report the same master address, and return it."""
    lines = sorted(re.findall(rf"^{launcher} (\d/\d) (\S+)$", output, re.MULTILINE))
    assert [place for place, _ in lines] == ["0/2", "1/2"], output
    (master,) = {master for _, master in lines}
    return master


@pytest.mark.parametrize(("mpiexec", "name"), [(OPEN_MPI, "openmpi"), (MPICH, "pmi")])
def test_each_mpi_job_derives_its_own_port(mpiexec, name):
    need(mpiexec[0])
    wrapped = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, REPORT]
    masters = {one_master(execute([*mpiexec, "-n", 2, *wrapped]), name) for _ in range(3)}
    assert len(masters) > 1


@pytest.mark.slow
def test_the_mpi_plugin_finds_the_master_on_two_hosts(tmp_path):
    need(OPEN_MPI[0])
    with two_hosts(tmp_path) as (a, b):
        remote_shell = tmp_path / "remote"
        remote_shell.write_text(f'#!/bin/sh\nshift\nexec {" ".join(b.prefix)} sh -c "$*"\n')
        remote_shell.chmod(0o755)
        spread = ["--host", "node-a,node-b", "--mca", "plm_rsh_agent", remote_shell]
        job = "; m = meshcore.init_device_mesh('cpu', (2,), backend='mpi'); m.comm().barrier()"
        output = execute(
            [*a.prefix, *OPEN_MPI, *spread, sys.executable, "-c", REPORT + job],
            env=mpi4py_environment(OPEN_MPI[0], tmp_path),
        )
    assert one_master(output, "openmpi").startswith("10.77.0.1:")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm.cluster(tmp_path_factory.mktemp("slurm")) as prefix:
        yield prefix


@pytest.mark.services
def test_the_example_batch_script_on_two_nodes(cluster, tmp_path):
    log, arguments = tmp_path / "job.log", training(tmp_path)[1:]
    submit = ["sbatch", "--wait", "-D", SCRIPT.parent, "-o", log, SCRIPT.parent / "slurm.sbatch"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    execute([*cluster, *submit, *arguments], env={"PATH": path}, code=None)
    output = log.read_text()
    assert output.count("Allocation: 4 ranks on 2 hosts") == 1, output
    assert "dp on gloo" in output
    assert_trained(output, tmp_path, "(dp=2, tp=2)")


@pytest.mark.services
def test_steps_of_a_batch_job(cluster, tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    report = f"{sys.executable} {tmp_path}/report.py"
    script = f"""
        {report}; echo ---
        srun -N2 -n2 {report}; echo ---
        srun -N2 -n2 --mpi=pmi2 {report}; echo ---
        srun -N1 -n2 -w node-b {report}
    """
    log = tmp_path / "job.log"
    execute(
        [*cluster, "sbatch", "--wait", "-N2", "--ntasks-per-node=2", "-o", log, "--wrap", script]
    )
    alone, *steps = log.read_text().split("---\n")
    assert "none 0/1" in alone
    assert "Put srun before the command" in alone
    masters = [one_master(step, "slurm").split(":") for step in steps]
    assert [address for address, _ in masters] == ["node-a", "node-a", "127.0.0.1"]
    assert len({port for _, port in masters}) == 3


@pytest.mark.services
def test_the_first_host_is_the_one_that_scontrol_gives(cluster):
    for hosts in HOST_LISTS:
        if "999999" not in hosts and "-ib" not in hosts:  # Older releases reject these two.
            expanded = execute([*cluster, "scontrol", "show", "hostnames", hosts]).split()
            assert expanded[0] == first_host(hosts)


SHRINKS = """
import contextlib, os, signal, sys, time, torch, meshcore
world = meshcore.init(timeout=60)
rank = world.rank if world.previous_ranks[world.rank] is not None else "new"
if rank != "new":
    comm = meshcore.init_device_mesh("cpu", (3,)).comm()
    if rank == 0:  # Die once the other ranks have returned from the constructor.
        for peer in (1, 2):
            comm.recv(torch.zeros(1), peer)
        os.kill(os.getpid(), signal.SIGKILL)
    with contextlib.suppress(meshcore.CommError):  # Rank 0 may die before the send returns.
        comm.send(torch.zeros(1), 0)
    world = world.shrink()
    time.sleep(2)  # Give the launcher time to kill the survivors, if it is going to.
    while world.size < int(sys.argv[1]):
        time.sleep(0.05)
        world = world.grow()
ranks = meshcore.init_device_mesh("cpu", (-1,)).comm().all_gather_object(rank)
sys.stdout.write(f"ranks: {ranks}\\n")
"""
RESPAWN = ["-m", "meshcore", "run", "--respawn", 1]
REPLACED, LEFT = "ranks: [1, 2, 'new']", "ranks: [1, 2]"


@pytest.fixture
def shrinks(tmp_path):
    (tmp_path / "shrinks.py").write_text(SHRINKS)
    return tmp_path / "shrinks.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    "launch",
    [
        [*TORCHRUN, "--standalone", "--nproc-per-node", 3],
        [*OPEN_MPI, "-n", 3, sys.executable],
        [*MPICH, "-n", 3, sys.executable],
    ],
    ids=["torchrun", "Open MPI", "MPICH"],
)
def test_respawn_replaces_a_rank_behind_the_launchers_back(launch, shrinks):
    need(launch[0])
    assert execute([*launch, *RESPAWN, shrinks, 3]).count(REPLACED) == 3


@pytest.mark.slow
def test_open_mpi_lets_survivors_continue(shrinks):
    need(OPEN_MPI[0])
    launch = [*OPEN_MPI, "--enable-recovery", "-n", 3]
    assert execute([*launch, sys.executable, shrinks, 2]).count(LEFT) == 2


@pytest.mark.services
def test_srun_lets_survivors_continue(cluster, shrinks):
    srun = ["srun", "-N2", "-n3", "--kill-on-bad-exit=0", "--wait=0", "--no-kill"]
    output = execute([*cluster, *srun, sys.executable, shrinks, 2], code=128 + 9)
    assert output.count(LEFT) == 2, output


@pytest.mark.services
def test_respawn_under_srun(cluster, shrinks):
    """The dead rank's node comes second in the new world, so the store moves."""
    srun = ["srun", "-N2", "-n3", "--distribution=cyclic", "--kill-on-bad-exit=1"]
    output = execute([*cluster, *srun, sys.executable, *RESPAWN, shrinks, 3])
    assert output.count(REPLACED) == 3, output
