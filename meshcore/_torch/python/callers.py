"""Facts that torch does not pass to a Python group, and that are read from its stack frames."""

import sys
from types import FrameType
from typing import Any

_SEARCHED_MODULES = ("meshcore.", "torch.distributed.")


def _frame_of(function: str) -> FrameType | None:
    """The search ends at the first frame that is neither ours nor torch.distributed's."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith(_SEARCHED_MODULES):
        if frame.f_code.co_name == function:
            return frame
        frame = frame.f_back
    return None


def batch_continues() -> bool:
    """Whether `batch_isend_irecv` has more messages to start. Needed only before torch 2.14."""
    if frame := _frame_of("batch_isend_irecv"):
        return frame.f_locals["p2p_op"] is not frame.f_locals["p2p_op_list"][-1]
    return False


def joinable() -> Any:
    """The model that is telling a `Join` context that it still has inputs, or None."""
    frame = _frame_of("notify_join_context")
    return frame.f_locals["joinable"] if frame else None


def sets_timeout() -> bool:
    return _frame_of("_set_pg_timeout") is not None


def asks_for_one_backend() -> bool:
    """Whether the group that torch is making has the same backend for all its device types."""
    frame = _frame_of("_new_process_group_helper")
    config = frame and frame.f_locals.get("backend_config")
    return config is not None and len(set(config.get_device_backend_map().values())) == 1
