"""A launcher from a plugin. It needs its own process, since plugins cannot be unregistered."""

from meshcore import Launch, Launcher, detect_launch
from support.plugins import register
from support.ranks import on_ranks

SRUN = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "5",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}


@on_ranks(1)
def test_a_plugin_adds_a_launcher(rank):
    class Flux(Launcher):
        name = "flux"

        def detect(self, env):
            return "FLUX_TASK_RANK" in env

        def read(self, env):
            rank = int(env["FLUX_TASK_RANK"])
            return Launch(launcher="flux", rank=rank, world_size=4, master_addr="f0", job_id="f1")

    register(launchers=[Flux()])
    found = detect_launch(SRUN | {"FLUX_TASK_RANK": "3"})
    assert (found.launcher, found.rank, found.master_addr) == ("flux", 3, "f0")
    assert detect_launch(SRUN).launcher == "slurm"
