"""Shrinking after kills and freezes at random ranks and moments. `make faults` runs it."""

import argparse
import os
import random
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

import meshcore
from support import trials
from support.ranks import outcomes
from support.shrinking import BROKEN, meet

SIZE, TIMEOUT, STEPS = 5, 4, 6
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


def step(mesh, own, members, number):
    """Sums by meshcore's calls and by torch's, and a message round the ring."""
    comm, size = mesh.comm(), len(members)
    t = torch.full((1 + number % 3 * 20_000,), float(2**own))
    expected = sum(2**member for member in members)
    for reduce in (
        comm.all_reduce,
        dist.all_reduce,
        lambda t: dist.all_reduce(t, group=mesh.get_group()),
    ):
        reduce(total := t.clone())
        assert total.unique().tolist() == [expected], "a wrong sum"
    comm.sendrecv(out := torch.empty_like(t), t, (comm.rank + 1) % size, (comm.rank - 1) % size)
    assert out.unique().tolist() == [2 ** members[comm.rank - 1]], "a wrong message"
    time.sleep(random.random() / 200)


def job(rank, faults):
    """Runs until the culprits are out, and some steps more. Returns who is left."""
    world, members = meshcore.init(), list(range(SIZE))
    meet(world)
    if rank in faults:
        fault, delay = faults[rank]
        threading.Timer(delay, os.kill, [os.getpid(), SIGNALS[fault]]).start()
    while True:
        try:
            mesh = meshcore.init_device_mesh("cpu", (-1,), timeout=TIMEOUT)
            assert mesh.comm().all_gather_object(members) == [members] * len(members), (
                "disagreement"
            )
            number = 0
            while (number := number + 1) <= STEPS or not set(members).isdisjoint(faults):
                step(mesh, rank, members, number)
            return members
        except BROKEN:
            world = world.shrink(timeout=TIMEOUT)
            members = [members[previous] for previous in world.previous_ranks]


def trial(seed):
    draw = random.Random(seed)
    culprits = draw.sample(range(SIZE), draw.choice([1, 1, 2]))
    culprits[0] = 0 if draw.random() < 0.25 and 0 not in culprits else culprits[0]
    faults, delay = {}, 0
    for culprit in culprits:  # The second often falls in the shrink that the first has caused.
        delay += draw.uniform(0.005, 0.3)
        faults[culprit] = draw.choice(["kill", "kill", "freeze"]), delay
    kind = " and ".join(fault for fault, _ in faults.values()) + ", with rank 0" * (0 in faults)
    survivors = [rank for rank in range(SIZE) if rank not in faults]
    try:
        found = outcomes(
            SIZE,
            lambda rank: job(rank, faults),
            env=lambda rank: {"MESHCORE_SHM": seed % 2, "MESHCORE_TIMEOUT": 2 * TIMEOUT},
            unawaited=culprits,
        )
        for rank in survivors:
            assert found[rank].value == survivors, f"rank {rank}: {found[rank]}"
    except AssertionError as error:
        print(f"seed {seed}, {faults}: {error}", file=sys.stderr)
        return kind, False
    return kind, True


if __name__ == "__main__":
    sys.exit(trials.run(trial, trials.parse(argparse.ArgumentParser(description=__doc__))))
