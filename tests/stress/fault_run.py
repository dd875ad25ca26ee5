"""Kills, stalls and disagreements at random ranks and moments. `make faults` runs it."""

import argparse
import contextlib
import io
import itertools
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

import meshcore
from support.ranks import outcomes

SIZE, TIMEOUT, MOMENTS = 4, 3, 8
FAULTS = ("kill", "kill in mid-call", "freeze", "stall", "crash", "other mesh", "other call")


def recover(rank, stalls):
    """Each of `stalls` in turn is late for a step. All catch the error, and make a new mesh."""
    for late in stalls:
        mesh = meshcore.init_device_mesh("cpu", (2, 2), timeout=20)
        mesh.set_timeout(TIMEOUT)
        time.sleep(2 * TIMEOUT * (rank == late))
        try:
            t = torch.ones(1)
            for dim in (1, 0):
                mesh.comm(dim).all_reduce(t)
        except meshcore.CommError as error:
            assert error.ranks == (late,), f"while recovering, {error!r}"  # noqa: PT017
        else:  # On shm, what the others left behind can complete the late rank's calls.
            assert (rank, t.item()) == (late, SIZE), "a step succeeded without one of the ranks"
    if stalls:
        meshcore.init_device_mesh("cpu", (2, 2), timeout=20)


def job(rank, fault, culprit, moment, delay, stalls):
    """Moments 0 and 1 come before the two meshes, and the rest before a step each."""

    def strike(now):
        """Whether this rank is to disagree now."""
        if (rank, now) != (culprit, moment):
            return False
        if fault == "kill in mid-call":
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
        elif fault in ("kill", "freeze"):
            os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        elif fault == "stall":
            time.sleep(600)
        elif fault == "crash":
            raise ZeroDivisionError
        return fault.startswith("other")

    meshcore.init(timeout=20)
    recover(rank, stalls)
    for now in (0, 1):
        shape = (4, 1) if strike(now) else (2, 2)
        mesh = meshcore.init_device_mesh("cpu", shape, timeout=TIMEOUT + now / 10)
    for now in range(2, 10_000):
        op = "max" if strike(now) else "sum"
        t = torch.full((1 + now % 3 * 20_000,), float(rank + now))
        mesh.comm().all_reduce(torch.ones(1), op)
        for dim in (1, 0):
            mesh.comm(dim).all_reduce(t)
        assert t.unique().tolist() == [6 + 4 * now], "a wrong value"
        mesh.comm().sendrecv(t, t, (rank + 1) % SIZE, (rank - 1) % SIZE)


def trial(seed, recovers):
    draw = random.Random(seed)
    fault, culprit = draw.choice(FAULTS), draw.randrange(SIZE)
    moment = draw.choice(
        {"other mesh": range(2), "other call": range(2, MOMENTS)}.get(fault, range(MOMENTS))
    )
    delay = draw.uniform(0, 0.05)
    stalls = [draw.randrange(SIZE) for _ in range(draw.randint(1, 2) * recovers)]
    disagrees = fault.startswith("other")
    try:
        found = outcomes(
            SIZE,
            lambda rank: job(rank, fault, culprit, moment, delay, stalls),
            env=lambda rank: {
                "MESHCORE_CHECK": int(fault == "other call"),
                "MESHCORE_SHM": seed % 2,
            },
            unawaited=[] if disagrees else [culprit],
            deadline=60,
        )
        kind = meshcore.MismatchError if disagrees else meshcore.CommError
        for rank, outcome in enumerate(found):
            if rank != culprit or disagrees:
                right = isinstance(outcome.error, kind) and outcome.error.ranks == (culprit,)
                assert right, f"rank {rank} got {outcome.error!r}"
    except AssertionError as error:
        what = f"{fault} of rank {culprit} at {moment}, after the stalls {stalls}"
        print(f"seed {seed}, {what}: {error}", file=sys.stderr)
        return fault, recovers, False
    return fault, recovers, True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=120)
    parser.add_argument("--after-recovery", type=int, default=60, help="further trials")
    parser.add_argument("--at-once", type=int, default=3)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.trials + options.after_recovery)
    recovers = [False] * options.trials + [True] * options.after_recovery
    with ThreadPoolExecutor(options.at_once) as pool, contextlib.redirect_stdout(io.StringIO()):
        results = Counter(pool.map(trial, seeds, recovers))
    for again, fault in itertools.product((False, True), FAULTS):
        name = fault + ", after recovering" * again
        right, wrong = results[fault, again, True], results[fault, again, False]
        print(f"{name:36} {right:3} right {wrong:3} wrong")
    servers = psutil.Process().children()  # The fork server and its resource tracker.
    left = [child for server in servers for child in server.children(recursive=True)]
    print(f"processes left: {len(left)}")
    return bool(left) or any(not right for *_, right in results)


if __name__ == "__main__":
    sys.exit(main())
