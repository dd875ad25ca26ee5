"""Opening a TCPStore without stalling on DNS."""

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
        _hurry_dns_on_this_thread()
        return dist.TCPStore(address, port, **settings)

    return run_aside("dial", open_store)


def _hurry_dns_on_this_thread() -> None:
    """One try of one second. glibc's `_res` is per thread, and begins with these: resolver(3).

    With no try at all, torch would warn of a failed lookup even where DNS works.
    """
    with contextlib.suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.__res_state.restype = ctypes.POINTER(ctypes.c_int)
        if libc.__res_init() == 0:
            state = libc.__res_state()
            state[0] = state[1] = 1
