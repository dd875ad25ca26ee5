"""A plain DDP job whose last rank is slow to load each batch, and gets stuck on one of them."""

import time

import torch
import torch.distributed as dist


def next_batch(step: int) -> torch.Tensor:
    if dist.get_rank() == dist.get_world_size() - 1:
        time.sleep(12 if step == 100 else 0.1)
    return torch.randn(8, 32)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
for step in range(110):
    model(next_batch(step)).square().mean().backward()
dist.destroy_process_group()
