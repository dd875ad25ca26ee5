"""What the tests of `World.shrink` share."""

import gc
import importlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import meshcore
from support.expect import SOON
from support.programs import ROOT
from support.ranks import outcomes

#: meshcore's calls raise the first, and torch's the second.
BROKEN = (meshcore.CommError, RuntimeError)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def survive(size, function, lost, **how):
    """What the other ranks return. It came too soon for them to have waited out a timeout."""
    found = outcomes(size, function, unawaited=lost, **how)
    found = [outcome for rank, outcome in enumerate(found) if rank not in lost]
    if error := next((outcome.error for outcome in found if outcome.error), None):
        raise error
    assert max(outcome.took + outcome.took_to_exit for outcome in found) < SOON
    return [outcome.value for outcome in found]


def without(size, *lost):
    return [rank for rank in range(size) if rank not in lost]


def meet(world):
    """Once this returns on any rank, no other needs it for what came before."""
    store = world._state.diagnoser.client
    store.call(lambda s: s.add("met", 1))
    while store.call(lambda s: s.add("met", 0)) < world.size:
        time.sleep(0.005)
    store.call(lambda s: s.add("seen", 1))
    while world.rank == 0 and store.call(lambda s: s.add("seen", 0)) < world.size:
        time.sleep(0.005)


def strike(world, fault, *culprits):
    """The culprits meet their fault once all ranks have come here."""
    meet(world)
    if world.rank in culprits:
        fault()


def members(world, own):
    """Every rank's `own`, through a new mesh, and for the default world through torch as well."""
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


def load_example(name):
    """As a module, and beside the examples that it imports."""
    sys.path.insert(0, str(ROOT / "examples"))
    return importlib.import_module(name)


def listening():
    return {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
