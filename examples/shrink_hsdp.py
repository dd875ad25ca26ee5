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

import shrink_ddp
import torch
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


class Trainer(shrink_ddp.Trainer):
    def __init__(self, world: meshcore.World) -> None:
        super().__init__(world)
        self.replica = world.rank // SHARDS
        self.build(self.make_mesh())

    def make_mesh(self) -> meshcore.DeviceMesh:
        names = ("replicate", "shard")
        return meshcore.init_device_mesh(self.world.device.type, (-1, SHARDS), mesh_dim_names=names)

    def build(self, mesh: meshcore.DeviceMesh) -> None:
        self.mesh, self.model = mesh, shrink_ddp.make_model().to(mesh.device)
        for part in (*(m for m in self.model.children() if isinstance(m, nn.Linear)), self.model):
            fully_shard(part, mesh=mesh)
        # A failed step may leave the model holding its gathered parameters in place of these.
        self.shards = list(self.model.parameters())
        self.optimizer = shrink_ddp.make_optimizer(self.model)

    def train_on_this_world(self, steps: int) -> None:
        if self.mesh.world is not self.world:
            self.recover()
        self.run_steps(self.model, self.mesh.flatten().comm(), steps)

    def recover(self) -> None:
        """The first shrink has shown who is dead. A second drops what is left of their replicas."""
        comm = meshcore.init_device_mesh(self.world.device.type, (-1,)).comm()
        replicas, steps = zip(*comm.all_gather_object((self.replica, self.step)), strict=True)
        sizes = Counter(replicas)
        broken = [rank for rank, replica in enumerate(replicas) if sizes[replica] < SHARDS]
        if broken:
            self.world = self.world.shrink(exclude=broken)
        mesh, shards, state = self.make_mesh(), self.shards, self.optimizer.state
        self.build(mesh)
        with torch.no_grad():
            for new, old in zip(self.shards, shards, strict=True):
                new.copy_(moved(old, mesh))
                new.grad = moved(old.grad, mesh)
                self.optimizer.state[new] = {k: moved(v, mesh) for k, v in state[old].items()}
        # If any rank got past the step's barrier, all have that step's whole gradients.
        if max(steps) > self.step:
            self.finish_step()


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
    trainer = Trainer(meshcore.init(survive=True))
    plan_a_death(trainer, options.steps, options.seed)
    with contextlib.suppress(meshcore.LeftOutError):  # The rest of the dead rank's replica.
        trainer.train(options.steps)
