"""The demo's training step on shm, on Gloo, and with no communication, which is the limit."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from timing import medians

import meshcore

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train


class Silence(meshcore.Transport):
    """Fills outputs from this rank's own input."""

    def nothing(self, *arguments: Any) -> None:
        pass

    send = recv = close = all_reduce = broadcast = nothing  # type: ignore[assignment]

    def all_gather(self, out: torch.Tensor, t: torch.Tensor, timeout: float) -> None:
        out.view(-1, len(t)).copy_(t)

    def scatter(self, out: torch.Tensor, t: torch.Tensor | None, src: int, timeout: float) -> None:
        out.fill_(0.01)

    def reduce_scatter(self, out: torch.Tensor, t: torch.Tensor, op: str, timeout: float) -> None:
        out.copy_(t[: len(out)])


class SilentBackend(meshcore.Backend):
    name, device_types = "nothing", ("cpu",)

    def connect(self, spec: meshcore.GroupSpec) -> Silence:
        return Silence()


@meshcore.hookimpl
def meshcore_backends() -> list[meshcore.Backend]:
    return [SilentBackend()]


def step_on(backend: str) -> Callable[[], None]:
    dp, tp = names = f"dp_{backend}", f"tp_{backend}"  # DTensor tells meshes apart by name.
    mesh = meshcore.init_device_mesh("cpu", (-1, 2), mesh_dim_names=names, backend=backend)
    model = train.parallel_model(mesh[dp], mesh[tp])
    optimizer = train.make_optimizer(model)
    windows = torch.randint(256, (train.BATCH // mesh.size(dp), train.CONTEXT + 1))

    def step() -> None:
        model(windows).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compare() -> None:
    meshcore.register_plugin(sys.modules[__name__])
    world = meshcore.init(device="cpu")
    found = medians({backend: step_on(backend) for backend in ("gloo", "shm", "nothing")}, 21, 3)
    if world.rank == 0:
        cells = (f"{name} {1e3 * s:.0f} ms ({found['gloo'] / s:.2f}x)" for name, s in found.items())
        print(f"a step on {world.size} ranks: {', '.join(cells)}")


if __name__ == "__main__":
    if meshcore.detect_launch().world_size > 1:
        compare()
    else:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        for ranks in (2, 4):
            command = [*torchrun, f"--nproc-per-node={ranks}", __file__]
            subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)
