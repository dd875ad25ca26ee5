"""Medians of contenders that take turns, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def medians(
    contenders: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1
) -> dict[str, float]:
    """Seconds for one call of each."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            began = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - began) / calls)
    return {name: statistics.median(times) for name, times in samples.items()}
