"""Recognising torch's waits in a stack, and its broken connections in an exception."""

import re
from pathlib import Path
from types import FrameType

import torch
import torch.distributed as dist

from meshcore._torch.compat import c10d, uses_private_names

_TORCH = f"{Path(torch.__file__).parent}/"
_COMMUNICATING = tuple(_TORCH + part for part in ("distributed/", "autograd/", "nn/parallel/"))
# Gloo and DDP raise a plain RuntimeError.
_BROKEN = re.compile(r"gloo/|Connection (?:closed|reset) by peer|NCCL (?:error|communicator was)")
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)


def in_torch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


def in_communicating_code(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_COMMUNICATING)


def in_c10d(frame: FrameType) -> bool:
    return frame.f_globals is vars(c10d())


@uses_private_names
def message_of(frame: FrameType) -> tuple[str, int] | None:
    """For a frame of `dist.send` or `dist.recv`: the group's name, and the peer's global rank."""
    if (
        not in_c10d(frame)
        or (end := {"send": "dst", "recv": "src"}.get(frame.f_code.co_name)) is None
    ):
        return None
    values, world = frame.f_locals, c10d()._world
    group = values.get("group") or world.default_pg
    peer, member = values.get(end), values.get(f"group_{end}")
    if group not in world.pg_names:
        return None
    if peer is None and member is not None:
        peer = list(world.pg_group_ranks[group])[member]
    return None if peer is None else (world.pg_names[group], int(peer))


def is_broken_connection(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or bool(_BROKEN.search(str(error)))


def is_timeout(error: BaseException) -> bool:
    return bool(_TIMED_OUT.search(str(error)))
