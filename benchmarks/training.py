"""The demo's training step on 4 ranks, on shm beside Gloo."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from timing import medians

import meshcore

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train


def step_on(backend: str) -> Callable[[], None]:
    names = (f"dp_{backend}", f"tp_{backend}")  # DTensor tells meshes apart by their names.
    mesh = meshcore.init_device_mesh("cpu", (2, 2), mesh_dim_names=names, backend=backend)
    model = train.parallel_model(mesh[names[0]], mesh[names[1]])
    optimizer = train.make_optimizer(model)
    windows = torch.randint(256, (train.BATCH // 2, train.CONTEXT + 1))

    def step() -> None:
        model(windows).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


if __name__ == "__main__":
    if meshcore.detect_launch().world_size == 1:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command = ["env", "OMP_NUM_THREADS=1", *torchrun, "--nproc-per-node=4", __file__]
        sys.exit(subprocess.call(command))
    found = medians({backend: step_on(backend) for backend in ("shm", "gloo")}, 21, 5)
    if meshcore.detect_launch().rank == 0:
        shm, gloo = (1e3 * seconds for seconds in found.values())
        print(f"a step: {shm:.0f} ms on shm, {gloo:.0f} ms on Gloo, {gloo / shm:.2f}x")
