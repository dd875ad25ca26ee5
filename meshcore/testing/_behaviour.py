"""Checks of the order of calls, of overlapping groups, and of closing."""

import gc
import os
import threading
import time
from pathlib import Path

import torch

import meshcore
from meshcore._comm.communicator import group_of
from meshcore.testing._trial import Trial, require, require_same_bits


def check_barrier(trial: Trial) -> None:
    comm = trial.mesh().comm()
    for late in range(trial.size):
        arrived = trial.folder / f"barrier-{trial.size}-{late}"
        if trial.rank == late:
            time.sleep(0.1)
            arrived.touch()
        comm.barrier()
        require(arrived.exists(), f"barrier let rank {trial.rank} pass before rank {late} came.")
    native = group_of(comm).connection.is_native("barrier", torch.uint8, None)
    trial.tally["native" if native else "derived"] += trial.size


def check_same_bits(trial: Trial) -> None:
    comm = trial.mesh().comm()
    for dtype in filter(trial.supports_dtype, (torch.float32, torch.bfloat16)):
        for count in (1001, 100_003):
            generator = torch.Generator().manual_seed(trial.rank)
            t = torch.randn(count, generator=generator).to(trial.device, dtype)
            comm.all_reduce(t)
            first = t.clone()
            comm.broadcast(first, 0)
            require_same_bits(t, first, f"all_reduce of {dtype} must give all ranks the same bits")


def check_async_order(trial: Trial) -> None:
    comm, rank, size = trial.mesh().comm(), trial.rank, trial.size
    tensors = [trial.values(rank + step).repeat(50_000 // (step + 1) ** 4) for step in range(8)]
    works = [comm.all_reduce(t, async_op=True) for t in tensors]
    for step in reversed(range(8)):
        works[step].wait()  # type: ignore[union-attr]
        expected = torch.full_like(tensors[step], sum(range(size)) + step * size)
        require_same_bits(tensors[step], expected, f"all_reduce number {step} of 8 in flight")


def check_message_order(trial: Trial) -> None:
    comm, last = trial.mesh().comm(), trial.size - 1
    works, buffers = [], [trial.values(-1, -1) for _ in range(6)]
    if trial.rank == 0:
        works = [comm.send(trial.values(n, n), last, async_op=True) for n in range(6)]
    elif trial.rank == last:
        works = [comm.recv(buffer, 0, async_op=True) for buffer in buffers]
    for work in works:
        work.wait()  # type: ignore[union-attr]
    if trial.rank == last:
        sent = torch.arange(6.0).repeat_interleave(2)
        require_same_bits(torch.cat(buffers), sent, "messages must arrive in the order of sending")

    comm.barrier()

    # On a stream, an operation cannot overtake an earlier one.
    if group_of(comm).on_stream:
        return
    buffer, total = trial.values(-1), trial.values(1)
    early = comm.recv(buffer, 0, async_op=True) if trial.rank == last else None
    comm.all_reduce(total)
    require_same_bits(total, trial.values(trial.size), "all_reduce while a recv is pending")
    if trial.rank == 0:
        comm.send(trial.values(7), last)
    elif early is not None:
        early.wait()
        require_same_bits(buffer, trial.values(7), "a recv that was posted before an all_reduce")


def check_groups(trial: Trial) -> None:
    all_ranks = list(range(trial.size))
    grids = [
        all_ranks[::-1],
        all_ranks[1:] + all_ranks[:1],
        all_ranks[:-1],
        all_ranks[1:],
        all_ranks[::2],
    ]
    meshes = [(grid, trial.mesh(grid)) for grid in grids]
    for grid, mesh in meshes * 2:
        if trial.rank in grid:
            found = trial.values(*[-1] * len(grid))
            mesh.comm().all_gather(found, trial.values(trial.rank))
            require_same_bits(found, trial.values(*grid), f"all_gather in the group {grid}")


def check_calls_do_not_block(trial: Trial) -> None:
    """On a stream, a call must return before the other members have made theirs."""
    comm, last = trial.mesh().comm(), trial.size - 1
    if not group_of(comm).on_stream:
        trial.tally["unsupported"] += 1
        return
    t, out = trial.values(1).repeat(trial.size), trial.values(0).repeat(trial.size)
    for late in (False, True):  # A library may load its kernels, or connect, in its first call.
        t.fill_(1)
        if late and trial.rank == last:
            in_time = trial.await_signals(*(f"returned-{r}" for r in range(last)), seconds=10)
            require(in_time, "a call blocked the host until the last member had made its own.")
            time.sleep(0.6)  # Meanwhile, meshcore polls the other ranks' calls for errors.
        comm.all_reduce(t)
        comm.all_to_all(out, t)
        comm.broadcast(out, last)
        comm.all_gather(t, out[:1])
        comm.reduce_scatter(out[:1], t)
        if late:
            trial.signal(f"returned-{trial.rank}")
        comm.barrier()
    require_same_bits(out[:1], trial.values(trial.size**2), "calls that were queued together")


def _resources() -> dict[str, int]:
    gc.collect()
    counts = {"Python threads": threading.active_count()}
    for name, folder in (("threads", "task"), ("open files", "fd")):
        if (listing := Path("/proc/self", folder)).is_dir():
            counts[name] = len(os.listdir(listing))
    return counts


def _use_and_close(trial: Trial, cycle: int) -> None:
    store = torch.distributed.FileStore(str(trial.folder / f"store-{cycle}"), -1)
    with meshcore.World(store, trial.rank, trial.size, device=trial.device, timeout=30) as world:
        shape = (trial.size,)
        mesh = meshcore.init_device_mesh("auto", shape, backend=trial.backend, world=world)
        mesh.comm().all_reduce(trial.values(1), async_op=True).wait()  # type: ignore[union-attr]
        mesh.comm().barrier()


def check_close(trial: Trial) -> None:
    cycles = 3
    _use_and_close(trial, 0)  # Libraries start their permanent threads on first use.
    before = _resources()
    for cycle in range(cycles):
        _use_and_close(trial, cycle + 1)
    deadline = time.monotonic() + 3
    while leaks := [
        f"{count - before[name]} {name}"
        for name, count in _resources().items()
        if count - before[name] >= cycles
    ]:
        require(time.monotonic() < deadline, f"closing {cycles} groups leaked {', '.join(leaks)}.")
        time.sleep(0.1)
