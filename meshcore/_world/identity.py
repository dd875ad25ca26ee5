"""Who and where this process is."""

import contextlib
import hashlib
import os
import socket
from pathlib import Path
from typing import Any


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def host_id() -> str:
    """Equal for processes that share a loopback interface. Containers often share a name alone."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Linux only.
        facts += [
            Path("/proc/sys/kernel/random/boot_id").read_text(),
            os.readlink("/proc/self/ns/net"),
        ]
    return digest(facts)


def introduction(rank: int) -> dict[str, Any]:
    return {"rank": rank, "host": socket.gethostname(), "pid": os.getpid(), "host_id": host_id()}


def name_process(entry: dict[str, Any]) -> str:
    return f"{entry['host']}, pid {entry['pid']}"
