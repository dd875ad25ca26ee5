"""Keeping TCPStore off DNS.

Each connection looks up its server's name, only to log it, and stalls for as long as DNS does.
After one failed lookup, torch makes no more in the process. So we make one fail, at once.
"""

import ctypes
import functools
import socket
from pathlib import Path

import torch

from meshcore._util.threads import ThreadPool

_ERRORS_ONLY = 2


@functools.cache
def stop_name_lookups() -> None:
    threads = ThreadPool("dial")  # Its thread can look up no name afterwards, and so is not reused.
    failing = threads.submit(_fail_one_lookup)
    # These names exist only with glibc and in torch's usual builds. Elsewhere, lookups go on.
    if not isinstance(failing.exception(), AttributeError | OSError | ValueError):
        failing.result()
    threads.close()


def _fail_one_lookup() -> None:
    libc = ctypes.CDLL(None)
    libc.__res_state.restype = ctypes.POINTER(ctypes.c_int)
    libc.__res_init()
    libc.__res_state()[1] = 0  # `_res.retry` of resolver(3), for this thread alone.

    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    log_level = ctypes.c_int.in_dll(c10, "FLAGS_caffe2_log_level")
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    usual, log_level.value = log_level.value, _ERRORS_ONLY
    try:
        torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
        )
    finally:
        log_level.value = usual
