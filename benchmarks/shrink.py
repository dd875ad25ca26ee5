"""From a kill to the next finished step: `shrink`, and torchrun's restart from a checkpoint.

Both train the model of examples/shrink_ddp.py with DDP, on 4 ranks under torchrun. The restarted
job is plain torch, and its checkpoint is of the step before, so that it repeats no work.
"""

import argparse
import os
import runpy
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

EXAMPLES = Path(__file__).parents[1] / "examples"
RANKS, FATAL_STEP = 4, 5


def plan_kill(model: torch.nn.Module, step: Callable[[], int], folder: Path) -> None:
    def die(gradient: torch.Tensor) -> None:
        if step() == FATAL_STEP:
            (folder / "killed").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)

    if os.environ["RANK"] == os.environ["VICTIM"] and not (folder / "killed").exists():
        list(model.parameters())[4].register_hook(die)


def note_step(folder: Path) -> None:
    (folder / f"stepped-{os.getpid()}").write_text(str(time.monotonic()))


def shrinking(folder: Path) -> None:
    example = runpy.run_path(str(EXAMPLES / "shrink_ddp.py"))
    trainer = example["Trainer"](example["meshcore"].init(device="cpu"))
    plan_kill(trainer.model, lambda: trainer.step, folder)
    trainer.train(FATAL_STEP + 1)
    note_step(folder)


def restarting(folder: Path) -> None:
    example = runpy.run_path(str(EXAMPLES / "shrink_ddp.py"))
    # The agent's store still holds the first attempt's addresses.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model, step, checkpoint = example["make_model"](), 0, folder / "checkpoint"
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    if checkpoint.exists():
        step, weights, state = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    plan_kill(model, lambda: step, folder)
    ddp, place = DistributedDataParallel(model), SimpleNamespace(rank=rank, size=size, device="cpu")
    while step <= FATAL_STEP:
        optimizer.zero_grad()
        example["loss_of"](ddp, step, place).backward()
        optimizer.step()
        step += 1
        if step == FATAL_STEP:
            if rank == 0:
                torch.save((step, model.state_dict(), optimizer.state_dict()), checkpoint)
            dist.barrier()
    note_step(folder)
    del ddp  # As the group's last owner, it would join Gloo's threads with the GIL held.
    dist.destroy_process_group()


JOBS = {"shrink": shrinking, "restart": restarting}


def measure(job: str, victim: int, *, shm: bool = False) -> float:
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launch += [f"--nproc-per-node={RANKS}"]
    survive = ["--no-python", str(EXAMPLES / "hide-kills.sh"), sys.executable]
    launch += survive if job == "shrink" else ["--max-restarts=1"]
    variables = {"VICTIM": str(victim), "MESHCORE_SHM": str(int(shm)), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as name:
        command = [*launch, __file__, "--job", job, "--folder", name]
        subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
        stepped = [float(path.read_text()) for path in Path(name).glob("stepped-*")]
        assert len(stepped) == RANKS - (job == "shrink")
        return max(stepped) - float(Path(name, "killed").read_text())


def compare(rounds: int) -> None:
    for victim in (0, 2):
        runs = [
            (measure("restart", victim), *(measure("shrink", victim, shm=s) for s in (False, True)))
            for _ in range(rounds)
        ]
        restart, gloo, shm = map(statistics.median, zip(*runs, strict=True))
        print(
            f"rank {victim} is killed: restart {restart:.2f} s, shrink on gloo {gloo:.2f} s "
            f"({restart / gloo:.1f}x), on shm {shm:.2f} s ({restart / shm:.1f}x)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--job", choices=JOBS, help="be one rank of it")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    if options.job:
        JOBS[options.job](options.folder)
    else:
        compare(options.rounds)
