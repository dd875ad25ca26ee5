"""Slurm's srun."""

import re
from collections.abc import Mapping
from dataclasses import replace

from meshcore._launch.launcher import (
    Launch,
    Launcher,
    read_integer,
    read_optional_integer,
    read_ranks,
)
from meshcore._launch.ports import port_for_step

# Larger ids mark the batch script, salloc's shell and other steps that srun did not start.
_LAST_ORDINARY_STEP = 0xFFFFFFF0


class Slurm(Launcher):
    name = "slurm"
    depth = 10

    def detect(self, env: Mapping[str, str]) -> bool:
        step = env.get("SLURM_STEP_ID", "")
        return "SLURM_PROCID" in env and step.isdigit() and int(step) <= _LAST_ORDINARY_STEP

    def read(self, env: Mapping[str, str]) -> Launch:
        from meshcore._launch.hostlist import first_host

        size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
        launch = read_ranks(self.name, env, "SLURM_PROCID", size, "SLURM_LOCALID", "")
        job, step = read_integer(env, "SLURM_JOB_ID"), read_integer(env, "SLURM_STEP_ID")
        hosts = env.get("SLURM_STEP_NODELIST")
        return replace(
            launch,
            local_world_size=_tasks_on_this_node(env),
            master_addr=first_host(hosts) if hosts else None,
            master_port=port_for_step(job, step),
            job_id=f"{job}.{step}",
            one_host=launch.one_host or read_optional_integer(env, "SLURM_STEP_NUM_NODES") == 1,
        )


def _tasks_on_this_node(env: Mapping[str, str]) -> int | None:
    """Read this node's number of tasks from a list such as "2(x3),1"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = read_optional_integer(env, "SLURM_NODEID") if counts else None
    return counts[node] if node is not None and node < len(counts) else None


def idle_tasks_warning(env: Mapping[str, str]) -> str | None:
    """A warning for a single process that runs in an allocation for several tasks."""
    tasks = env.get("SLURM_NTASKS", "1")
    if "SLURM_JOB_ID" not in env or tasks == "1":
        return None
    return (
        f"This Slurm allocation has {tasks} tasks, but srun did not start this process, so it "
        "runs as a single rank. Put srun before the command, or set MESHCORE_LAUNCHER=none."
    )
