"""Training steps on shm, on Gloo, and with no communication, which is the upper limit.

The jobs are examples/train.py, and DDP on distilgpt2, which is downloaded. A fourth backend only
synchronizes the ranks in each call, which shows how much of the cost is waiting for the slowest
rank.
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

BACKENDS = ("gloo", "shm", "waiting", "nothing")


class NoTraffic(meshcore.Transport):
    """Calls `wait`, and fills outputs from this rank's own input."""

    def __init__(self, wait: Callable[[float], None], close: Callable[[], None]) -> None:
        self._wait, self._close = wait, close

    def barrier(self, *arguments: Any) -> None:
        self._wait(arguments[-1])

    send = recv = all_reduce = broadcast = all_to_all = barrier  # type: ignore[assignment]

    def all_gather(self, out: torch.Tensor, t: torch.Tensor, timeout: float) -> None:
        self._wait(timeout)
        out.view(-1, len(t)).copy_(t)

    def scatter(self, out: torch.Tensor, t: torch.Tensor | None, src: int, timeout: float) -> None:
        out.fill_(0.01)

    def reduce_scatter(self, out: torch.Tensor, t: torch.Tensor, op: str, timeout: float) -> None:
        self._wait(timeout)
        out.copy_(t[: len(out)])

    def close(self) -> None:
        self._close()


class NoTrafficBackend(meshcore.Backend):
    name, device_types = "nothing", ("cpu",)

    def connect(self, spec: meshcore.GroupSpec) -> NoTraffic:
        return NoTraffic(lambda timeout: None, lambda: None)


class WaitingBackend(meshcore.Backend):
    name, device_types = "waiting", ("cpu",)

    def unsuitable_reason(self, spec: meshcore.GroupSpec) -> str | None:
        return meshcore.get_backend("shm").unsuitable_reason(spec)

    def connect(self, spec: meshcore.GroupSpec) -> NoTraffic:
        shm: Any = meshcore.get_backend("shm").connect(spec)
        return NoTraffic(shm.barrier, shm.close)


@meshcore.hookimpl
def meshcore_backends() -> list[meshcore.Backend]:
    return [NoTrafficBackend(), WaitingBackend()]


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
JOBS = {"demo": (demo_on, 101, 3), "distilgpt2": (ddp_on, 21, 1)}


def compare(job: str) -> None:
    meshcore.register_plugin(sys.modules[__name__])
    world = meshcore.init(device="cpu")
    step_on, count, calls = JOBS[job]
    steps = {backend: step_on(backend) for backend in BACKENDS}
    in_turns(steps, 2, 1, torch.distributed.barrier)  # DDP rebuilds its buckets after a step.
    found = in_turns(steps, count, calls, torch.distributed.barrier)
    if world.rank == 0:
        print(f"{job} on {world.size} ranks")
        for backend, times in found.items():
            # Compare within each round, where the machine's speed changes least.
            rounds = zip(found["gloo"], times, found["nothing"], strict=True)
            shares = [(gloo - own) / (gloo - nothing) for gloo, own, nothing in rounds]
            low, middle, high = statistics.quantiles(shares, n=4)
            print(
                f"  {backend:8}{1e3 * statistics.median(times):6.0f} ms, removes {middle:4.0%} "
                f"of Gloo's cost (quartiles {low:.0%} and {high:.0%})"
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
