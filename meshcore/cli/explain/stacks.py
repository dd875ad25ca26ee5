"""Puts the merged stacks in order, and shortens them for reading."""

import re
from collections.abc import Collection, Sequence
from itertools import groupby

from meshcore._watchdog.evidence_file import EvidenceFile, Frame, Stack

#: The paths are the job's, and this machine may have neither its Python nor its torch.
_INSTALLED = re.compile(r".*/(?:(?:site|dist)-packages|lib/python3\.\d+t?)/")
#: Of a run of frames outside the user's code, this many are shown at each end.
_RUN_ENDS = 2
_MAX_FRAMES = 24


def in_order(evidence: EvidenceFile, at_fault: Collection[int]) -> list[Stack]:
    """The ranks at fault come first, and then the stacks that fewest ranks share."""
    faulty = set(at_fault)
    return sorted(
        evidence.stacks,
        key=lambda s: (not s.is_main, faulty.isdisjoint(s.ranks), s.is_native, len(s.ranks)),
    )


def describe(frames: Sequence[Frame], *, show_all: bool) -> list[str]:
    """A line for each frame, innermost first."""
    if show_all:
        return [_describe(frame, frame[0]) for frame in frames]
    lines = []
    for is_own, grouped in groupby(frames, _is_own):
        run = [_describe(frame, _INSTALLED.sub("", frame[0])) for frame in grouped]
        lines += run if is_own else _without_middle(run, _RUN_ENDS)
    return _without_middle(lines, _MAX_FRAMES // 2)


def _is_own(frame: Frame) -> bool:
    file = frame[0]
    return file.endswith(".py") and not _INSTALLED.match(file)


def _describe(frame: Frame, file: str) -> str:
    _, line, function = frame
    return f"{file}:{line} in {function}" if line else f"{file} in {function}"


def _without_middle(lines: list[str], ends: int) -> list[str]:
    if len(lines) <= 2 * ends + 1:
        return lines
    return [*lines[:ends], f"... {len(lines) - 2 * ends:,} more", *lines[-ends:]]
