"""The environment variables that tell torch what to do when a NCCL call fails or times out."""

import math
import os
from datetime import timedelta

_MODE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_ABORT_ONLY = "2"
_NONBLOCKING = "TORCH_NCCL_USE_COMM_NONBLOCKING"


def ends_process() -> bool:
    return _mode() in ("1", "3")


def aborts_only() -> bool:
    return _mode() == _ABORT_ONLY


def prepare_to_survive(timeout: timedelta) -> None:
    """Overwrite the mode, because torchrun sets it to 1. Keep the user's other settings."""
    settings = {
        # The old engine's watchdog waits five times this long before it aborts each failed call.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
        # After a dump the watchdog sleeps for 8 minutes, and freeing the group would wait for it.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        # Creating a blocking communicator can neither time out nor be aborted.
        _NONBLOCKING: "1",
        # The old engine's timeout for creating a communicator. It is read only once.
        "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(math.ceil(timeout.total_seconds())),
    }
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    if not aborts_only():
        os.environ[_MODE] = _ABORT_ONLY


def blocking_for_timeouts(*, new_engine: bool, lazy: bool) -> bool | None:
    """The `blocking` value that lets an abort end a connecting call. None lets torch choose."""
    if new_engine:
        # The new engine holds a lock during a blocking call, and its abort waits for that lock.
        return None if _NONBLOCKING in os.environ else False
    # The old engine keeps polling a nonblocking communicator after an abort.
    return True if aborts_only() and not lazy else None


def _mode() -> str:
    return os.environ.get(_MODE, os.environ.get("NCCL_ASYNC_ERROR_HANDLING", "3")).strip()
