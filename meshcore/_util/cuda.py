"""Querying a CUDA event while another thread may be capturing a graph."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED, and the same in HIP.


def query_beside_captures(query: Callable[[], bool]) -> bool:
    """In the default mode, a query on any thread would fail and invalidate the capture.

    torch's own watchdog changes its thread's mode too, but torch has no binding for that.
    """
    exchange_mode, mode = _exchange_mode(), ctypes.c_int(_RELAXED)
    exchange_mode(ctypes.byref(mode))
    try:
        return query()
    finally:
        exchange_mode(ctypes.byref(mode))


@cache
def _exchange_mode() -> Any:
    import torch

    if torch.version.hip:
        # The search goes on in the libraries that this one links, among them the HIP runtime.
        return ctypes.PyDLL(torch._C.__file__).hipThreadExchangeStreamCaptureMode
    return ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
