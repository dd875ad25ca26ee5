"""Times contenders in turns, so that a noisy machine treats them alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from meshcore._comm.communicator import Communicator
from meshcore.cli.bench.cases import Case

_ROUND = 0.02  # Seconds.


@dataclass(frozen=True)
class Row:
    operation: str
    bytes: int
    backend: str
    #: The median over rounds of the slowest rank's time for one call. For `send`, one way.
    microseconds: float
    #: In GB/s, as nccl-tests defines them.
    algorithm_bandwidth: float
    bus_bandwidth: float
    #: How many elements were wrong, on all ranks together.
    wrong: int


def measure(
    case: Case, calls: Mapping[str, Callable[[], object]], referee: Communicator, rounds: int
) -> list[Row]:
    """Collective. `referee` carries the timings."""
    device = case.t.device

    def over_ranks(values: object, op: str) -> torch.Tensor:
        found = torch.tensor(values, device=device)
        referee.all_reduce(found, op)
        return found.cpu()

    def seconds_each(call: Callable[[], object], count: int) -> float:
        referee.barrier()
        call()  # Leaves the ranks as close together as this contender keeps them.
        _synchronize(device)
        began = time.perf_counter()
        for _ in range(count):
            call()
        _synchronize(device)
        return (time.perf_counter() - began) / count

    def calls_in_a_round(call: Callable[[], object]) -> int:
        count = 1
        while True:  # The least of two, since the first calls are slow and noise only adds.
            trials = over_ranks([seconds_each(call, count) for _ in range(2)], "max")
            if (needed := _ROUND / float(trials.min())) < 8 * count:
                return max(int(needed), 1)
            count *= 8

    wrong = over_ranks([case.count_wrong(call) for call in calls.values()], "sum").tolist()
    counts = list(map(calls_in_a_round, calls.values()))
    samples = [list(map(seconds_each, calls.values(), counts)) for _ in range(rounds)]
    medians = over_ranks(samples, "max").median(0).values / (1 + (case.operation == "send"))
    return [
        Row(case.operation, case.nbytes, name, 1e6 * seconds, speed, speed * case.bus_factor, bad)
        for name, seconds, bad in zip(calls, medians.tolist(), wrong, strict=True)
        for speed in [case.nbytes / seconds / 1e9]
    ]


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device.type).synchronize()
