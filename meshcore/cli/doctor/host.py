"""Checks one host, without contacting other ranks. This module does not import torch."""

import contextlib
import dataclasses
import os
import platform
import shutil
import socket
from collections.abc import Iterator
from typing import Any

import psutil

import meshcore
from meshcore._launch.detect import variables_read
from meshcore._plugins import catalog
from meshcore._util import settings
from meshcore.cli.doctor import probe

#: The report, as JSON values. `problems` would stop a job, and `warnings` would not.
Report = dict[str, Any]

_SETTINGS = ("MESHCORE_TIMEOUT", "MESHCORE_CHECK", "MESHCORE_WATCH")
_OLDEST_TORCH = (2, 11)


def examine() -> Report:
    answers, failure = probe.ask()
    torch = answers.get("torch")
    report: Report = {
        "host": socket.gethostname(),
        "versions": {
            "meshcore": meshcore.__version__,
            "Python": platform.python_version(),
            "torch": torch and torch["version"],
            **(torch["built_for"] if torch else {}),
        },
        "backends": answers.get("backends", []),
        "devices": answers.get("devices"),
        "cpus": os.cpu_count(),
        "launch": None,
        "variables": {},
        "interfaces": _interfaces(),
        "shared_memory": _shared_memory(),
        "problems": [f"{failure}. Reinstall what it names, for this machine."] if failure else [],
        "warnings": [],
    }
    if "plugins" in answers:  # They loaded safely in the child, so this process may load them too.
        names = [*variables_read(), *_SETTINGS, *answers["plugins"]]
        report["variables"] = {name: os.environ[name] for name in names if name in os.environ}
        with _recording_problems(report):
            report["launch"] = dataclasses.asdict(meshcore.detect_launch())
    for read in (lambda: settings.requested_timeout(None), settings.checks_collectives):
        with _recording_problems(report):
            read()
    if torch and tuple(map(int, torch["version"].split(".")[:2])) < _OLDEST_TORCH:
        report["problems"].append(f"torch {torch['version']} is too old. Install 2.11 or later.")
    if torch and not torch["distributed"]:
        report["problems"].append(
            "This torch was built without torch.distributed. Install a wheel."
        )
    if not failure:
        _check_backends(report)
    return report


@contextlib.contextmanager
def _recording_problems(report: Report) -> Iterator[None]:
    try:
        yield
    except meshcore.MeshcoreError as error:
        report["problems"].append(str(error))


def _check_backends(report: Report) -> None:
    kind = report["devices"]["type"]
    serving = {row["name"] for row in report["backends"] if kind in row["device_types"]}
    serving = {name for name in serving if not catalog.is_composite(name)}  # These need the others.
    if not serving - {"local"}:
        report["problems"].append(
            f"No backend can connect several ranks on {kind!r}. See each backend's reason."
        )
    elif serving <= {"local", "shm"}:
        report["warnings"].append("Only 'shm' is usable, so a job must stay on one host.")
    for row in report["backends"]:
        if row["failure"] not in (None, *report["problems"]):
            report["problems"].append(f"{row['name']!r} cannot connect: {row['failure']}")


def _interfaces() -> dict[str, list[str]]:
    """The addresses of the interfaces that are up."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found = {
        name: [
            entry.address
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
        if name in up
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def _shared_memory() -> dict[str, int] | None:
    if not os.path.isdir("/dev/shm"):
        return None
    usage = shutil.disk_usage("/dev/shm")
    return {"free": usage.free, "total": usage.total}
