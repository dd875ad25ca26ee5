"""Makes a device lag behind its host, so that a missing stream wait gives wrong values."""

import contextlib
import functools
import time
from collections.abc import Iterator

import torch
from torch import Tensor

_LAG = 0.01  # Seconds.
_LARGEST_SIDE = 8192


def has_streams(device: torch.device) -> bool:
    return device.index is not None and torch.accelerator.is_available()


@contextlib.contextmanager
def side_stream(device: torch.device, *, wanted: bool) -> Iterator[None]:
    """A backend must use the current stream, and not the default one."""
    with torch.Stream(device) if wanted else contextlib.nullcontext():
        yield


def late_copy(t: Tensor, rank: int) -> Tensor:
    """A copy that is made only after a slow kernel. Ranks lag by different times."""
    copy, square = torch.zeros_like(t), _slow_square(t.device)
    for _ in range(1 + rank % 2):
        torch.mm(square, square)
    return copy.copy_(t)


@functools.cache
def _slow_square(device: torch.device) -> Tensor:
    """A matrix that the device takes a while to multiply."""
    side = 128
    while True:
        square = torch.zeros(side, side, device=device)
        fastest = min(_time_product(square) for _ in range(2))
        if fastest >= _LAG or side >= _LARGEST_SIDE:
            return square
        side = side * 3 // 2


def _time_product(square: Tensor) -> float:
    began = time.perf_counter()
    torch.mm(square, square)
    torch.accelerator.current_stream(square.device).synchronize()
    return time.perf_counter() - began
