"""Reads a report, which may hold several jobs and damaged lines, and finds its evidence."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import msgspec

from meshcore._watchdog import evidence_file, report
from meshcore._watchdog.evidence_file import EvidenceFile
from meshcore._watchdog.report import ReportEntry
from meshcore.errors import MeshError

#: These kinds say that a job is slow, idle or larger, and not that it has failed.
_WARNINGS = (report.RESOLVED, report.STRAGGLER, report.STALLED, report.GROWN)
#: These kinds cannot be resolved.
_FINAL = ("died", "backend", report.SHRUNK, report.ABORTED, report.EVICTED)
#: A line's time is in whole seconds.
_TIME_ERROR = 2
_ENTRY_START = re.compile(r'(?=\{\s*"kind")')


@dataclass(frozen=True, eq=False)
class Line:
    number: int
    entry: ReportEntry

    @property
    def attempt(self) -> tuple[str | None, int | None]:
        return self.entry.job, self.entry.attempt


def read(path: Path) -> tuple[list[Line], list[int]]:
    """The lines, and the numbers of those that are damaged."""
    try:
        content = path.read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        raise MeshError(
            f"There is no report {str(path)!r}. The watchdog creates it at the first fault."
        ) from None
    found, damaged = [], []
    for number, text in enumerate(content.split("\n"), 1):
        for entry in _entries_in(text):
            if entry is None:
                damaged.append(number)
            else:
                found.append(Line(number, entry))
    if damaged and not found and not _ENTRY_START.match(content.lstrip()):
        raise MeshError(
            f"{str(path)!r} is not a report of the watchdog's. Name the file that was given as "
            "--report or MESHCORE_REPORT."
        )
    return found, sorted(set(damaged))


def unresolved(lines: Sequence[Line]) -> list[Line]:
    """The faults that no later line has resolved."""
    remaining: list[Line] = []
    for line in lines:
        if line.entry.kind == report.RESOLVED:
            waits = [w for w in remaining if w.attempt == line.attempt]
            waits = [wait for wait in waits if wait.entry.kind not in _FINAL]
            last = [wait for wait in waits[-1:] if wait.entry.ranks == line.entry.ranks]
            over = {*last, *(wait for wait in waits if _came_during(wait.entry, line.entry))}
            remaining = [other for other in remaining if other not in over]
        elif line.entry.kind not in _WARNINGS:
            remaining.append(line)
    return remaining


def hosts_at_fault(lines: Sequence[Line]) -> list[str]:
    """A line without ranks lists hosts that only wait, and a signal may come in any short wait."""
    entries = (line.entry for line in unresolved(lines))
    faults = [entry for entry in entries if entry.ranks and entry.kind != report.TERMINATED]
    hosts = {host for entry in faults for host in entry.nodes or entry.hosts}
    # The list goes into a command line.
    return sorted(host for host in hosts if re.fullmatch(r"\w[\w.-]*", host))


def evidence_of(line: Line, path: Path, warn: Callable[[str], None]) -> EvidenceFile:
    """It is looked for beside the report first, since both may have been copied from the job."""
    if line.entry.evidence is None:
        raise MeshError(f"Line {line.number} has no evidence.")
    beside = str(path.parent / Path(line.entry.evidence).name)
    files = evidence_file.parts_of(beside) or evidence_file.parts_of(line.entry.evidence)
    if not files:
        raise MeshError(
            f"The evidence of line {line.number} is missing. Copy {line.entry.evidence} into the "
            "report's folder."
        )
    parts = []
    for file in files:
        try:
            parts.append(evidence_file.read(file))
        except MeshError as error:
            if file == files[-1] and not parts:
                raise
            warn(str(error))
    return evidence_file.merge(parts)


def _entries_in(text: str) -> Iterator[ReportEntry | None]:
    """None for damaged text. A line that was cut off may have the next one joined to it."""
    for piece in _ENTRY_START.split(text):
        if not piece.strip():
            continue
        try:
            fields = json.loads(piece)
            entry = msgspec.convert(fields, ReportEntry)
        except (ValueError, RecursionError, msgspec.MsgspecError):
            yield None
            continue
        if entry.format != 1:
            raise MeshError(f"The report has format {entry.format}. Use a later meshcore.")
        yield entry


def _came_during(wait: ReportEntry, resolved: ReportEntry) -> bool:
    with contextlib.suppress(ValueError, TypeError):
        before = datetime.fromisoformat(resolved.time) - datetime.fromisoformat(wait.time)
        return before.total_seconds() <= resolved.seconds + _TIME_ERROR
    return False
