"""Test a backend against the whole contract, on real processes.

examples:
  meshcore check gloo
  meshcore check acme -n 2 --only all_reduce --only timeouts
  meshcore check acme --json > report.json
"""

import argparse
import json
import sys

from rich.text import Text

from meshcore.cli import _output

_COLUMNS = ("native", "derived", "unsupported")
_STYLES = {"failed": "bold red", "unsupported": "yellow", "skipped": "yellow"}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", metavar="BACKEND", help="the name of an installed backend")
    parser.add_argument("-n", "--ranks", type=int, help="the most ranks to use, up to 4")
    parser.add_argument("--device", help="the device type (default: the backend's first)")
    parser.add_argument("--only", action="append", metavar="CHECK", help="run only this check")


def run(options: argparse.Namespace) -> int:
    from meshcore.testing import check_backend

    def show_progress(check: str, size: int, failure: str | None) -> None:
        print(f"{size} rank(s): {check} {'FAILED' if failure else 'done'}", file=sys.stderr)

    results = check_backend(
        options.backend,
        options.ranks,
        device_type=options.device,
        only=options.only,
        progress=show_progress,
    )
    failures = [result for result in results if result.failure]
    if options.json:
        checks = [{**vars(result), "status": result.status} for result in results]
        report = {"backend": options.backend, "ok": not failures, "checks": checks}
        print(json.dumps(report, indent=2))
        return bool(failures)

    table = _output.table("check", "result", *_COLUMNS, numeric=_COLUMNS)
    table.caption = "The numbers count cases."
    for result in results:
        status = Text(result.status, _STYLES.get(result.status, "green"))
        table.add_row(result.name, status, *(str(result.cases[kind] or "") for kind in _COLUMNS))
    console = _output.console()
    console.print(table)
    for result in failures:
        console.print(f"\n{result.name}: {result.failure}")
    console.print(f"\n{len(failures)} of {len(results)} checks failed.")
    return bool(failures)
