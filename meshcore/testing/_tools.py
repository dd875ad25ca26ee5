"""Runs torch's parallelism tools on the backend, and compares each with a single process."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import meshcore
from meshcore._plugins import catalog
from meshcore.testing._trial import Trial, require, require_close


def small_model(device: Any = "cpu") -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 6)).to(device)


def batch(step: int, rows: int = 24) -> Tensor:
    return torch.randn(rows, 6, generator=torch.Generator().manual_seed(step))


def train(
    model: nn.Module, share: int = 0, shares: int = 1, device: Any = "cpu", steps: int = 3
) -> None:
    """Train on one of `shares` equal parts of each batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for step in range(steps):
        model(batch(step).chunk(shares)[share].to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def split_across(model: nn.Module, tp: Any) -> nn.Module:
    return parallelize_module(model, tp, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def require_trained_alike(model: nn.Module, case: str) -> None:
    reference = small_model()
    train(reference)
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        require_close(found.full_tensor() if isinstance(found, DTensor) else found, expected, case)


def _two_by_rest(trial: Trial) -> meshcore.DeviceMesh:
    inner = 2 if trial.size % 2 == 0 else 1
    return trial.mesh(torch.arange(trial.size).view(-1, inner), ("dp", "tp"))


def check_ddp(trial: Trial) -> None:
    group = trial.mesh().get_group()
    model = nn.parallel.DistributedDataParallel(small_model(trial.device), process_group=group)
    train(model, trial.rank, trial.size, trial.device)
    require_trained_alike(model, "DDP")


def check_ddp_join(trial: Trial) -> None:
    """All ranks see the same batches, and the last alone takes the final step."""
    group = trial.mesh().get_group()
    model = nn.parallel.DistributedDataParallel(small_model(trial.device), process_group=group)
    with model.join(divide_by_initial_world_size=False):
        train(model, device=trial.device, steps=3 if trial.rank == trial.size - 1 else 2)
    require_trained_alike(model, "DDP with uneven inputs")


def check_fsdp(trial: Trial) -> None:
    model: Any = fully_shard(small_model(trial.device), mesh=trial.mesh())
    train(model, trial.rank, trial.size, trial.device)
    require_trained_alike(model, "FSDP2")


def check_premul_sum(trial: Trial) -> None:
    """FSDP2 scales gradients with PREMUL_SUM. A native backend has it only if it says so."""
    if not trial.declares("takes_premul_sum"):
        return
    group = trial.mesh().get_group()
    t = torch.ones(trial.size, device=trial.device)
    out = torch.empty(1, device=trial.device)
    dist.reduce_scatter(out, list(t.split(1)), dist._make_nccl_premul_sum(0.25), group)
    require_close(out, torch.tensor([trial.size / 4]), "PREMUL_SUM")
    require_close(t, torch.ones(trial.size), "the input of PREMUL_SUM")


def check_fsdp_with_tp(trial: Trial) -> None:
    mesh = _two_by_rest(trial)
    model = split_across(small_model(trial.device), mesh["tp"])
    fully_shard(model, mesh=mesh["dp"])
    train(model, mesh.get_local_rank("dp"), mesh.size("dp"), trial.device)
    require_trained_alike(model, "FSDP2 with tensor parallelism")


def check_dtensor(trial: Trial) -> None:
    mesh = _two_by_rest(trial)
    whole = batch(0, rows=11).to(trial.device)
    t = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    for placements in ([Shard(1), Shard(0)], [Replicate(), Shard(1)], [Shard(0), Shard(0)]):
        t = t.redistribute(mesh, placements)
        require_close(t.full_tensor(), whole, f"DTensor redistributed to {placements}")
    summed = DTensor.from_local(whole, mesh, [Partial(), Partial()])
    summed = summed.redistribute(mesh, [Shard(0), Replicate()])
    require_close(summed.full_tensor(), whole * trial.size, "DTensor from Partial to Shard")


def check_pipelining(trial: Trial) -> None:
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(6, 6) for _ in range(trial.size))).to(trial.device)
    inputs, targets, own = batch(0).to(trial.device), batch(1).to(trial.device), layers[trial.rank]
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.mse_loss
    (expected,) = torch.autograd.grad(loss(layers(inputs), targets), next(own.parameters()))
    stage = PipelineStage(own, trial.rank, trial.size, trial.device, group=trial.mesh().get_group())
    schedule = ScheduleGPipe(stage, 4, loss_fn=loss)
    last = {"target": targets} if trial.rank == trial.size - 1 else {}
    schedule.step(*([inputs] if trial.rank == 0 else []), **last)  # type: ignore[arg-type]
    require_close(next(own.parameters()).grad, expected, "pipelining")  # type: ignore[arg-type]


def check_batched_messages(trial: Trial) -> None:
    """Every rank sends before it receives, and sends more than a library would buffer."""
    group, rank, size = trial.mesh().get_group(), trial.rank, trial.size
    t, out = trial.values(rank).repeat(2**20), trial.values(-1).repeat(2**20)
    send = dist.P2POp(dist.isend, t, (rank + 1) % size, group)
    receive = dist.P2POp(dist.irecv, out, (rank - 1) % size, group)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    require_close(out, torch.tensor((rank - 1) % size), "batch_isend_irecv in a ring")


def check_objects(trial: Trial) -> None:
    group, rank, size = trial.mesh().get_group(), trial.rank, trial.size
    expected = [{"rank": member, "text": "x" * 100 * member} for member in range(size)]
    gathered: list[Any] = [None] * size
    dist.all_gather_object(gathered, expected[rank], group)
    require(gathered == expected, f"all_gather_object gave {gathered}.")
    objects: list[Any] = [expected[rank]]
    dist.broadcast_object_list(objects, size - 1, group)
    require(objects == expected[-1:], f"broadcast_object_list gave {objects}.")
    gathered = [None] * size
    dist.gather_object(expected[rank], gathered if rank == 0 else None, 0, group)
    require(rank != 0 or gathered == expected, f"gather_object gave {gathered}.")
    dist.scatter_object_list(objects, expected if rank == 0 else None, 0, group)
    require(objects == [expected[rank]], f"scatter_object_list gave {objects}.")


def _check_checkpoint(trial: Trial, *, in_background: bool) -> None:
    flat, whole = trial.mesh(), batch(0, rows=11).to(trial.device)
    folder = trial.folder / f"checkpoint-{in_background}"
    state = {"t": distribute_tensor(whole, flat, [Shard(0)])}
    if in_background:
        group = flat.get_cpu_group(share=False)
        dcp.async_save(state, checkpoint_id=folder, process_group=group).result()  # type: ignore[union-attr]
    else:
        dcp.save(state, checkpoint_id=folder, process_group=flat.get_group())
    other = _two_by_rest(trial)
    loaded = {"t": distribute_tensor(torch.zeros_like(whole), other, [Shard(1), Shard(0)])}
    dcp.load(loaded, checkpoint_id=folder, process_group=flat.get_group())
    require_close(loaded["t"].full_tensor(), whole, "a checkpoint loaded on another mesh shape")


def check_checkpoint(trial: Trial) -> None:
    _check_checkpoint(trial, in_background=False)


def check_async_checkpoint(trial: Trial) -> None:
    if any(isinstance(b, meshcore.NativeBackend) for b in catalog.usable_backends("cpu")):
        _check_checkpoint(trial, in_background=True)
    else:  # torch needs a c10d backend for the CPU as well.
        trial.tally["unsupported"] += 1


def check_compile(trial: Trial) -> None:
    mesh = trial.mesh(names=("compiled",), timeout=150)  # Ranks may finish compiling far apart.
    model = split_across(small_model(trial.device), mesh)
    compiled: Any = torch.compile(model, fullgraph=True, backend="aot_eager")
    train(compiled, device=trial.device)
    require_trained_alike(model, "torch.compile")
