"""What the tests of `World.shrink` share."""

import gc
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import meshcore
from support.ranks import outcomes

#: meshcore's calls raise the first, and torch's the second.
BROKEN = (meshcore.CommError, RuntimeError)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def survive(size, function, lost, **how):
    """Run a job that loses the ranks in `lost`, and return the values of the other ranks."""
    found = outcomes(size, function, unawaited=lost, **how)
    found = [outcome for rank, outcome in enumerate(found) if rank not in lost]
    for outcome in found:
        if outcome.error:
            raise outcome.error
    return [outcome.value for outcome in found]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def file_barrier(folder, name, rank, size):
    """A barrier that needs neither a world nor a network."""
    (folder / f"{name}-{rank}").touch()
    wait_until(lambda: len(list(folder.glob(f"{name}-*"))) >= size)


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def wake(pid):
    wait_until(lambda: is_stopped(pid))
    os.kill(pid, signal.SIGCONT)


def shrink_port(world):
    return world._state.enrolment._listener.port


def without(size, *lost):
    return [rank for rank in range(size) if rank not in lost]


def meet(world):
    """A barrier on the store. A rank that is past it can die without failing an earlier call."""
    store = world._state.diagnoser.client
    store.call(lambda s: s.add("met", 1))
    while store.call(lambda s: s.add("met", 0)) < world.size:
        time.sleep(0.005)
    store.call(lambda s: s.add("seen", 1))
    while world.rank == 0 and store.call(lambda s: s.add("seen", 0)) < world.size:
        time.sleep(0.005)


def strike(world, fault, *culprits):
    """The culprits call `fault` once all ranks have come here."""
    meet(world)
    if world.rank in culprits:
        fault()


def members(world, own):
    """Gather every rank's `own` on a new mesh. On the default world, check torch's group too."""
    default = dist.is_initialized()
    mesh = meshcore.init_device_mesh("cpu", (-1,), world=None if default else world)
    assert mesh.world is world
    found = torch.empty(world.size, dtype=torch.int64)
    mesh.comm().all_gather(found, torch.tensor(own))
    if default:
        assert (dist.get_rank(), dist.get_world_size()) == (world.rank, world.size)
        dist.all_reduce(total := torch.tensor(own))
        assert total == found.sum()
    return found.tolist()


def fails(call):
    with pytest.raises(BROKEN) as raised:
        call()
    return raised.value


def holdings():
    """This process's threads, descriptors and shared memory, once they have settled."""

    def count():
        gc.collect()
        process, maps = psutil.Process(), Path("/proc/self/maps").read_text()
        return process.num_threads(), process.num_fds(), maps.count("/dev/shm/")

    deadline, last = time.monotonic() + 20, None
    while time.monotonic() < deadline:
        busy = any(thread.name == "meshcore-shrink" for thread in threading.enumerate())
        if (found := count()) == last and not busy:
            break
        last = found
        time.sleep(0.4)
    return found


def assert_no_leak(cycle, times=6):
    """A leak grows with every cycle. A peer's last connections may come and go, but do not."""
    cycle()
    before = holdings()
    for _ in range(times):
        cycle()
    after = holdings()
    assert all(now - then < times for then, now in zip(before, after, strict=True)), (before, after)


def listening():
    return {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
