"""Explain the faults in a watchdog's report, from the report and its evidence alone.

It lists every line of the report. For the last fault that was not resolved, it then shows the
ranks' last calls side by side, and their stacks.

examples:
  meshcore explain faults.jsonl
  meshcore explain faults.jsonl --line 3 --trace trace.json
  meshcore explain faults.jsonl --job 4711 --hosts
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

import msgspec

from meshcore._util.formatting import format_quoted, printable
from meshcore._watchdog.evidence_file import EvidenceFile
from meshcore.cli import _arguments
from meshcore.cli.explain import calls, lines, stacks, text, trace
from meshcore.cli.explain.lines import Line
from meshcore.errors import MeshError


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("report", type=Path, metavar="REPORT")
    add("--job", type=str.strip, metavar="ID", help="only the lines of this job")
    add("--line", type=_arguments.count, metavar="N", help="show the evidence of this line")
    add("--all", action="store_true", help="show all groups, threads and frames")
    add("--trace", type=_arguments.new_file, metavar="FILE", help="write a trace for Perfetto")
    add("--hosts", action="store_true", help="print only the hosts at fault, for sbatch --exclude")


def run(options: argparse.Namespace) -> int:
    found, damaged = lines.read(options.report)
    if damaged:
        _warn(f"Skipped what is cut off or damaged in {text.line_numbers(damaged)}.")
    found = _of_job(found, options.job, may_be_empty=options.hosts)
    chosen = _choose(found, options.line)
    evidence = None
    if options.trace:
        evidence = _write_trace(options.trace, options.report, chosen)
    elif not options.hosts:
        evidence = _evidence_or_warning(options.report, chosen)
    if options.hosts:
        hosts = lines.hosts_at_fault([chosen] if chosen and options.line else found)
        print(json.dumps(hosts) if options.json else ",".join(hosts))
        return 0
    if options.json:
        print(json.dumps(_as_json(found, chosen, evidence), indent=2))
        return 0
    text.print_lines(found)
    if chosen and evidence:
        text.print_evidence(chosen, evidence, show_all=options.all)
    elif found and not any(line.entry.evidence for line in found):
        print("\nThe report names no evidence, so no calls or stacks can be shown.")
    if options.trace:
        print(f"\nThe trace is in {printable(str(options.trace))}. Open it in Perfetto.")
    return 0


def _warn(message: str) -> None:
    print(f"meshcore explain: {printable(message)}", file=sys.stderr)


def _of_job(found: list[Line], job: str | None, *, may_be_empty: bool) -> list[Line]:
    own = [line for line in found if job in (None, line.entry.job)]
    if found and not (own or may_be_empty):
        jobs = dict.fromkeys(line.entry.job for line in found if line.entry.job)
        others = f"Its jobs are {format_quoted(jobs)}." if jobs else "Its lines name no job."
        raise MeshError(f"The report has no line of job {job!r}. {others}")
    return own


def _choose(found: list[Line], number: int | None) -> Line | None:
    """The line whose evidence is shown."""
    if number is not None:
        chosen = next((line for line in reversed(found) if line.number == number), None)
        if chosen is None:
            raise MeshError(f"There is no fault in line {number}. Without --line, all are listed.")
        return chosen
    for candidates in (lines.unresolved(found), found):
        if with_evidence := [line for line in candidates if line.entry.evidence]:
            return with_evidence[-1]
    return None


def _evidence_or_warning(report: Path, line: Line | None) -> EvidenceFile | None:
    """The verdicts are still worth showing if the evidence is lost."""
    try:
        return lines.evidence_of(line, report, _warn) if line else None
    except MeshError as error:
        _warn(str(error))
        return None


def _write_trace(path: Path, report: Path, line: Line | None) -> EvidenceFile:
    """Returns the evidence that the trace was made from."""
    if line is None:
        raise MeshError("A trace is made from evidence, and the report names none.")
    if path.exists() and (path.samefile(report) or path.name.endswith(".evidence.gz")):
        raise MeshError(f"The trace would overwrite {path}. Name another file after --trace.")
    evidence = lines.evidence_of(line, report, _warn)
    path.write_bytes(msgspec.json.encode(trace.of_evidence(evidence, line.entry)))
    return evidence


def _as_json(found: list[Line], chosen: Line | None, evidence: EvidenceFile | None) -> object:
    shown = None
    if chosen and evidence:
        shown = {
            "line": chosen.number,
            "groups": calls.compare(evidence, chosen.entry.ranks),
            "stacks": stacks.in_order(evidence, chosen.entry.ranks),
        }
    return {
        "faults": [{"line": line.number, **asdict(line.entry)} for line in found],
        "hosts": lines.hosts_at_fault(found),
        "evidence": msgspec.to_builtins(shown),
    }
