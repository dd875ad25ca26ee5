"""Finds the address of a running job's store."""

import argparse
import contextlib
import os

import psutil

from meshcore._launch.addresses import parse_address
from meshcore._launch.detect import launch_in
from meshcore._launch.ports import CUSTOMARY_PORT
from meshcore._util.formatting import format_list
from meshcore.errors import MeshError


def address(text: str) -> tuple[str, int]:
    try:
        return parse_address(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def default_address() -> tuple[str, int]:
    host, port = (os.environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
    if host or port:
        try:
            return address(f"{host}:{port or CUSTOMARY_PORT}")
        except argparse.ArgumentTypeError:
            raise MeshError(f"MASTER_PORT must be from 1 to 65535, got {port!r}.") from None
    found = _local_jobs()
    if len(found) > 1:
        names = format_list(f"{host}:{port}" for host, port in sorted(found))
        raise MeshError(f"Several jobs run on this host. Name one of: {names}.")
    return found.pop() if found else ("127.0.0.1", CUSTOMARY_PORT)


def _local_jobs() -> set[tuple[str, int]]:
    """The store addresses in the environments of this user's processes."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            own = process.uids().real == os.getuid()
            launch = launch_in(process.environ()) if own else None
            if launch and launch.master_addr and launch.master_port:
                found.add((launch.master_addr, launch.master_port))
    return found
