"""What this rank tells the others when they ask what it is doing. `blame` reads it."""

import sys
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from meshcore._comm.channel import Channel

_TORCH = str(Path(torch.__file__).parent) + "/"
_LIBRARIES = (_TORCH, str(Path(__file__).parents[1]) + "/", "<frozen")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_STUCK_ON_DEVICE = 1.0  # Seconds.


def pack(ranks: Sequence[int]) -> Any:
    """Most groups are evenly spaced, and large ones would otherwise swamp the store."""
    if len(ranks) > 2:
        even = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if even == ranks or (len(even) == len(ranks) and tuple(even) == tuple(ranks)):
            return {"range": [even.start, even.stop, even.step]}
    return list(ranks)


def unpack(packed: Any) -> Sequence[int]:
    return range(*packed["range"]) if isinstance(packed, dict) else list(packed)


def describe_groups(channels: Iterable[Channel]) -> dict[str, Any]:
    """Each group's counts, and the call that this rank waits in or failed in."""
    groups, waits = {}, []
    for channel in channels:
        ledger = channel.ledger
        sent, received = (
            {str(ledger.ranks[member]): count for member, count in dict(counts).items()}
            for counts in (ledger.sent, ledger.received)
        )
        groups[ledger.id] = {
            "members": pack(ledger.ranks),
            "collectives": ledger.collectives,
            "sent": sent,
            "received": received,
            # Gloo's own count mixes messages in, and then says nothing about who is behind.
            "issued": None if sent or received else channel.connection.operations_issued(),
        }
        if call := ledger.waiting or channel.connection.unfinished_call(_STUCK_ON_DEVICE):
            operation, number, dst, src = call
            wait = {
                "what": f"{operation} on {ledger.describe()}",
                "operation": operation,
                "group": ledger.id,
                "number": number,
                "dst": None if dst is None else ledger.ranks[dst],
                "src": None if src is None else ledger.ranks[src],
                "timed_out": ledger.timed_out,
                "interrupted": ledger.interrupted,
                "over": channel.ending is not None,
            }
            waits.append(wait)
    return {"groups": groups, "waits": sorted(waits, key=lambda wait: wait["over"])}


def describe_position(thread: int, crash: BaseException | None) -> dict[str, Any]:
    """Where a thread is, or where it raised `crash`."""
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
    return {
        "where": next(own_code, None),
        "in_torch": bool(frames) and frames[0][0].f_code.co_filename.startswith(_TORCH),
    }


def _is_library(path: str) -> bool:
    standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
    return standard or path.startswith(_LIBRARIES)
