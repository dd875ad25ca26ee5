"""What the watchdog costs a healthy job on Gloo. One job runs with and without it, in turns."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist
from training import demo_on

import meshcore

ROUNDS = 41
# Two of the watchdog's ticks.
SECONDS_IN_A_TURN = 0.5


def timed(work: Callable[[], object], calls: int) -> float:
    time.sleep(0.1)  # For a watchdog that has just started.
    dist.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - began) / calls


def processor_seconds(threads: set[int]) -> float:
    """psutil's count is in hundredths of a second."""
    paths = (f"/proc/self/task/{thread}/schedstat" for thread in threads)
    return sum(int(open(path).read().split()[0]) for path in paths) / 1e9


def compare(name: str, work: Callable[[], object]) -> None:
    timed(work, 1)
    calls = torch.tensor(max(1, round(SECONDS_IN_A_TURN / timed(work, 3))))
    dist.broadcast(calls, 0)
    ratios, noise, shares = [], [], []
    for _ in range(ROUNDS):
        before = timed(work, int(calls))
        others = {thread.id for thread in psutil.Process().threads()}
        watchdog = meshcore.watch(warn_after=30)
        time.sleep(0.05)
        threads = {thread.id for thread in psutil.Process().threads()} - others
        used, began = processor_seconds(threads), time.perf_counter()
        watched = timed(work, int(calls))
        shares.append((processor_seconds(threads) - used) / (time.perf_counter() - began))
        watchdog.stop()
        after = timed(work, int(calls))
        ratios.append(2 * watched / (before + after))
        noise.append(after / before)
    if dist.get_rank() == 0:
        print(
            f"{name}: {statistics.median(ratios):.3f}x the time, where unwatched against itself is "
            f"{statistics.median(noise):.3f}x. Its threads use {statistics.median(shares):.2%} "
            "of a core."
        )


def main() -> None:
    meshcore.watch().stop()
    meshcore.init(device="cpu", backend="gloo")
    t = torch.zeros(256)
    compare("the demo's step", demo_on("gloo"))
    compare("1 KiB all_reduce", lambda: dist.all_reduce(t))
    compare("an idle rank", lambda: time.sleep(0.25))


if __name__ == "__main__":
    if meshcore.detect_launch().world_size > 1:
        main()
    else:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command = [*torchrun, "--nproc-per-node=2", __file__]
        subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)
