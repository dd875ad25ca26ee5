"""Faults at random ranks and steps of plain torch jobs, and jobs with none."""

import argparse
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import forkserver

from support.watched import KINDS, plain_job

SIZE, WARN_AFTER = 4, 6
JOBS = ("ddp", "hsdp", "pipeline", "trainer")
HEALTHY = ("uneven", "all busy", "straggler")


def trial(backend, seed):
    draw, jobs = random.Random(seed), JOBS if backend == "gloo" else JOBS[:3]
    name, culprit, step = jobs[seed % len(jobs)], draw.randrange(SIZE), draw.randrange(2, 8)
    faults = [f for f in KINDS if f != "skip backward" or name in ("ddp", "hsdp")]
    fault = draw.choice([*faults, *HEALTHY])
    flags = {"culprit": culprit, "step": step, "settings": {"warn_after": WARN_AFTER}}
    if backend == "nccl":
        flags |= {"backend": backend, "device": "cuda"}
    if fault in HEALTHY:
        flags |= {"steps": 12, "seconds": WARN_AFTER + 2}
    with plain_job(name, fault, SIZE, lambda rank: {"LOCAL_WORLD_SIZE": str(SIZE)}, **flags) as job:
        try:
            if fault in HEALTHY:
                assert (job.exit_codes(), job.faults()) == ([0] * SIZE, []), job.log()
            else:
                job.verdict(then=2)
                assert job.faults() == [(KINDS[fault], [culprit])], job.log()
        except AssertionError as error:
            print(f"seed {seed}, {fault} of rank {culprit} in {name}: {error}", file=sys.stderr)
            return fault, False
    return fault, True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--at-once", type=int, default=3)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    options = parser.parse_args()
    if options.backend == "nccl":  # Importing Inductor would make CUDA unusable in forks.
        forkserver.set_forkserver_preload(["torch._dynamo", "meshcore.testing", "support.watched"])
        forkserver.ensure_running()
    with ThreadPoolExecutor(options.at_once) as pool:
        seeds = range(options.first_seed, options.first_seed + options.trials)
        results = Counter(pool.map(partial(trial, options.backend), seeds))
    for fault in (*KINDS, *HEALTHY):
        print(f"{fault:16} {results[fault, True]:3} right {results[fault, False]:3} wrong")
    return any(not right for _, right in results)


if __name__ == "__main__":
    sys.exit(main())
