"""Training steps on shm, on Gloo, and with no communication, which is the limit.

The jobs are the demo, and DDP on distilgpt2, which is downloaded.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from timing import in_turns

import meshcore

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train

BACKENDS = ("gloo", "shm", "nothing")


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


def demo_on(backend: str) -> Callable[[], None]:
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


def ddp_on(backend: str) -> Callable[[], None]:
    from transformers import AutoModelForCausalLM

    mesh = meshcore.init_device_mesh("cpu", (-1,), backend=backend)
    pretrained: Any = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    # Every rank has the same weights already, and DDP's check of that needs communication.
    model = torch.nn.parallel.DistributedDataParallel(
        pretrained.train(), process_group=mesh.get_group(), init_sync=False
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    tokens = torch.randint(pretrained.config.vocab_size, (2, 32))

    def step() -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


#: Each job with its number of rounds, and of steps in a turn.
JOBS = {"demo": (demo_on, 101, 3), "distilgpt2": (ddp_on, 31, 1)}


def compare(job: str) -> None:
    meshcore.register_plugin(sys.modules[__name__])
    world = meshcore.init(device="cpu")
    step_on, rounds, calls = JOBS[job]
    steps = {backend: step_on(backend) for backend in BACKENDS}
    in_turns(steps, 2, 1, torch.distributed.barrier)  # DDP makes its buckets anew after a step.
    found = in_turns(steps, rounds, calls, torch.distributed.barrier)
    gloo, shm, nothing = (statistics.median(found[backend]) for backend in BACKENDS)
    # Within a round the machine's speed changes least.
    shares = [(g - s) / (g - n) for g, s, n in zip(*found.values(), strict=True)]
    low, middle, high = statistics.quantiles(shares, n=4)
    if world.rank == 0:
        print(
            f"{job} on {world.size} ranks: Gloo {1e3 * gloo:.0f} ms, shm {1e3 * shm:.0f} ms "
            f"({gloo / shm:.2f}x), nothing {1e3 * nothing:.0f} ms ({gloo / nothing:.2f}x). shm "
            f"removes {middle:.0%} of Gloo's cost (quartiles {low:.0%} and {high:.0%})."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, action="append")
    jobs = parser.parse_args().job or list(JOBS)
    if meshcore.detect_launch().world_size > 1:
        compare(jobs[0])
        return
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    for job in jobs:
        for ranks in (2, 4):
            command = [*torchrun, f"--nproc-per-node={ranks}", __file__, f"--job={job}"]
            subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)


if __name__ == "__main__":
    main()
