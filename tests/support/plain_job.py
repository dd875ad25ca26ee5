"""Training jobs that know nothing of meshcore, with a fault in one rank's data loader."""

import argparse
import ctypes
import os
import random
import signal
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

parser = argparse.ArgumentParser()
parser.add_argument("job")
parser.add_argument("fault")
parser.add_argument("--culprit", type=int, default=0)
parser.add_argument("--step", type=int, default=3)
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--seconds", type=float, default=600, help="of a stall")
parser.add_argument("--backend", default="gloo")
parser.add_argument("--device", default="cpu")
options = parser.parse_args()


def is_faulty(fault, step):
    return (options.fault, dist.get_rank(), step) == (fault, options.culprit, options.step)


def next_batch(step):
    if is_faulty("stall", step):
        time.sleep(options.seconds)
    if is_faulty("kill", step):
        os.kill(os.getpid(), signal.SIGKILL)
    if is_faulty("freeze", step):
        os.kill(os.getpid(), signal.SIGSTOP)
    if is_faulty("lock", step):
        ctypes.PyDLL(None).sleep(600)
    if is_faulty("crash", step):
        raise ValueError("a bad sample")
    if options.fault == "uneven":
        time.sleep(random.Random(dist.get_rank() + 100 * step + options.step).random() ** 4 * 0.6)
    if options.fault == "all busy" and step == options.step:
        time.sleep(options.seconds)
    if options.fault == "straggler" and dist.get_rank() == options.culprit:
        time.sleep(0.1)
    time.sleep(0.02)
    return torch.ones(4, 16, device=options.device)


def layers():
    return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).to(next_batch(-1).device)


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(options.steps):
        loss = model(next_batch(step)).square().mean()
        if not is_faulty("skip backward", step):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()


def ddp():
    train(nn.parallel.DistributedDataParallel(layers()))


def hsdp():
    from torch.distributed.fsdp import fully_shard

    model, shape = layers(), (2, dist.get_world_size() // 2)
    mesh = init_device_mesh(model[0].weight.device.type, shape, mesh_dim_names=("copy", "shard"))
    fully_shard(model[0], mesh=mesh)
    train(fully_shard(model, mesh=mesh))


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, size = dist.get_rank(), dist.get_world_size()
    stage = PipelineStage(layers(), rank, size, next_batch(-1).device)
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    for step in range(options.steps):
        batch = next_batch(step)
        schedule.step(*[batch] * (rank == 0), target=batch if rank == size - 1 else None)


def trainer():
    import transformers

    class Model(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    steps = iter(range(10**6))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=options.steps, use_cpu=True, save_strategy="no", disable_tqdm=True
        )
        transformers.Trainer(
            Model(16, 16),
            arguments,
            train_dataset=[{"x": 0}] * 4096,
            data_collator=lambda _: {"x": next_batch(next(steps))},
        ).train()


if options.device != "cpu":
    index = int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()
    torch.accelerator.set_device_index(index)
dist.init_process_group(options.backend)
try:
    globals()[options.job]()
finally:
    if options.device == "cpu":  # After a fault, NCCL's would wait for its kernels.
        dist.destroy_process_group()
