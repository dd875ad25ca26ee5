"""What the watchdog costs a healthy job on Gloo. One job runs with and without it, in turns."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from training import demo_on

import meshcore

ROUNDS, CALLS = 31, 3000


def timed(work: Callable[[], object], calls: int) -> float:
    dist.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - began) / calls


def processor_time(work: Callable[[], object], calls: int) -> float:
    began = time.thread_time()
    for _ in range(calls):
        work()
    return (time.thread_time() - began) / calls


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def watch() -> meshcore.Watchdog:
    watchdog = meshcore.watch(warn_after=300)
    time.sleep(0.7)  # Keep the monitor's start-up out of the timings.
    return watchdog


def per_call(name: str, new_group: Callable[[], Any]) -> None:
    """In this thread's processor time. A group keeps its hooks, so each turn has a new one."""
    t, costs, plain = torch.zeros(256), [], []
    for _ in range(ROUNDS // 2):
        call = partial(dist.all_reduce, t, group=new_group())
        plain.append(processor_time(call, CALLS))
        watchdog = watch()
        costs.append(processor_time(call, CALLS) - plain[-1])
        watchdog.stop()
    cost, usual = 1e6 * statistics.median(costs), 1e6 * statistics.median(plain)
    say(f"a call {name}: {cost:.1f} µs more, on {usual:.1f} µs unwatched.")


def per_calls() -> None:
    def create(store: Any, rank: int, size: int, timeout: Any) -> Any:
        return getattr(torch._C._distributed_c10d, "FakeProcessGroup")._create_internal(rank, size)  # noqa: B009

    dist.Backend.register_backend("idle", create, devices=["cpu"])
    per_call("on a backend that does nothing", partial(dist.new_group, backend="idle"))
    per_call("on Gloo, in a group of one rank", lambda: dist.new_subgroups(1)[0])


def per_step() -> None:
    step, ratios, noise = demo_on("gloo"), [], []
    timed(step, 2)
    for _ in range(ROUNDS):
        before, watchdog = timed(step, 2), watch()
        step()  # A group's first call is looked up in torch's tables.
        watched = timed(step, 2)
        watchdog.stop()
        after = timed(step, 2)
        ratios.append(2 * watched / (before + after))
        noise.append(after / before)
    say(
        f"the demo's step: {statistics.median(ratios):.3f}x the time, where unwatched against "
        f"itself is {statistics.median(noise):.3f}x."
    )


def processor_seconds(process: psutil.Process) -> float:
    """More precise than psutil's count, which is in hundredths of a second."""
    paths = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


def is_our_monitor(process: psutil.Process) -> bool:
    try:
        ours = process.environ().get("MASTER_PORT") == os.environ["MASTER_PORT"]
        return ours and "_watchdog.monitor" in " ".join(process.cmdline())
    except psutil.Error:
        return False


def of_monitor() -> None:
    watch()
    t, own = torch.zeros(256), psutil.Process()
    group: Any = dist.new_subgroups(1)[0]
    monitor = next(filter(is_our_monitor, psutil.process_iter()))
    timed(lambda: dist.all_reduce(t, group=group), 5000)
    memory, used, began = own.memory_info().rss, processor_seconds(monitor), time.monotonic()
    timed(lambda: dist.all_reduce(t, group=group), 20_000)
    timed(lambda: dist.all_reduce(t), 100)
    share = (processor_seconds(monitor) - used) / (time.monotonic() - began)
    say(
        f"the monitor of {dist.get_world_size()} ranks: {monitor.memory_info().rss / 1e6:.0f} MB, "
        f"{share:.2%} of a core. A rank grew by {(own.memory_info().rss - memory) / 1e3:.0f} kB "
        "in 20,000 calls."
    )


def main() -> None:
    meshcore.init(device="cpu", backend="gloo")
    for measure in (per_calls, per_step) if dist.get_world_size() == 2 else (of_monitor,):
        measure()


if __name__ == "__main__":
    if meshcore.detect_launch().world_size > 1:
        main()
    else:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        for ranks in (2, 8):
            command = [*torchrun, f"--nproc-per-node={ranks}", __file__]
            subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)
