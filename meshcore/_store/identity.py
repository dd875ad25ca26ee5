"""How processes, hosts and sets of ranks are identified in the store."""

import contextlib
import hashlib
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshcore._util.formatting import format_list, format_ranks


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def host_id() -> str:
    """Equal for processes that share a loopback interface. Containers may share only a name."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Linux only.
        facts += [
            Path("/proc/sys/kernel/random/boot_id").read_text(),
            os.readlink("/proc/self/ns/net"),
        ]
    return digest(facts)


@dataclass(frozen=True)
class Process:
    rank: int
    #: Empty if the rank has never reported it.
    host: str = ""
    pid: int = 0
    host_id: str = ""

    @classmethod
    def current(cls, rank: int) -> "Process":
        return cls(rank, socket.gethostname(), os.getpid(), host_id())

    def __str__(self) -> str:
        return (
            f"rank {self.rank} ({self.host}, pid {self.pid})" if self.host else f"rank {self.rank}"
        )


def format_hosts(processes: Iterable[Process]) -> str:
    return format_list(dict.fromkeys(process.host for process in processes))


def format_ranks_with_hosts(processes: Sequence[Process]) -> str:
    return f"{format_ranks(process.rank for process in processes)} ({format_hosts(processes)})"


@dataclass(frozen=True)
class RankSet:
    """A set of ranks. Most are evenly spaced, and listing a large one would overload the store."""

    listed: tuple[int, ...] = ()
    #: The arguments of a `range`.
    spaced: tuple[int, int, int] = (0, 0, 1)

    @classmethod
    def of(cls, ranks: Iterable[int]) -> "RankSet":
        ordered = ranks if isinstance(ranks, range) else sorted(ranks)
        if len(ordered) > 2:
            even = range(ordered[0], ordered[-1] + 1, ordered[1] - ordered[0])
            if even == ordered or (len(even) == len(ordered) and list(even) == ordered):
                return cls(spaced=(even.start, even.stop, even.step))
        return cls(tuple(ordered))

    def __iter__(self) -> Iterator[int]:
        return iter(self.listed or range(*self.spaced))
