"""A small elastic job in each layout, the single process that it must equal, and its runner."""

import os
import tempfile
import threading
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import meshcore
import meshcore.elastic
from meshcore._util.processes import free_port
from meshcore._world import grow
from meshcore._world.world import state_of
from support.ranks import outcomes
from support.shrinking import wait_until

#: No size of a world divides these.
WORDS, SAMPLES, BATCH = 37, 53, 11
STEPS = 8
#: The fault run checks several jobs at once, and torch has one generator for all threads.
_SEEDING = threading.Lock()


class Model(nn.Module):
    """Its first and last weights are tied, as a language model's are."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(WORDS, 10), nn.LayerNorm(10)
        self.block = nn.Sequential(nn.Linear(10, 14), nn.Tanh(), nn.Linear(14, 10))
        self.head = nn.Linear(10, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, samples):
        logits = self.head(self.block(self.norm(self.embed(samples % WORDS))))
        return nn.functional.cross_entropy(logits, samples * samples % WORDS)


@dataclass
class Log:
    """Plain data that grows, as a loader's position does."""

    items: list = field(default_factory=list)

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


def new_model():
    torch.manual_seed(0)
    return Model()


def optimizer_for(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3, foreach=False)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def parallel(layout, model, device_type):
    """The model, and the mesh of the ranks that take different samples."""
    names = {"hsdp": ("replicate", "shard"), "tp": ("dp", "tp")}.get(layout, ("dp",))
    mesh = meshcore.init_device_mesh(device_type, (-1, 2)[: len(names)], mesh_dim_names=names)
    model = model.to(mesh.device)
    model.head.weight = model.embed.weight  # A move to a vendor's device unties them.
    if layout == "ddp":
        return DistributedDataParallel(model, process_group=mesh.get_group()), mesh
    if layout == "tp":
        parallelize_module(
            model.block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )
        mesh = mesh["dp"]
    fully_shard(model.block, mesh=mesh)
    return fully_shard(model, mesh=mesh), mesh


def weights_of(model):
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return torch.cat([weight.detach().flatten().cpu() for weight in whole])


@dataclass
class Result:
    weights: torch.Tensor
    size: int
    steps: list
    #: The steps and samples of the rank whose own state this process has ended with.
    own: list


def train(state, layout="fsdp", hook=lambda state, place: None, steps=STEPS):
    """`hook` is called with "built", "tracked", each step's number, "stepped" and "done".

    If it returns True for "stepped", the loop ends.
    """
    device = state.world.device
    model, mesh = parallel(layout, new_model(), device.type)
    (optimizer, scheduler), log, own = optimizer_for(model), Log(), Log()
    batches = meshcore.elastic.Batches(SAMPLES, BATCH, mesh)
    hook(state, "built")
    state.track(model=model, optimizer=optimizer, scheduler=scheduler, log=log)
    state.track(own=meshcore.elastic.own(own))
    hook(state, "tracked")
    for step in state.steps(steps):
        loss = model(torch.tensor(batches[step], device=device))
        hook(state, step)
        (loss * batches.weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        log.items.append(step)
        own.items.append((step, batches[step]))
        if hook(state, "stepped"):
            break
    hook(state, "done")
    return Result(weights_of(model), state.world.size, log.items, own.items)


@cache
def whole_batches(steps=STEPS):
    with meshcore.World.simulated(1) as world:
        mesh = meshcore.init_device_mesh("cpu", (1,), world=world)
        batches = meshcore.elastic.Batches(SAMPLES, BATCH, mesh)
        return [batches[step] for step in range(steps)]


@cache
def undisturbed(steps=STEPS):
    """The weights of one process of plain torch."""
    with _SEEDING:
        model = new_model()
    optimizer, scheduler = optimizer_for(model)
    for batch in whole_batches(steps):
        model(torch.tensor(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return weights_of(model)


def assert_trained(results, size, steps=STEPS, atol=2e-5):
    assert results
    for result in results:
        assert (result.size, result.steps) == (size, list(range(steps)))
        torch.testing.assert_close(result.weights, undisturbed(steps), rtol=0, atol=atol)


def flag(name):
    return Path(os.environ["TEST_FLAGS"], name)


def once(name):
    """True for the first process that asks, and only the first time."""
    try:
        flag(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def await_newcomers(world, count=1):
    """Hold rank 0, and so the job, until that many processes are in its lobby."""
    if world.rank == 0:
        wait_until(lambda: len(grow.waiting(state_of(world))) >= count)


def replace_one_of_three(index, victim, fault):
    """The hook of process `index`. Process 3 is the newcomer, and waits here for the shrink."""

    def hook(state, place):
        if (index, place) == (victim, 3):
            fault()
        if (state.world.size, place) == (2, 4):
            flag("shrunk").touch()
            await_newcomers(state.world)

    if index == 3:
        wait_until(flag("shrunk").exists)
    return hook


def with_newcomers(size, newcomers, main, *, env=lambda index: {}, master="127.0.0.1", **how):
    """Outcomes of `main(index)`. The processes from index `size` on have `MESHCORE_JOIN` set."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:

        def environment(index):
            variables = {"TEST_FLAGS": folder, "MASTER_PORT": port}
            if index >= size:
                variables |= dict.fromkeys(["RANK", "WORLD_SIZE", "MASTER_PORT", "LOCAL_RANK"])
                variables["MESHCORE_JOIN"] = ",".join(f"{h}:{port}" for h in master.split(","))
            return variables | env(index)

        return outcomes(size, main, started=size + newcomers, env=environment, **how)


def values(found, *lost):
    """Any exception on a process that was not lost fails the test."""
    found = [outcome for index, outcome in enumerate(found) if index not in lost]
    for outcome in found:
        if outcome.error:
            raise outcome.error
    return [outcome.value for outcome in found]
