"""Times several backends in turns, so that a noisy machine affects them equally."""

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
    case: Case, calls: Mapping[str, Callable[[], object]], control: Communicator, rounds: int
) -> list[Row]:
    """Collective. The communicator `control` synchronizes the ranks and combines their timings."""
    device = case.t.device

    def over_ranks(values: object, op: str) -> torch.Tensor:
        found = torch.tensor(values, device=device)
        control.all_reduce(found, op)
        return found.cpu()

    def seconds_each(call: Callable[[], object], count: int) -> float:
        control.barrier()
        call()  # An untimed call aligns the ranks as closely as this backend does.
        _synchronize(device)
        began = time.perf_counter()
        for _ in range(count):
            call()
        _synchronize(device)
        return (time.perf_counter() - began) / count

    def calls_in_a_round(call: Callable[[], object]) -> int:
        count = 1
        while True:  # Take the faster of two trials, since first calls are slow.
            trials = over_ranks([seconds_each(call, count) for _ in range(2)], "max")
            needed = _ROUND / float(trials.min())
            if needed < 8 * count:
                return max(int(needed), 1)
            count *= 8

    wrong = over_ranks([case.count_wrong(call) for call in calls.values()], "sum").tolist()
    counts = list(map(calls_in_a_round, calls.values()))
    samples = [list(map(seconds_each, calls.values(), counts)) for _ in range(rounds)]
    medians = over_ranks(samples, "max").median(0).values
    if case.operation == "send":
        medians /= 2  # A call is a round trip.
    rows = []
    for name, seconds, wrong_count in zip(calls, medians.tolist(), wrong, strict=True):
        bandwidth = case.nbytes / seconds / 1e9
        speeds = 1e6 * seconds, bandwidth, bandwidth * case.bus_factor
        rows.append(Row(case.operation, case.nbytes, name, *speeds, wrong_count))
    return rows


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device.type).synchronize()
