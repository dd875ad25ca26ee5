"""Kills, stalls and disagreements at random ranks and moments. `make faults` runs it."""

import argparse
import contextlib
import io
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


def job(rank, fault, culprit, moment, delay):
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


def trial(seed):
    draw = random.Random(seed)
    fault, culprit = draw.choice(FAULTS), draw.randrange(SIZE)
    moment = draw.choice(
        {"other mesh": range(2), "other call": range(2, MOMENTS)}.get(fault, range(MOMENTS))
    )
    delay = draw.uniform(0, 0.05)
    disagrees = fault.startswith("other")
    try:
        found = outcomes(
            SIZE,
            lambda rank: job(rank, fault, culprit, moment, delay),
            env=lambda rank: {
                "MESHCORE_CHECK": int(fault == "other call"),
                "MESHCORE_SHM": seed % 2,
            },
            unawaited=[] if disagrees else [culprit],
            deadline=45,
        )
        kind = meshcore.MismatchError if disagrees else meshcore.CommError
        for rank, outcome in enumerate(found):
            if rank != culprit or disagrees:
                right = isinstance(outcome.error, kind) and outcome.error.ranks == (culprit,)
                assert right, f"rank {rank} got {outcome.error!r}"
    except AssertionError as error:
        print(f"seed {seed}, {fault} of rank {culprit} at {moment}: {error}", file=sys.stderr)
        return fault, False
    return fault, True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=120)
    parser.add_argument("--at-once", type=int, default=3)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.trials)
    with ThreadPoolExecutor(options.at_once) as pool, contextlib.redirect_stdout(io.StringIO()):
        results = Counter(pool.map(trial, seeds))
    for fault in FAULTS:
        print(f"{fault:18} {results[fault, True]:3} right {results[fault, False]:3} wrong")
    servers = psutil.Process().children()  # The fork server and its resource tracker.
    left = [child for server in servers for child in server.children(recursive=True)]
    print(f"processes left: {len(left)}")
    return bool(left) or any(not right for _, right in results)


if __name__ == "__main__":
    sys.exit(main())
