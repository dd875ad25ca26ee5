"""Check this host, or under a launcher, the whole allocation.

examples:
  meshcore doctor
  srun meshcore doctor
  torchrun --standalone --nproc-per-node 4 -m meshcore doctor
  mpirun -n 16 meshcore doctor --json > preflight.json

It exits with 1 if it finds something that would stop a job.
"""

import argparse
import json
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

import meshcore
from meshcore._util.formatting import format_bytes, format_list, format_ranks
from meshcore.cli import _arguments, _output
from meshcore.cli._output import counted

if TYPE_CHECKING:
    from meshcore.cli.doctor.host import Report

_MAX_HOSTS = 16
#: Seconds that a rank waits before it fails, since the launcher would end the rank that prints.
_TIME_TO_PRINT = 3.0


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=_arguments.count,
        default=120,
        metavar="SECONDS",
        help="how long to wait for other ranks (default: 120)",
    )


def run(options: argparse.Namespace) -> int:
    from meshcore.cli.doctor.host import examine

    report = examine()
    launch = report["launch"]
    if not (launch and launch["world_size"] > 1 and report["backends"]):
        _print(report, options.json)
        return bool(report["problems"])

    from meshcore.cli.doctor.allocation import Allocation

    try:
        with Allocation(report, options.timeout).examined():
            if launch["rank"] == 0:
                _print(report, options.json)
    except meshcore.MeshcoreError as error:
        report["problems"].append(str(error))
        # Rank 0 reports, or rank 1 if rank 0 is the one that is missing.
        lacks_rank_zero = isinstance(error, meshcore.CommError) and 0 in error.ranks
        reporter = 1 if lacks_rank_zero else 0
        if launch["rank"] == reporter or isinstance(error, meshcore.LaunchError):
            _print(report, options.json)
        else:
            time.sleep(_TIME_TO_PRINT)
    return bool(report["problems"])


def _print(report: "Report", as_json: bool) -> None:
    if as_json:
        print(json.dumps({"ok": not report["problems"], **report}, indent=2), flush=True)
        return
    console = _output.console()
    _section(console, f"Host {report['host']}", _facts(report))
    if report["backends"]:
        _section(console, "Backends", _backends(report))
    _section(console, "Launcher", _launcher(report))
    if allocation := report.get("allocation"):
        ranks, hosts = report["launch"]["world_size"], len(allocation["hosts"])
        title = f"Allocation: {counted(ranks, 'rank')} on {counted(hosts, 'host')}"
        _section(console, title, _hosts(allocation["hosts"]))
        _section(console, "Checked all_reduce", _checks(allocation["all_reduce"]))
    for kind, style in (("warning", "yellow"), ("problem", "bold red")):
        for text in report[f"{kind}s"]:
            console.print(Text.assemble((f"{kind.title()}: ", style), text))
    if problems := len(report["problems"]):
        console.print(f"{counted(problems, 'problem')} would stop a job.", style="bold red")
    else:
        console.print("Nothing found that would stop a job.", style="green")


def _section(console: Console, title: str, body: Any) -> None:
    console.print(title, style="bold")
    console.print(Padding(body, (0, 0, 0, 2), expand=False))
    console.print()


def _pairs(rows: list[tuple[str, str]]) -> Any:
    table = _output.table("", "")
    for row in rows:
        table.add_row(*row)
    return table


def _name_devices(devices: dict[str, Any] | None) -> str:
    if devices is None:
        return "unknown"
    models = [f"{count} x {name}" for name, count in Counter(devices["names"]).items()]
    return f"{devices['type']}: {format_list(models)}" if models else str(devices["type"])


def _facts(report: "Report") -> Any:
    versions = (f"{name} {version or 'is broken'}" for name, version in report["versions"].items())
    memory = {key: format_bytes(count) for key, count in (report["shared_memory"] or {}).items()}
    networks = (
        f"{name} {format_list(addresses)}" for name, addresses in report["interfaces"].items()
    )
    return _pairs(
        [
            ("versions", format_list(versions)),
            ("devices", f"{_name_devices(report['devices'])}; {counted(report['cpus'], 'CPU')}"),
            ("network", "\n".join(networks) or "no interface is up"),
            ("/dev/shm", "{free} free of {total}".format(**memory) if memory else "none"),
        ]
    )


def _backends(report: "Report") -> Any:
    table = _output.table("", "", "")
    for row in sorted(report["backends"], key=lambda row: not row["available"]):
        if not row["available"]:
            table.add_row(row["name"], Text("unusable", "yellow"), row["reason"])
        elif row["failure"]:
            table.add_row(row["name"], Text("fails", "red"), "see below")
        else:
            table.add_row(row["name"], Text("usable", "green"), format_list(row["device_types"]))
    return table


def _launcher(report: "Report") -> Any:
    rows = [("detected", "unknown: see below")]
    if launch := report["launch"]:
        rows = [("detected", "{launcher}: rank {rank} of {world_size}".format(**launch))]
        if launch["world_size"] > 1:
            rows.append(("master", "{master_addr}, port {master_port}".format(**launch)))
    variables = (f"{name}={value}" for name, value in report["variables"].items())
    return _pairs([*rows, ("variables", "\n".join(variables) or "no relevant one is set")])


def _hosts(hosts: list[dict[str, Any]]) -> Any:
    speeds = {"gigaflops": "GFLOP/s", "link_gb_per_s": "link GB/s"}
    speeds = {key: title for key, title in speeds.items() if hosts[0].get(key)}
    table = _output.table("host", "ranks", "devices", *speeds.values(), numeric=(*speeds.values(),))
    for host in hosts[:_MAX_HOSTS]:
        ranks = format_ranks(host["ranks"]).partition(" ")[2]
        measured = (f"{host[key]:,.1f}" for key in speeds)
        table.add_row(host["name"], ranks, _name_devices(host["devices"]), *measured)
    if len(hosts) > _MAX_HOSTS:
        table.add_row(f"{len(hosts) - _MAX_HOSTS} more", "see --json")
    return table


def _checks(checks: list[dict[str, Any]]) -> Any:
    table = _output.table("", "", "")
    for check in checks:
        verdict = Text("right", "green") if check["ok"] else Text("failed", "red")
        table.add_row(check["backend"], verdict, "on {device}, over {over}".format(**check))
    return table if checks else "No backend is usable on every host."
