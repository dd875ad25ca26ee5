"""The evidence file: all ranks' last calls and stacks, as gzipped JSON.

Users keep these files, so within a format, fields may be added but never changed. The types here
are therefore the file's own. It holds no variable's value, no exception's text and no environment.
"""

import contextlib
import glob
import gzip
import os
import re
import zlib
from collections.abc import Iterable
from typing import Literal

import msgspec

from meshcore._util.formatting import format_error
from meshcore.errors import MeshError

FORMAT = 1
_SUFFIX = ".evidence.gz"
_PART = re.compile(rf"(.*)\.part\d+{re.escape(_SUFFIX)}", re.DOTALL)

#: A file, a line and a function. A native frame has its library, and usually line 0.
Frame = tuple[str, int, str]
CallState = Literal["unfinished", "finished", "failed", "issued"]


class Channel(msgspec.Struct, frozen=True):
    """Calls that its members number alike: a group's collectives, or messages to one rank."""

    label: str
    #: Each item holds the arguments of a `range`.
    members: list[tuple[int, int, int]]

    def ranks(self) -> list[int]:
        return [rank for span in self.members for rank in range(*span)]


class Call(msgspec.Struct, frozen=True, array_like=True, gc=False):
    channel: str
    number: int
    operation: str
    #: Such as "544 x float32".
    size: str
    #: What must be equal in all members' calls with this number.
    signature: str
    where: str
    #: "issued" means that its end was not recorded.
    state: CallState
    #: In microseconds since 1970, by its host's clock. `ended` is 0 for an unfinished call.
    began: int
    ended: int


class RankCalls(msgspec.Struct, frozen=True):
    rank: int
    host: str
    pid: int
    steps: int
    #: How many calls it has made on each channel.
    counts: dict[str, int]
    #: Oldest first.
    calls: list[Call]


class Stack(msgspec.Struct, frozen=True):
    """A stack that these ranks have in common."""

    ranks: list[int]
    thread: str
    #: Whether the thread is the one that makes the rank's calls.
    is_main: bool
    is_native: bool
    #: Innermost first.
    frames: tuple[Frame, ...]


class EvidenceFile(msgspec.Struct, frozen=True):
    format: int
    #: In microseconds since 1970.
    time: int
    size: int
    channels: dict[str, Channel]
    ranks: list[RankCalls]
    stacks: list[Stack]


class _Header(msgspec.Struct):
    format: int


def merge(parts: Iterable[EvidenceFile]) -> EvidenceFile:
    """Join the evidence of one or more hosts. Equal stacks become one."""
    channels: dict[str, Channel] = {}
    ranks: dict[int, RankCalls] = {}
    stacks: dict[object, Stack] = {}
    time = size = 0
    for part in parts:
        time, size = max(time, part.time), max(size, part.size)
        channels |= part.channels
        ranks |= {calls.rank: calls for calls in part.ranks}
        for stack in part.stacks:
            empty = msgspec.structs.replace(stack, ranks=[])
            stacks.setdefault((stack.is_main, stack.frames), empty).ranks.extend(stack.ranks)
    for stack in stacks.values():
        stack.ranks[:] = sorted(set(stack.ranks))
    in_order = [ranks[rank] for rank in sorted(ranks)]
    return EvidenceFile(FORMAT, time, size, channels, in_order, list(stacks.values()))


def encode(evidence: EvidenceFile) -> bytes:
    return gzip.compress(msgspec.json.encode(evidence), compresslevel=3)


def decode(packed: bytes) -> EvidenceFile:
    """Raises `ValueError` with the reason if that is impossible."""
    try:
        plain = gzip.decompress(packed)
        found = msgspec.json.decode(plain, type=_Header).format
        if found == FORMAT:
            return msgspec.json.decode(plain, type=EvidenceFile)
    except (OSError, EOFError, zlib.error, msgspec.MsgspecError, UnicodeError) as error:
        raise ValueError(f"it is damaged ({format_error(error)})") from None
    raise ValueError(f"it has format {found}, which needs a later release of meshcore")


def path_beside(report: str, name: str, part: int | None = None) -> str:
    """Hosts that cannot reach one another each write a `part` under one `name`."""
    return f"{report}.{name}{'' if part is None else f'.part{part}'}{_SUFFIX}"


def parts_of(path: str) -> list[str]:
    """The files that exist, and hold the same fault's evidence as `path`."""
    match = _PART.fullmatch(path)
    pattern = f"{glob.escape(match[1])}.part*{_SUFFIX}" if match else glob.escape(path)
    return sorted(glob.glob(pattern))


def write(encoded: bytes, path: str) -> None:
    """The file appears whole or not at all, so that a full disk is not left fuller."""
    unfinished = f"{path}.tmp"
    try:
        with open(unfinished, "xb") as file:
            file.write(encoded)
        os.rename(unfinished, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(unfinished)


def read(path: str) -> EvidenceFile:
    try:
        with open(path, "rb") as file:
            return decode(file.read())
    except OSError as error:
        raise MeshError(f"Cannot read the evidence in {path}: {error.strerror}.") from None
    except ValueError as error:
        raise MeshError(f"Cannot read the evidence in {path}: {error}.") from None
