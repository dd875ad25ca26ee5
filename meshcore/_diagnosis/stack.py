"""Where in the user's code a rank is."""

import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

import torch

_TORCH = f"{Path(torch.__file__).parent}/"
_LIBRARIES = (_TORCH, f"{Path(__file__).parents[1]}/", "<frozen")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def locate(thread: int, crash: BaseException | None) -> tuple[str | None, bool]:
    """Where a thread is, or where it raised `crash`, and whether that is inside torch."""
    frames: list[tuple[FrameType, int]] = []
    if crash is not None:
        frames = list(traceback.walk_tb(crash.__traceback__))[::-1]
    elif frame := sys._current_frames().get(thread):
        frames = list(traceback.walk_stack(frame))
    own_code = (
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in frames
        if not _is_library(frame.f_code.co_filename)
    )
    return next(own_code, None), bool(frames) and frames[0][0].f_code.co_filename.startswith(_TORCH)


def _is_library(path: str) -> bool:
    standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
    return standard or path.startswith(_LIBRARIES)
