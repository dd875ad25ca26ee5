"""Run a script in this process, with the watchdog on.

It is a wrapper under any launcher, and starts no ranks. A script that was written for torchrun
also runs under srun and mpirun this way.

examples:
  torchrun --nproc-per-node 8 -m meshcore run train.py --lr 3e-4
  srun meshcore run --warn-after 60 --report faults.jsonl train.py
  meshcore run --abort-after 300 -m package.train
"""

import argparse
import os
from collections.abc import Callable, Sequence
from functools import partial

from meshcore._watchdog.settings import Settings
from meshcore.cli.run import script
from meshcore.cli.run.import_hook import after_import
from meshcore.cli.run.variables import torchrun_variables
from meshcore.errors import MeshError

_FLAGS = ("--warn-after", "--abort-after", "--report")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    warn, abort, report = _FLAGS
    parser.add_argument(warn, metavar="S", help="explain a wait of this many seconds (default: 30)")
    parser.add_argument(abort, metavar="S", help="end the job when a wait has lasted this long")
    parser.add_argument(report, metavar="FILE", help="add a line of JSON to it for each fault")


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our options, and the script with its own, which argparse would read too."""
    count = 0
    while count < len(arguments) and (word := arguments[count]).startswith(("--", "-h")):
        if word == "--":
            return list(arguments[:count]), list(arguments[count + 1 :])
        count += 1 if "=" in word or word in ("-h", "--help") else 2
    return list(arguments[:count]), list(arguments[count:])


def run(options: argparse.Namespace) -> Callable[[], int]:
    """Returns what runs the script, whose exceptions are not the command's."""
    given = options.warn_after, options.abort_after, options.report
    settings = Settings.from_environment().overridden(*given, _FLAGS)
    if options.program in ([], ["-m"]):
        raise MeshError("Name a script, or a module after -m.")
    program = script.find(options.program)
    os.environ.update(torchrun_variables())
    # The script may set variables that torch reads as it is imported, so we must not be first.
    after_import("torch", partial(_start, settings))
    return partial(script.execute, program)


def _start(settings: Settings) -> None:
    from meshcore._torch.compat import has_distributed
    from meshcore._watchdog.watch import watch_with
    from meshcore._world.torch_backends import register_with_torch

    if has_distributed():
        register_with_torch()
    watch_with(settings)
