"""Times several functions in turns, so that a noisy machine affects them equally."""

import statistics
import time
from collections.abc import Callable, Mapping


def in_turns(
    functions: Mapping[str, Callable[[], object]],
    rounds: int,
    calls: int = 1,
    align: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """Seconds for one call of each, in each round. A turn ends with `align`, such as a barrier."""
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, call in functions.items():
            began = time.perf_counter()
            for _ in range(calls):
                call()
            align()
            samples[name].append((time.perf_counter() - began) / calls)
    return samples


def medians(
    functions: Mapping[str, Callable[[], object]],
    rounds: int,
    calls: int = 1,
    align: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    samples = in_turns(functions, rounds, calls, align)
    return {name: statistics.median(times) for name, times in samples.items()}
