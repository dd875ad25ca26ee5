"""`detect_launch` on the variables that each launcher sets."""

import pytest

from meshcore import LaunchError, detect_launch
from meshcore._launch.hostlist import first_host
from support.host_lists import HOST_LISTS


def env(text="", **more):
    return {**dict(pair.split("=", 1) for pair in text.split()), **more}


def renamed(variables, prefix):
    return {name.replace("OMPI_COMM_WORLD", prefix): value for name, value in variables.items()}


TORCHRUN = env(
    "RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 LOCAL_WORLD_SIZE=8 MASTER_ADDR=node-a MASTER_PORT=29600 "
    "TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True"
)
SRUN = env(
    "SLURM_JOB_ID=41 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NTASKS=64 "
    "SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[07-08] "
    "SLURM_JOB_NODELIST=gpu[01-08]"
)
SBATCH = env("SLURM_JOB_ID=41 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0")
OPEN_MPI = env(
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2"
)
HYDRA = env("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2")
PALS = env("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 MASTER_ADDR=x1 PALS_APID=7f")
BY_HAND = env("RANK=1 WORLD_SIZE=2 MASTER_ADDR=node-a MASTER_PORT=29500")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("none", 0, 1, 0, "127.0.0.1")),
        (TORCHRUN, ("torchrun", 9, 16, 1, "node-a")),
        (SRUN, ("slurm", 5, 8, 1, "gpu07")),
        (SRUN | env("MASTER_ADDR=head"), ("slurm", 5, 8, 1, "head")),
        (SRUN | env("PMI_RANK=5 PMI_SIZE=8"), ("slurm", 5, 8, 1, "gpu07")),
        (SRUN | env("RANK=5 WORLD_SIZE=8"), ("slurm", 5, 8, 1, "gpu07")),
        (SRUN | env("WORLD_SIZE=8"), ("slurm", 5, 8, 1, "gpu07")),
        (SRUN | BY_HAND | env("RANK=20 WORLD_SIZE=32"), ("env", 20, 32, None, "node-a")),
        (SRUN | TORCHRUN, ("torchrun", 9, 16, 1, "node-a")),
        (SRUN | OPEN_MPI, ("openmpi", 1, 2, 1, "127.0.0.1")),
        (SRUN | HYDRA, ("pmi", 1, 2, 1, "127.0.0.1")),
        (SRUN | TORCHRUN | {"MESHCORE_LAUNCHER": " Slurm\r"}, ("slurm", 5, 8, 1, "node-a")),
        (SBATCH, ("none", 0, 1, 0, "127.0.0.1")),
        (SBATCH | env("SLURM_STEP_ID=4294967290"), ("none", 0, 1, 0, "127.0.0.1")),
        (OPEN_MPI, ("openmpi", 1, 2, 1, "127.0.0.1")),
        (HYDRA, ("pmi", 1, 2, 1, "127.0.0.1")),
        (PALS | env("WORLD_SIZE=4"), ("pals", 3, 4, 1, "x1")),
        (PALS | env("PMI_RANK=3 PMI_SIZE=4"), ("pals", 3, 4, 1, "x1")),
        (
            env(RANK=" 1", WORLD_SIZE="2\r", MASTER_ADDR="a\r", MASTER_PORT="1", LOCAL_RANK=""),
            ("env", 1, 2, None, "a"),
        ),
        (BY_HAND | env("MASTER_ADDR=[::1]"), ("env", 1, 2, None, "::1")),
        (BY_HAND | env("LOCAL_RANK=-1"), ("env", 1, 2, None, "node-a")),
        (env("RANK=-1 LOCAL_RANK=-1 WORLD_SIZE=-1"), ("none", 0, 1, 0, "127.0.0.1")),
        (renamed(OPEN_MPI, "MV2_COMM_WORLD"), ("mvapich", 1, 2, 1, "127.0.0.1")),
        (renamed(OPEN_MPI, "JSM_NAMESPACE"), ("jsrun", 1, 2, 1, "127.0.0.1")),
        (env("PMIX_RANK=1 WORLD_SIZE=2 MASTER_ADDR=x1"), ("pmix", 1, 2, None, "x1")),
        (SRUN | env("PMIX_RANK=5"), ("slurm", 5, 8, 1, "gpu07")),
    ],
)
def test_rank_size_and_master_address(variables, expected):
    found = detect_launch(variables)
    fields = (found.launcher, found.rank, found.world_size, found.local_rank, found.master_addr)
    assert fields == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (env("RANK=1"), "WORLD_SIZE is not set"),
        (env("WORLD_SIZE=2"), "RANK is not set"),
        (env("RANK=0 WORLD_SIZE=2"), "MASTER_ADDR is not set"),
        (env("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a"), "MASTER_PORT is not set"),
        (BY_HAND | env("RANK=2"), "RANK must be below WORLD_SIZE"),
        (BY_HAND | env("RANK=one"), "RANK must be a whole number"),
        (BY_HAND | env("WORLD_SIZE=0"), "WORLD_SIZE must be a whole number, 1 or more"),
        (BY_HAND | env("MASTER_PORT=70000"), "MASTER_PORT must be from 1 to 65535"),
        (BY_HAND | env("MASTER_ADDR=a:80"), "The port goes in MASTER_PORT"),
        (OPEN_MPI | env("OMPI_COMM_WORLD_SIZE=4"), "MASTER_ADDR is not set.*torch-meshcore-mpi"),
        (OPEN_MPI | env("RANK=0 WORLD_SIZE=1"), "Unset RANK, or choose with MESHCORE_LAUNCHER"),
        (PALS, "WORLD_SIZE is not set"),
        (env("MESHCORE_LAUNCHER=slurn"), "must be one of .*'slurm'"),
        (env("MESHCORE_LAUNCHER=slurm"), "SLURM_NTASKS is not set"),
    ],
)
def test_incomplete_or_inconsistent_variables_raise(variables, message):
    with pytest.raises(LaunchError, match=message):
        detect_launch(variables)


def test_launches_with_different_local_sizes_differ():
    assert detect_launch(TORCHRUN) == detect_launch(TORCHRUN)
    assert detect_launch(TORCHRUN) != detect_launch(TORCHRUN | env("LOCAL_WORLD_SIZE=4"))


def test_an_allocation_without_srun_warns(caplog):
    detect_launch(SBATCH | env("MESHCORE_LAUNCHER=none"))
    assert not caplog.text
    detect_launch(SBATCH)
    assert "Put srun before the command" in caplog.text


def test_concurrent_jobs_and_steps_get_their_own_ports():
    steps = [
        SRUN | env(f"SLURM_JOB_ID={j} SLURM_STEP_ID={s}") for j in range(50) for s in range(20)
    ]
    ports = [detect_launch(step).master_port for step in steps]
    assert len(set(ports)) == len(steps)
    assert all(1024 < port < 29400 for port in ports)
    assert (
        detect_launch(SRUN | env("SLURM_PROCID=0")).master_port == detect_launch(SRUN).master_port
    )
    jobs = [OPEN_MPI | env(f"PMIX_NAMESPACE=prterun-node-{pid}@1") for pid in (100, 101)]
    assert len({detect_launch(job).master_port for job in jobs}) == 2


def test_the_users_settings_take_precedence():
    found = detect_launch(SRUN | env("MASTER_PORT=1234 MESHCORE_JOB_ID=mine"))
    assert (found.master_port, found.job_id) == (1234, "mine")
    assert (detect_launch(SRUN).job_id, detect_launch(TORCHRUN).job_id) == ("41.0", None)


@pytest.mark.parametrize(("hosts", "first"), HOST_LISTS.items())
def test_host_lists(hosts, first):
    assert first_host(hosts) == first


@pytest.mark.parametrize("hosts", ["n[1-2", "n[a]", "n[]", "n[1,[2]]", ",", "n" * 10_000 + "["])
def test_malformed_host_lists(hosts):
    with pytest.raises(LaunchError, match="must be a host list"):
        first_host(hosts)


@pytest.mark.parametrize("name", ["PMIX_RANK", "JSM_NAMESPACE_RANK", "MV2_COMM_WORLD_RANK"])
def test_a_rank_with_no_size_is_not_a_world_of_one(name):
    with pytest.raises(LaunchError, match=r"_SIZE.* on every rank"):
        detect_launch({name: "1"})
