"""Checks of order, of groups side by side, and of how a group fails and ends."""

import gc
import os
import signal
import threading
import time
from pathlib import Path

import torch

import meshcore
from meshcore._comm.communicator import group_of
from meshcore.testing._trial import BrokenContractError, Trial, require, require_same_bits

_SHORT_TIMEOUT = 1.5
# Allows for the diagnosis, on a busy machine.
_LATEST_ERROR = 10.0


def _values(trial: Trial, *values: float) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device=trial.device)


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
    for dtype in (torch.float32, torch.bfloat16):
        for count in (1001, 100_003):
            generator = torch.Generator().manual_seed(trial.rank)
            t = torch.randn(count, generator=generator).to(trial.device, dtype)
            comm.all_reduce(t)
            first = t.clone()
            comm.broadcast(first, 0)
            require_same_bits(t, first, f"all_reduce of {dtype} must give all ranks the same bits")


def check_async_order(trial: Trial) -> None:
    comm, rank, size = trial.mesh().comm(), trial.rank, trial.size
    tensors = [_values(trial, rank + step).repeat(50_000 // (step + 1) ** 4) for step in range(8)]
    works = [comm.all_reduce(t, async_op=True) for t in tensors]
    for step in reversed(range(8)):
        works[step].wait()  # type: ignore[union-attr]
        expected = torch.full_like(tensors[step], sum(range(size)) + step * size)
        require_same_bits(tensors[step], expected, f"all_reduce number {step} of 8 in flight")


def check_message_order(trial: Trial) -> None:
    comm, last = trial.mesh().comm(), trial.size - 1
    works, boxes = [], [_values(trial, -1, -1) for _ in range(6)]
    if trial.rank == 0:
        works = [comm.send(_values(trial, n, n), last, async_op=True) for n in range(6)]
    elif trial.rank == last:
        works = [comm.recv(box, 0, async_op=True) for box in boxes]
    for work in works:
        work.wait()  # type: ignore[union-attr]
    if trial.rank == last:
        sent = torch.arange(6.0).repeat_interleave(2)
        require_same_bits(torch.cat(boxes), sent, "messages must arrive in the order of sending")

    comm.barrier()

    # On a stream, an operation cannot overtake an earlier one.
    if getattr(meshcore.get_backend(trial.backend), "stream_ordered", False):
        return
    box, total = _values(trial, -1), _values(trial, 1)
    early = comm.recv(box, 0, async_op=True) if trial.rank == last else None
    comm.all_reduce(total)
    require_same_bits(total, _values(trial, trial.size), "all_reduce while a recv is pending")
    if trial.rank == 0:
        comm.send(_values(trial, 7), last)
    elif early is not None:
        early.wait()
        require_same_bits(box, _values(trial, 7), "a recv that was posted before an all_reduce")


def check_groups(trial: Trial) -> None:
    everyone = list(range(trial.size))
    grids = [
        everyone[::-1],
        everyone[1:] + everyone[:1],
        everyone[:-1],
        everyone[1:],
        everyone[::2],
    ]
    meshes = [(grid, trial.mesh(grid)) for grid in grids]
    for grid, mesh in meshes * 2:
        if trial.rank in grid:
            found = _values(trial, *[-1] * len(grid))
            mesh.comm().all_gather(found, _values(trial, trial.rank))
            require_same_bits(found, _values(trial, *grid), f"all_gather in the group {grid}")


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
        mesh.comm().all_reduce(_values(trial, 1), async_op=True).wait()  # type: ignore[union-attr]
        mesh.comm().barrier()


def check_close(trial: Trial) -> None:
    cycles = 3
    _use_and_close(trial, 0)  # Libraries start their lasting threads on first use.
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


def _stay_until_others_finish(trial: Trial, absent: int | None = None) -> None:
    (trial.folder / f"finished-{trial.rank}").touch()
    awaited = [trial.folder / f"finished-{r}" for r in range(trial.size) if r != absent]
    while not all(path.exists() for path in awaited):
        time.sleep(0.05)


def _expect_failure(trial: Trial, call: object, kind: type[Exception], situation: str) -> None:
    assert callable(call)
    culprit, began = trial.size - 1, time.monotonic()
    try:
        call()
    except meshcore.CommError as error:
        took = time.monotonic() - began
        require(took < _LATEST_ERROR, f"{situation}, the error came only after {took:.0f} s.")
        require(isinstance(error, kind), f"{situation}, {kind.__name__} was due, not {error!r}.")
        require(error.ranks == (culprit,), f"{situation}, the blame was misplaced: {error}")
    else:
        raise BrokenContractError(f"{situation}, the call returned as if all were well.")


def _on_stream(trial: Trial) -> bool:
    """There, a failure ends the process from the native watchdog, and no call raises."""
    on_stream = getattr(meshcore.get_backend(trial.backend), "stream_ordered", False)
    trial.tally["unsupported"] += on_stream
    return on_stream


def check_timeouts(trial: Trial) -> None:
    if _on_stream(trial):
        return
    last = trial.size - 1
    meshes = [trial.mesh(share=False) for _ in range(2)]
    for mesh in meshes:
        mesh.set_timeout(_SHORT_TIMEOUT)
    first, second = (mesh.comm() for mesh in meshes)
    if trial.rank != last:
        situation = f"with a timeout of {_SHORT_TIMEOUT} s and rank {last} stalled"
        calls = (
            lambda: first.all_reduce(_values(trial, 1)),
            lambda: second.recv(_values(trial, 1), last),
        )
        for call in calls:
            _expect_failure(trial, call, meshcore.CommTimeoutError, situation)
    _stay_until_others_finish(trial)


def check_close_unblocks(trial: Trial) -> None:
    if _on_stream(trial):
        return
    comm = trial.mesh().comm()
    if trial.rank == 0:
        threading.Timer(0.3, trial.world.close, kwargs={"abort": True}).start()
        began = time.monotonic()
        try:
            comm.recv(_values(trial, 0), 1)
        except meshcore.ClosedError:
            took = time.monotonic() - began
            require(took < _LATEST_ERROR, f"close() unblocked a receive only after {took:.0f} s.")
        else:
            raise BrokenContractError("a receive that close() cut short returned as if complete.")
    _stay_until_others_finish(trial)


def check_dead_peer(trial: Trial) -> None:
    if not meshcore.get_backend(trial.backend).survives_peer_death:
        trial.tally["unsupported"] += 1
    elif not _on_stream(trial):
        mesh, last = trial.mesh(timeout=5), trial.size - 1
        mesh.comm().barrier()
        if trial.rank == last:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        situation = f"with rank {last} dead"
        _expect_failure(
            trial, lambda: mesh.comm().all_reduce(_values(trial, 1)), meshcore.CommError, situation
        )
        _stay_until_others_finish(trial, absent=last)
