"""The manual's recipes in the real frameworks, compared with the same jobs without meshcore."""

import re
from functools import partial

import pytest
import torch.distributed as dist

import meshcore
from support import framework_jobs as jobs
from support.programs import ROOT
from support.ranks import run

pytestmark = pytest.mark.shm

PAGE = (ROOT / "docs" / "frameworks.md").read_text()
TORCHTITAN, MESH, NATIVE_DEFAULT, SHM_DEFAULT = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
NATIVE = "gloo" if jobs.ON_CPU else "nccl"
BACKENDS = ["gloo", "shm"] if jobs.ON_CPU else ["nccl"]
TITAN_TP = "--parallelism.tensor_parallel_degree 2"
TITAN_HSDP = "--parallelism.data_parallel_replicate_degree 2"

#: The recipe, the job, its argument, and the number of ranks.
WITH_A_MESH = {
    "torchtitan, FSDP2 with TP": (TORCHTITAN, jobs.torchtitan_llama, TITAN_TP, 4),
    "torchtitan, HSDP": (TORCHTITAN, jobs.torchtitan_llama, TITAN_HSDP, 4),
    "accelerate, FSDP2": (MESH, jobs.accelerate_fsdp2, 1, 2),
    "accelerate, HSDP": (MESH, jobs.accelerate_fsdp2, 2, 4),
    "Trainer, FSDP2": (MESH, jobs.hugging_face_trainer, True, 2),
    "Fabric, FSDP2 with TP": (MESH, jobs.lightning_fabric, True, 4),
}


def compare_losses(size, job, recipe, evidence):
    """Run `job` without the recipe, and with it on each backend, and compare the losses.

    Return the result of `evidence()` on rank 0, for each backend.
    """

    def as_under_torchrun(rank):
        return {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": 0, "HF_HUB_OFFLINE": 1}

    def with_meshcore(backend, rank):
        recipe(backend)
        return job(), evidence()

    how, shown = {"env": as_under_torchrun, "deadline": 200}, {}
    expected = run(size, lambda rank: job(), **how)
    assert len(set(expected[0])) == jobs.STEPS
    for backend in BACKENDS:
        found = run(size, partial(with_meshcore, backend), **how)
        for (losses, _), plain in zip(found, expected, strict=True):
            assert losses == (plain if backend == NATIVE else pytest.approx(plain, rel=1e-5))
        shown[backend] = found[0][1]
    return shown


def torchs_groups():
    return set(dist.distributed_c10d._world.pg_names.values())


def busy_groups():
    """The backend and ranks of each of meshcore's groups that carried a call for every step."""
    groups = meshcore.init()._state.groups.all()
    assert torchs_groups() - {group.name for group in groups} <= {dist.group.WORLD.group_name}
    return {
        (group.backend.name, group.ranks)
        for group in groups
        if (group.connection.operations_issued() or group.collectives) >= jobs.STEPS
    }


@pytest.mark.parametrize("case", WITH_A_MESH)
def test_a_framework_that_makes_a_mesh(case, tmp_path):
    source, job, argument, size = WITH_A_MESH[case]

    def recipe(backend):
        meshcore.init_device_mesh = partial(meshcore.init_device_mesh, backend=backend)
        exec(source, {})

    members = {(0, 1)} if size == 2 else {(0, 1), (0, 2)}
    used_by_backend = compare_losses(size, partial(job, tmp_path, argument), recipe, busy_groups)
    for backend, used in used_by_backend.items():
        assert {name for name, _ in used} == {backend}
        assert {ranks for _, ranks in used} >= members


@pytest.mark.parametrize("job", [jobs.hugging_face_trainer, jobs.lightning_fabric])
def test_ddp_on_the_default_group(job, tmp_path):
    def recipe(backend):
        exec(SHM_DEFAULT if backend == "shm" else NATIVE_DEFAULT.replace("gloo", NATIVE), {})

    def evidence():
        assert len(torchs_groups()) == 1
        return busy_groups() if dist.get_backend() == NATIVE else dist.get_backend()

    shown = compare_losses(2, partial(job, tmp_path, False), recipe, evidence)
    assert shown.pop(NATIVE) == {(NATIVE, (0, 1))}
    assert shown == ({"shm": "shm"} if jobs.ON_CPU else {})
