"""Show where a running job's ranks are, who waits for whom, and the stragglers.

The job must run under the watchdog. The address is its MASTER_ADDR and MASTER_PORT. Without one,
they are taken from the environment, or else from your own job on this host.

examples:
  meshcore status node-a:29500
  meshcore status --live
  meshcore status --json
"""

import argparse
import json
from dataclasses import asdict

from meshcore.cli._addresses import address, default_address
from meshcore.cli.status import live
from meshcore.cli.status.snapshot import show, take_snapshot


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", nargs="?", type=address, metavar="HOST:PORT")
    parser.add_argument("--live", action="store_true", help="keep one screen up to date; q quits")


def run(options: argparse.Namespace) -> int:
    job = options.address or default_address()
    snapshot = take_snapshot(job)
    if options.live:
        return live.follow(job, snapshot, as_json=options.json).has_fault
    print(json.dumps(asdict(snapshot), indent=2) if options.json else show(snapshot))
    return snapshot.has_fault
