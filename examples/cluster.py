"""A DDP job that logs each fault, saves before an abort, and goes on from what it has saved.

It learns to predict the next byte of the files in a folder: python cluster.py FOLDER
"""

import logging
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import meshcore

STEPS = 30
log = logging.getLogger("train")
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
files = sorted(Path(sys.argv[1]).iterdir())
model = nn.Embedding(256, 256)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
step = 0
if saved := [torch.load(path) for path in Path().glob("state-*.pt")]:
    state = max(saved, key=lambda state: state["step"])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]


def on_fault(fault: meshcore.ReportEntry) -> None:
    if rank == 0:
        log.warning("%s of ranks %s on %s", fault.kind, fault.ranks, fault.hosts)
    if fault.kind == "aborted":
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, f"state-{rank}.tmp")
        Path(f"state-{rank}.tmp").rename(f"state-{rank}.pt")  # It is whole, or not there.


def next_batch() -> torch.Tensor:
    return torch.tensor(list(files[(step * size + rank) % len(files)].read_bytes()[:4096]))


meshcore.watch(on_fault=on_fault)
replicated = nn.parallel.DistributedDataParallel(model)
if rank == 0:
    log.info("%d ranks start at step %d", size, step)
while step < STEPS:
    batch = next_batch()
    loss = nn.functional.cross_entropy(replicated(batch[:-1]), batch[1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1

meshcore.check_replicas(replicated)
if rank == 0:
    with meshcore.expected_wait("saving the model", timeout=600):
        torch.save(model.state_dict(), "model.pt")
    log.info("finished step %d", step)
dist.barrier()
dist.destroy_process_group()
