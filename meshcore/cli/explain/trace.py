"""The evidence in the Trace Event format, which Perfetto opens. Each rank is one row."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from meshcore._watchdog.evidence_file import EvidenceFile, RankCalls
from meshcore._watchdog.report import ReportEntry

Event = dict[str, Any]

_PROCESS = 1
#: Perfetto shows a row's number after its name, and gives low numbers a special meaning.
_FIRST_THREAD = 1_000_000


def of_evidence(evidence: EvidenceFile, entry: ReportEntry) -> dict[str, Any]:
    began = (call.began for found in evidence.ranks for call in found.calls)
    start, at_fault = min(began, default=evidence.time), set(entry.ranks)
    places = {p.rank: f"at {p.file}:{p.line} in {p.function}" for p in entry.where}
    name = f"{entry.kind} in job {entry.job}" if entry.job else entry.kind
    events = [{"ph": "M", "pid": _PROCESS, "name": "process_name", "args": {"name": name}}]
    # Perfetto sorts rows by name.
    width = len(str(evidence.size - 1))
    for found in evidence.ranks:
        row = {"pid": _PROCESS, "tid": _FIRST_THREAD + found.rank}
        title = f"rank {found.rank:0{width}} ({found.host})"
        title += ", at fault" if found.rank in at_fault else ""
        events.append({**row, "ph": "M", "name": "thread_name", "args": {"name": title}})
        for event in _slices(found, evidence, places.get(found.rank)):
            events.append({**row, "ph": "X", **event, "ts": event["ts"] - start})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _slices(found: RankCalls, evidence: EvidenceFile, place: str | None) -> Iterator[Event]:
    """A slice ends where the next begins, since those in one row must not overlap."""
    end = None
    for call, following in zip_longest(found.calls, found.calls[1:]):
        end = max(call.ended or evidence.time, call.began)
        details = {
            "group": channel.label if (channel := evidence.channels.get(call.channel)) else "",
            "number": call.number,
            "size": call.size,
            "where": call.where,
            "state": call.state,
            "seconds": (end - call.began) / 1e6,
        }
        is_open = call.state in ("unfinished", "failed")
        name = f"{call.operation} {call.number:,}, {call.state}" if is_open else call.operation
        shown = min(end, following.began) if following else end
        yield {"name": name, "ts": call.began, "dur": shown - call.began, "args": details}
    if place and end is not None and end < evidence.time:
        yield {"name": place, "ts": end, "dur": evidence.time - end}
