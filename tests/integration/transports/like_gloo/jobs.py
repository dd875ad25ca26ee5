"""Jobs with torch's tools on the default group. No result may depend on the backend."""

import contextlib
import gc
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import meshcore


def _layers(count=3):
    torch.manual_seed(dist.get_rank())  # DDP has to broadcast the first rank's.
    return nn.Sequential(*[nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(count)])


def _batch(step):
    seed = 100 * dist.get_rank() + step
    return torch.randn(8, 16, generator=torch.Generator().manual_seed(seed))


def _train(model, steps=4, *, batch=_batch, optimizer=None, between=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        between()
        optimizer.step()
    return model.state_dict()


def _steps(uneven):
    return 3 + dist.get_rank() if uneven else 3


def ddp_join(divide_by_initial_world_size):
    model = DistributedDataParallel(nn.Sequential(_layers(), nn.BatchNorm1d(16)))
    with model.join(divide_by_initial_world_size=divide_by_initial_world_size):
        _train(model, 2 + 2 * dist.get_rank(), between=gc.collect)
    gc.collect()
    return _train(model, 2, between=gc.collect)


def ddp_join_that_throws():
    model = DistributedDataParallel(_layers())
    try:
        with model.join(throw_on_early_termination=True):
            _train(model, 1 + 2 * dist.get_rank())
    except RuntimeError as error:
        return str(error), model.state_dict()


def ddp_fp16_hook(**buckets):
    model = DistributedDataParallel(_layers(), **buckets)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return _train(model)


def ddp_power_sgd():
    model = DistributedDataParallel(_layers())
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return _train(model)


def ddp_power_sgd_in_buckets():
    """Its callbacks start collectives, so buckets that overlap would do so in no fixed order."""
    buckets = set()

    def one_at_a_time(state, bucket):
        buckets.add(bucket.index())
        future = powerSGD_hook.powerSGD_hook(state, bucket)
        future.wait()
        return future

    model = DistributedDataParallel(_layers(), bucket_cap_mb=0.001)
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
    model.register_comm_hook(state, one_at_a_time)
    trained = _train(model)
    assert len(buckets) > 1
    return trained


class _Branching(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.layers, self._choose, self._step = _layers(4), choose, 0

    def forward(self, x):
        self._step += 1
        return self.layers[self._choose(self._step)](self.layers[0](x))


def ddp_unused_parameters(join):
    module = _Branching(lambda step: 1 + (step * dist.get_rank()) % 2)
    model = DistributedDataParallel(module, find_unused_parameters=True)
    with model.join() if join else contextlib.nullcontext():
        _train(model, _steps(join), between=gc.collect)
    return model.state_dict(), [p.grad is None for p in model.parameters()]


def ddp_static_graph():
    module = _Branching(lambda step: 2)
    return _train(DistributedDataParallel(module, static_graph=True, gradient_as_bucket_view=True))


def ddp_sparse_embedding(join):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(20, 16, sparse=True), _layers(1)))
    with model.join() if join else contextlib.nullcontext():
        steps = _steps(join)
        _train(model, steps, batch=lambda step: (_batch(step)[0].abs() * 5).long().clamp(max=19))
    return model.state_dict()


def zero(*, join=False, **how):
    model = DistributedDataParallel(_layers())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01, **how)
    with Join([model, optimizer]) if join else contextlib.nullcontext():
        _train(model, _steps(join), optimizer=optimizer)
    optimizer.consolidate_state_dict(to=1)
    return model.state_dict(), dist.get_rank() == 1 and optimizer.state_dict()["state"]


def pipeline(name, stages_each=1):
    rank, size = dist.get_rank(), dist.get_world_size()
    parts, losses = _layers(stages_each), []
    stages = [
        pipelining.PipelineStage(part, rank + size * index, size * stages_each, torch.device("cpu"))
        for index, part in enumerate(parts)
    ]
    schedule = getattr(pipelining, name)(
        stages if stages_each > 1 else stages[0], 4, loss_fn=nn.functional.mse_loss
    )
    for step in range(2):
        if rank == 0:
            schedule.step(_batch(step))
        else:
            schedule.step(target=_batch(step), losses=losses)
    return losses, [p.grad for p in parts.parameters()]


def async_save(folder):
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
    sharded = distribute_tensor(_batch(0), mesh, [Shard(0)])
    model = DistributedDataParallel(_layers())
    saving = dcp.async_save({"sharded": sharded, **_train(model)}, checkpoint_id=folder)
    sharded.zero_()
    saving.result()
    loaded = {"sharded": sharded, **_train(model)}
    dcp.load(loaded, checkpoint_id=folder)
    return {**loaded, "sharded": sharded.full_tensor()}


def async_save_while_training(folder):
    """The thread that saves has its own group, as two threads cannot share an order of calls."""
    model, group = DistributedDataParallel(_layers()), dist.new_group()
    saving = dcp.async_save(model.state_dict(), checkpoint_id=folder, process_group=group)
    trained = {name: t.clone() for name, t in _train(model).items()}
    saving.result()
    loaded = model.state_dict()
    dcp.load(loaded, checkpoint_id=folder)
    return trained, loaded


def _events(calls):
    """For each call, its events that start with the backend's name, without that prefix."""
    prefix, found = f"{dist.get_backend()}:", {name: set() for name in calls}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for name, call in calls.items():
            with torch.profiler.record_function(name):
                work = call()
                if hasattr(work, "wait"):
                    work.wait()
    current = None
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.name in calls:
            current = event.name
        elif event.name.startswith(prefix):
            found[current].add(event.name.removeprefix(prefix))
    assert "all_reduce" in found["all_reduce, blocking"], found
    return found


def _both_ways(calls):
    return {
        f"{name}, {way}": partial(call, async_op=way != "blocking")
        for name, call in calls.items()
        for way in ("blocking", "asynchronous")
    }


def profiled():
    rank, t, whole = dist.get_rank(), torch.ones(2), torch.ones(4)
    parts = [torch.ones(2), torch.ones(2)]
    at_root = None if rank else parts
    calls = {
        "all_reduce": partial(dist.all_reduce, t),
        "sparse all_reduce": partial(dist.all_reduce, t.to_sparse()),
        "all_reduce_coalesced": partial(dist.all_reduce_coalesced, parts),
        "broadcast": partial(dist.broadcast, t, 0),
        "reduce": partial(dist.reduce, t, 0),
        "all_gather": partial(dist.all_gather, parts, t),
        "all_gather_into_tensor": partial(dist.all_gather_into_tensor, whole, t),
        "gather": partial(dist.gather, t, at_root),
        "scatter": partial(dist.scatter, t, at_root),
        "all_to_all_single": partial(dist.all_to_all_single, whole, whole.clone()),
        "barrier": dist.barrier,
    }
    messages = {
        "message": partial(dist.irecv, t, 0) if rank else partial(dist.isend, t, 1),
        "from any rank": partial(dist.recv, t) if rank else partial(dist.send, t, 1),
    }
    found = _events(_both_ways({**calls, "scatter a sum": _scatter_a_sum}) | messages)
    # Gloo builds reduce-scatter from all-reduces, and names its events after those.
    return {name: bool(events) if "a sum" in name else events for name, events in found.items()}


def _scatter_a_sum(async_op):
    return dist.reduce_scatter_tensor(torch.ones(2), torch.ones(4), async_op=async_op)


def profiled_through_comm():
    comm = meshcore.init_device_mesh("cpu", (2,), backend=str(dist.get_backend())).comm()
    t, whole = torch.ones(2), torch.ones(4)
    calls = {
        "all_reduce": partial(comm.all_reduce, t),
        "broadcast": partial(comm.broadcast, t, 0),
        "all_gather": partial(comm.all_gather, whole, t),
        "all_to_all": partial(comm.all_to_all, whole, whole.clone()),
        "barrier": comm.barrier,
    }
    return _events(_both_ways(calls))


def all_jobs(folder):
    return {
        "DDP, join, dividing by the first size": partial(ddp_join, True),
        "DDP, join, dividing by those left": partial(ddp_join, False),
        "DDP, join that throws": ddp_join_that_throws,
        "DDP, fp16 hook": ddp_fp16_hook,
        "DDP, fp16 hook in buckets": partial(ddp_fp16_hook, bucket_cap_mb=0.001),
        "DDP, PowerSGD": ddp_power_sgd,
        "DDP, PowerSGD in buckets": ddp_power_sgd_in_buckets,
        "DDP, unused parameters": partial(ddp_unused_parameters, join=False),
        "DDP, unused parameters and join": partial(ddp_unused_parameters, join=True),
        "DDP, static graph": ddp_static_graph,
        "DDP, sparse embedding": partial(ddp_sparse_embedding, join=False),
        "DDP, sparse embedding and join": partial(ddp_sparse_embedding, join=True),
        "ZeRO": zero,
        "ZeRO in buckets": partial(zero, parameters_as_bucket_view=True),
        "ZeRO and join": partial(zero, join=True),
        "GPipe": partial(pipeline, "ScheduleGPipe"),
        "1F1B": partial(pipeline, "Schedule1F1B"),
        "interleaved 1F1B": partial(pipeline, "ScheduleInterleaved1F1B", 2),
        "async_save": partial(async_save, folder / "first"),
        "async_save while training": partial(async_save_while_training, folder / "second"),
        "profiler": profiled,
        "profiler, through comm()": profiled_through_comm,
    }
