"""The watchdog's output: a message on standard error, and a line in the report file."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime

from meshcore._util.formatting import format_error

#: The kinds of lines that are not a verdict's. Those are in `Kind`.
RESOLVED, ABORTED, TERMINATED = "resolved", "aborted", "terminated"
STALLED, STRAGGLER = "stalled", "straggler"
SHRUNK, GROWN, EVICTED = "shrunk", "grown", "evicted"


@dataclass(frozen=True)
class Location:
    """Where a rank is in the user's code."""

    rank: int
    file: str
    line: int
    function: str


@dataclass(frozen=True, kw_only=True)
class ReportEntry:
    """A line of the watchdog's report, as `on_fault` gets it. The manual explains each field.

    Users keep these lines, so fields may be added but never changed.
    """

    __module__ = "meshcore"

    kind: str
    ranks: tuple[int, ...]
    message: str
    hosts: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    only_waiting: tuple[int, ...] = ()
    where: tuple[Location, ...] = ()
    seconds: float = 0
    step: int | None = None
    job: str | None = None
    attempt: int | None = None
    evidence: str | None = None
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    format: int = 1


def has_standard_error() -> bool:
    """Whether descriptor 2 is standard error, and not a file that the script opened in its place.

    A shell's redirection is inheritable, and a file that Python opens is not.
    """
    with contextlib.suppress(OSError):
        return sys.__stderr__ is not None and os.get_inheritable(2)
    return False


def print_to(descriptor: int, text: str) -> None:
    """Write directly: frameworks silence `logging`, and a stuck thread may hold its lock."""
    with contextlib.suppress(OSError):
        os.write(descriptor, f"meshcore: {text}\n".encode(errors="backslashreplace"))


def print_message(text: str) -> None:
    if has_standard_error():
        print_to(2, text)


def print_failure(error: Exception) -> None:
    print_message(f"the watchdog has failed, and this rank goes on without it: {error!r}")


def append(entry: ReportEntry, report: str) -> None:
    line = f"{json.dumps(asdict(entry))}\n".encode()
    with open(report, "ab") as file:
        file.write(b"\n" + line if _ends_in_mid_line(report) else line)


def try_writing(what: str, write: Callable[[], None], show: Callable[[str], None]) -> bool:
    """Returns whether it was written. A full disk or a bad path must not hurt the job."""
    try:
        write()
    except OSError as error:
        show(f"{what} could not be written ({format_error(error)}). The job is not affected.")
        return False
    return True


def _ends_in_mid_line(path: str) -> bool:
    """A full disk or a kill may have cut the last line off, which must not spoil the next."""
    if not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
    return False
