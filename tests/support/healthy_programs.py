"""Healthy programs of many kinds, on 2 ranks. Each records everything that it can observe."""

import gzip
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def train(module, forward=None):
    optimizer, losses = torch.optim.SGD(module.parameters(), lr=0.1), []
    for step in range(3):
        loss = (
            (module if forward is None else forward)(torch.full((2, 4), float(step)))
            .square()
            .mean()
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def summed(group=None):
    dist.all_reduce(t := torch.full((1,), RANK + 1.0), group=group)
    return t.item()


def ddp():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    hooked = nn.parallel.DistributedDataParallel(model())
    hooked.register_comm_hook(None, fp16_compress_hook)
    return train(nn.parallel.DistributedDataParallel(model())), train(hooked)


def fsdp_with_tp():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    found = []
    for shape in ((2, 1), (1, 2)):
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        split = parallel.parallelize_module(model(), mesh["tp"], plan)
        found.append(train(fully_shard(split, mesh=mesh["dp"])))
    return found


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage, losses = PipelineStage(model(), RANK, 2, torch.device("cpu")), []
    schedule, batch = Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss), torch.ones(4, 4)
    schedule.step(target=batch, losses=losses) if RANK else schedule.step(batch)
    return [loss.item() for loss in losses]


def compiled():
    from torch._dynamo.utils import counters

    def whole(t):
        dist.all_reduce(t)
        return t + 1

    def with_breaks(t):
        work = dist.all_reduce(t * 2, async_op=True)
        t = t + 1
        work.wait()
        dist.barrier()
        (t.detach().requires_grad_() * 2).sum().backward()
        return t * 3

    def compiled_step():
        module = model()
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        module(torch.ones(4)).sum().backward()
        torch.compile(lambda: optimizer.step(), backend="eager")()
        return module[0].bias.tolist()

    found = []
    wrapped = nn.parallel.DistributedDataParallel(model())
    for run in (
        lambda: torch.compile(whole, backend="aot_eager", fullgraph=True)(torch.ones(1)).item(),
        lambda: torch.compile(with_breaks, backend="aot_eager")(torch.ones(1)).item(),
        lambda: train(wrapped, torch.compile(wrapped, backend="aot_eager")),
        compiled_step,
    ):
        counters.clear()
        found.append((run(), sum(counters["graph_break"].values()), dict(counters["stats"])))
    return found


def fake_tensors():
    from torch._subclasses.fake_tensor import FakeTensorMode

    if RANK == 0:
        with FakeTensorMode():
            dist.all_reduce(torch.ones(3))
    with torch.inference_mode():
        return summed()


def forms_of_calls():
    sparse, objects = torch.eye(2).to_sparse(), [None, None]
    dist.all_reduce(sparse)
    dist.all_gather_object(objects, RANK)
    dist.monitored_barrier()
    t = torch.zeros(1)
    sender = dist.recv(t, tag=3) if RANK else dist.send(t + 5, 1, tag=3)
    try:
        dist.all_reduce(torch.ones(1), op=dist.ReduceOp.BAND)
    except RuntimeError as error:
        objects.append((type(error), str(error)))
    return sparse.to_dense().tolist(), objects, sender, t.item(), summed()


def forks():
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    found = [batch.item() for batch in loader]
    child = multiprocessing.get_context("fork").Process(target=sys.exit, args=[5])
    child.start()
    child.join()
    try:
        found.append(os.wait())
    except ChildProcessError:
        found.append("no child")
    return found, child.exitcode, summed()


def signal_handlers():
    seen = []
    for number in (signal.SIGTERM, signal.SIGALRM):
        seen.append(signal.signal(number, lambda number, _: seen.append(number)))
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    sums = {summed() for _ in range(100)}
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.raise_signal(signal.SIGTERM)
    return sorted(set(seen)), sums


def many_threads():
    def work(group):
        sums.extend(summed(group) for _ in range(30))

    sums = []
    threads = [threading.Thread(target=work, args=[dist.new_group()]) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return len(sums), set(sums)


def python_work():
    class Counted(dist.Work):
        def wait(self, timeout=None):
            return "waited"

    return Counted().wait(), pickle.loads(pickle.dumps(sys.exit)) is sys.exit


def end(how):
    """The file is written only when the interpreter frees it."""
    log = gzip.open(FOLDER / f"{RANK}.gz", "wt")  # noqa: SIM115
    log.write("the last line")
    summed()
    time.sleep(0.5)
    if how == "raise":
        raise KeyError("on every rank")
    if how == "message":
        sys.exit("diverged")
    if how == "at once":
        os._exit(0)
    if how == "destroy":
        dist.destroy_process_group()


dist.init_process_group("gloo")
results = {name: globals()[name]() for name in sys.argv[3:]}
(FOLDER / f"{RANK}.results").write_text("\n".join(map(repr, results.items())))
end(sys.argv[2])
