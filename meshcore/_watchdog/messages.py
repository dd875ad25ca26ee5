"""The messages between a rank and its monitor. Each is sent as one packet."""

import json
import socket
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from meshcore._diagnosis.stack import Place
from meshcore._diagnosis.verdict import Verdict
from meshcore._store.codec import convert, encode
from meshcore._store.identity import RankSet
from meshcore._watchdog.job_identity import JobIdentity
from meshcore._watchdog.report import ReportEntry
from meshcore._watchdog.settings import Settings

MAX_PACKET_BYTES = 2**18
#: Of a deeper stack, only the innermost frames are sent.
MAX_FRAMES = 5000


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int
    #: After a shrink: a key prefix that separates the job from the ranks that were left out.
    scope: str = ""
    #: After a shrink: the job's original store, if the launcher keeps it running.
    earlier: tuple[str, int] | None = None


@dataclass(frozen=True)
class Hello:
    """A rank's first message. It carries the descriptors of the call log and of standard error."""

    rank: int
    size: int
    #: How many default groups the process has made on this store.
    generation: int
    store: StoreAddress | None
    store_with_rank_zero: bool
    #: Whether all ranks are known to be on this host.
    one_host: bool
    settings: Settings
    script_folder: str
    #: The host's count at registration. A rank may be killed before its monitor first reads it.
    out_of_memory_kills: int
    identity: JobIdentity


@dataclass(frozen=True)
class Changed:
    """The settings or the store's address have changed."""

    settings: Settings
    store: StoreAddress | None


@dataclass(frozen=True)
class ChannelOpened:
    id: int
    #: The index of the call log's word that counts this channel's calls.
    word: int
    #: The same on all members.
    group_id: str
    #: Empty for calls that are on no group.
    label: str
    members: RankSet
    #: For point-to-point channels: the global rank of the peer.
    dst: int | None = None
    src: int | None = None
    has_collectives: bool = True
    on_stream: bool = False


@dataclass(frozen=True)
class ChannelsClosed:
    ids: list[int]


@dataclass(frozen=True)
class Left:
    """The rank has destroyed its default group or, if `final`, its script has ended."""

    final: bool
    #: The exception in flight, and where it was raised.
    error: str | None = None
    where: str | None = None
    interrupted: bool = False
    #: Whether a failed call caused the exception, and the verdict that the exception carries.
    from_call: bool = False
    verdict: Verdict | None = None
    #: The exception's traceback, innermost frame first.
    frames: tuple[Place, ...] = ()


@dataclass(frozen=True)
class Stopped:
    """The rank is no longer watched."""

    shrinking: bool = False


@dataclass(frozen=True)
class Thread:
    name: str
    #: Whether it is the thread that makes the rank's calls.
    is_main: bool
    #: Innermost first.
    frames: tuple[Place, ...]


def threads_of(
    stacks: Mapping[int, Sequence[Place]], names: Mapping[int, str], main: int | None
) -> tuple[Thread, ...]:
    """All threads but meshcore's own."""
    return tuple(
        Thread(names.get(ident, ""), ident == main, tuple(places[:MAX_FRAMES]))
        for ident, places in stacks.items()
        if not names.get(ident, "").startswith("meshcore")
    )


@dataclass(frozen=True)
class Stack:
    """A rank's reply to `Ask`."""

    where: str | None
    handling: str | None
    in_loader: bool
    threads: tuple[Thread, ...]


@dataclass(frozen=True)
class Welcome:
    """The monitor's reply to `Hello`."""

    pid: int


@dataclass(frozen=True)
class Ask:
    """Asks a rank where it is."""

    #: The thread that made the rank's last call.
    thread: int


@dataclass(frozen=True)
class Release:
    """Lets a rank that has sent `Left` exit."""


@dataclass(frozen=True)
class Notice:
    """A line of the report, for `on_fault`. With the kind "aborted", an `Abort` will follow."""

    entry: ReportEntry


@dataclass(frozen=True)
class Abort:
    """Orders a rank to exit, because a wait has reached `abort_after`."""


FromRank = Hello | Changed | ChannelOpened | ChannelsClosed | Left | Stopped | Stack
FromMonitor = Welcome | Ask | Release | Notice | Abort
_KINDS = {kind.__name__: kind for kind in get_args(FromRank | FromMonitor)}


def pack(message: FromRank | FromMonitor) -> bytes:
    """Stacks and lists of ranks fit a packet only if they are compressed."""
    return zlib.compress(encode([type(message).__name__, message]).encode(), 1)


def unpack(packet: bytes) -> Any:
    name, fields = json.loads(zlib.decompress(packet))
    return convert(fields, _KINDS[name])


def peer_of(connected: socket.socket) -> tuple[int, int]:
    """The process id and the user id of the socket's peer, as reported by the kernel."""
    layout = struct.Struct("=iII")
    raw = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    pid, user, _ = layout.unpack(raw)
    return pid, user
