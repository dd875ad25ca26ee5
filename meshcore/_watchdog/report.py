"""What the watchdog says: one text on standard error, and one line in the report."""

import contextlib
import json
import os
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from meshcore._diagnosis.job_verdict import JobVerdict, Statuses
from meshcore._diagnosis.job_wording import describe
from meshcore._util.wording import name_error


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A line of the report. Users keep these, so fields may be added but never changed."""

    kind: str
    ranks: tuple[int, ...]
    message: str
    hosts: tuple[str, ...] = ()
    only_waiting: tuple[int, ...] = ()
    seconds: float = 0
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    format: int = 1

    @classmethod
    def of(cls, verdict: JobVerdict, statuses: Statuses, note: str = "") -> "Entry":
        suspects = verdict.ranks or verdict.held_up
        return cls(
            kind=verdict.kind,
            ranks=verdict.ranks,
            message=describe(verdict, statuses) + note,
            hosts=tuple(sorted({statuses[rank].process.host for rank in suspects} - {""})),
            only_waiting=verdict.only_waiting,
            seconds=round(max((statuses[rank].waited for rank in verdict.held_up), default=0), 1),
        )


def write(entry: Entry, report: Path | None) -> None:
    say(entry.message)
    if report is not None:
        try:
            with report.open("ab", buffering=0) as file:
                file.write(f"{json.dumps(asdict(entry))}\n".encode())
        except OSError as error:
            say(f"the report could not be written ({name_error(error)}).")


def say(text: str) -> None:
    """Not through `logging`, which frameworks silence, and whose lock a stuck thread may hold."""
    with contextlib.suppress(OSError):
        os.write(2, f"meshcore: {text}\n".encode(errors="backslashreplace"))
