"""Medians of contenders that take turns, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def in_turns(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    calls: int = 1,
    align: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """Seconds for one call of each, in each round. A turn ends with `align`, such as a barrier."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            began = time.perf_counter()
            for _ in range(calls):
                call()
            align()
            samples[name].append((time.perf_counter() - began) / calls)
    return samples


def medians(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    calls: int = 1,
    align: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    samples = in_turns(contenders, rounds, calls, align)
    return {name: statistics.median(times) for name, times in samples.items()}
