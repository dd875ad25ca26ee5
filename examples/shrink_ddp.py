"""DDP that loses a rank in a backward pass, and goes on from memory. See docs/shrinking.md.

export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE=4
for rank in 0 1 2 3; do RANK=$rank python examples/shrink_ddp.py & done; wait
"""

import argparse
import gc
import os
import random
import signal

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import meshcore

BATCH, WIDTH = 24, 64


def make_model() -> nn.Module:
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(WIDTH, 1))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=3e-3)


def loss_of(model: nn.Module, step: int, world: meshcore.World) -> torch.Tensor:
    """The ranks share each step's batch, however many they are."""
    batch = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
    inputs = batch[world.rank :: world.size].to(world.device)
    return nn.functional.mse_loss(model(inputs), inputs[:, :4].sum(1, keepdim=True).sin())


class Trainer:
    def __init__(self, world: meshcore.World) -> None:
        self.world, self.step = world, 0
        self.model = make_model().to(world.device)
        self.optimizer = make_optimizer(self.model)
        self.losses: dict[int, float] = {}

    def train(self, steps: int) -> None:
        while True:
            try:
                return self.train_on_this_world(steps)
            except (meshcore.CommError, RuntimeError):  # torch's own calls raise the latter.
                self.world = self.world.shrink()

    def train_on_this_world(self, steps: int) -> None:
        mesh = meshcore.init_device_mesh(self.world.device.type, (-1,))
        comm = mesh.comm()
        # If any rank got past the barrier below, all have that step's whole gradients.
        if max(comm.all_gather_object(self.step)) > self.step:
            self.finish_step()
        gc.collect()  # An earlier DDP's hooks stay on the parameters until it is freed.
        ddp = DistributedDataParallel(self.model, process_group=mesh.get_group(), init_sync=False)
        self.run_steps(ddp, comm, steps)

    def run_steps(self, model: nn.Module, comm: meshcore.Communicator, steps: int) -> None:
        while self.step < steps:
            self.optimizer.zero_grad()
            loss = loss_of(model, self.step, self.world)
            loss.backward()
            loss = loss.detach()
            comm.all_reduce(loss, "avg")
            self.losses[self.step] = loss.item()
            comm.barrier()
            self.finish_step()

    def finish_step(self) -> None:
        self.optimizer.step()
        if self.world.rank == 0:
            report = (
                f"step {self.step} on {self.world.size} ranks: loss {self.losses[self.step]:.4f}"
            )
            print(report, flush=True)
        self.step += 1


def plan_a_death(trainer: Trainer, steps: int, seed: int) -> None:
    """One rank is killed as some step's backward pass reaches some parameter."""
    draw = random.Random(seed)
    victim, step = draw.randrange(trainer.world.size), draw.randrange(1, steps - 1)

    def die(gradient: torch.Tensor) -> None:
        if trainer.step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    if trainer.world.rank == victim:
        draw.choice(list(trainer.model.parameters())).register_hook(die)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="chooses the rank and the moment")
    options = parser.parse_args()
    trainer = Trainer(meshcore.init(survive=True))
    plan_a_death(trainer, options.steps, options.seed)
    trainer.train(options.steps)
