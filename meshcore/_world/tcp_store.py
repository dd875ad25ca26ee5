"""Opening a TCPStore without waiting for DNS."""

import contextlib
import ctypes
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from meshcore._threads import run_aside


def open_tcp_store(address: str, port: int, **settings: Any) -> "Future[Any]":
    """`address` must be numeric.

    A TCPStore looks up its server's name only to log it, which stalls where DNS does not answer.
    After one failed lookup, torch makes no more in this process.
    """

    def open_store() -> Any:
        _forbid_dns_on_this_thread()
        return dist.TCPStore(address, port, **settings)

    return run_aside("dial", open_store)


def _forbid_dns_on_this_thread() -> None:
    """glibc's `_res` is per thread, and its second field is the number of tries: resolver(3)."""
    with contextlib.suppress(AttributeError):
        libc = ctypes.CDLL(None)
        state = libc.__res_state
        state.restype = ctypes.POINTER(ctypes.c_int)
        if libc.__res_init() == 0:
            state()[1] = 0
