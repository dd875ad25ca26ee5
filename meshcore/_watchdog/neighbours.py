"""The job's other processes on this host, whose death a rank can prove."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from meshcore._control.codec import decode_lines, encode
from meshcore._control.identity import Process, digest
from meshcore._watchdog.channel import Store


@dataclass(frozen=True)
class _Neighbour:
    rank: int
    pid: int
    #: Tells it from a later process with that id.
    started: str


class Neighbours:
    def __init__(self, process: Process) -> None:
        self._own = _Neighbour(process.rank, process.pid, _state(process.pid)[1])
        # Containers may share a network, and yet number their processes apart.
        self._key = f"host/{digest((process.host_id, os.readlink('/proc/self/ns/pid')))}"

    def join(self, store: Store) -> None:
        store.append(self._key, encode(self._own).encode())

    def gone(self, store: Store, *, reaped: bool) -> dict[int, int]:
        """Their ids by rank. With `reaped`, only those that their launcher knows to be dead."""
        found = {}
        for other in self._all(store):
            state, started = _state(other.pid)
            if started != other.started or (state == "Z" and not reaped):
                found[other.rank] = other.pid
        return found

    def kill(self, store: Store, ranks: Iterable[int]) -> None:
        for other in self._all(store):
            if other.rank in ranks and _state(other.pid)[1] == other.started:
                with contextlib.suppress(psutil.Error):
                    psutil.Process(other.pid).kill()

    def _all(self, store: Store) -> Iterable[_Neighbour]:
        """A restarted rank replaces its predecessor."""
        listed = decode_lines(store.get_many([self._key])[0], _Neighbour)
        return {other.rank: other for other in listed}.values()


def _state(pid: int) -> tuple[str, str]:
    """A process's state and its start since boot, which unlike psutil's no clock change moves."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except (FileNotFoundError, ProcessLookupError):
        return "", ""
    return fields[0], fields[19]
