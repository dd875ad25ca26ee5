"""HSDP that loses a rank, drops that rank's whole replica, and goes on from memory.

export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE=6
for rank in 0 1 2 3 4 5; do RANK=$rank python examples/shrink_hsdp.py & done; wait
"""

import argparse
import contextlib
import os
import random
import signal
from collections import Counter
from typing import Any

import torch
from shrink_ddp import loss_of, make_model
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import meshcore

SHARDS = 2


def moved(value: Any, mesh: meshcore.DeviceMesh) -> Any:
    """A rank keeps its place in its replica, and so its shard of each tensor."""
    if not isinstance(value, DTensor):
        return value
    local, shape, stride = value.to_local().detach(), value.shape, value.stride()
    return DTensor.from_local(local, mesh, value.placements, shape=shape, stride=stride)


class Trainer:
    def __init__(self, world: meshcore.World) -> None:
        self.world, self.step = world, 0
        self.replica = world.rank // SHARDS
        self.losses: dict[int, float] = {}
        self.model, self.optimizer = self.build(self.make_mesh())

    def make_mesh(self) -> meshcore.DeviceMesh:
        names = ("replicate", "shard")
        return meshcore.init_device_mesh(self.world.device.type, (-1, SHARDS), mesh_dim_names=names)

    def build(self, mesh: meshcore.DeviceMesh) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = make_model()
        for part in (*(m for m in model.children() if isinstance(m, nn.Linear)), model):
            fully_shard(part, mesh=mesh)
        # A failed step may leave the model holding its gathered parameters in place of these.
        self.shards = list(model.parameters())
        return model, torch.optim.Adam(self.shards, lr=3e-3)

    def train(self, steps: int) -> None:
        sound = True
        while True:
            try:
                if not sound:
                    self.recover()
                return self.train_on_this_world(steps)
            except (meshcore.CommError, RuntimeError):  # FSDP2's calls raise the latter.
                self.world, sound = self.world.shrink(min_size=SHARDS), False

    def train_on_this_world(self, steps: int) -> None:
        comm = self.make_mesh().flatten().comm()
        while self.step < steps:
            self.optimizer.zero_grad()
            loss = loss_of(self.model, self.step, self.world)
            loss.backward()
            comm.all_reduce(loss := loss.detach(), "avg")
            self.losses[self.step] = loss.item()
            comm.barrier()
            self.finish_step()

    def recover(self) -> None:
        """The first shrink has shown who is dead. A second drops what is left of their replicas."""
        comm = meshcore.init_device_mesh(self.world.device.type, (-1,)).comm()
        replicas, steps = zip(*comm.all_gather_object((self.replica, self.step)), strict=True)
        sizes = Counter(replicas)
        if broken := [rank for rank, replica in enumerate(replicas) if sizes[replica] < SHARDS]:
            self.world = self.world.shrink(exclude=broken, min_size=SHARDS)
        mesh, shards, state = self.make_mesh(), self.shards, self.optimizer.state
        self.model, self.optimizer = self.build(mesh)
        with torch.no_grad():
            for new, old in zip(self.shards, shards, strict=True):
                new.copy_(moved(old, mesh))
                new.grad = moved(old.grad, mesh)
                self.optimizer.state[new] = {k: moved(v, mesh) for k, v in state[old].items()}
        # If any rank got past the step's barrier, all have that step's whole gradients.
        if max(steps) > self.step:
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
    """One rank is killed as some step's backward pass reaches some layer."""
    draw = random.Random(seed)
    victim, step = draw.randrange(trainer.world.size), draw.randrange(1, steps - 1)

    def die(*_: object) -> None:
        if trainer.step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    if trainer.world.rank == victim:
        layers = [layer for layer in trainer.model.children() if isinstance(layer, nn.Tanh)]
        draw.choice(layers).register_full_backward_pre_hook(die)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="chooses the rank and the moment")
    options = parser.parse_args()
    trainer = Trainer(meshcore.init())
    plan_a_death(trainer, options.steps, options.seed)
    with contextlib.suppress(meshcore.LeftOutError):  # The rest of the dead rank's replica.
        trainer.train(options.steps)
