"""Run a script with the watchdog on.

It is a wrapper under any launcher, and starts no ranks. Ranks that the script starts are watched.
A script that was written for torchrun also runs under srun and mpirun this way.

examples:
  torchrun --nproc-per-node 8 -m meshcore run train.py --lr 3e-4
  srun meshcore run --warn-after 60 --report faults.jsonl train.py
  meshcore run --abort-after 300 -m package.train
  srun meshcore run --respawn 3 --abort-after 300 elastic_train.py
"""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from meshcore._watchdog import report
from meshcore._watchdog.settings import RUN_VARIABLE, Settings
from meshcore.cli.run.variables import torchrun_variables
from meshcore.errors import MeshError


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    add = parser.add_argument
    add("--warn-after", metavar="S", help="explain a wait of this many seconds (default: 30)")
    add("--abort-after", metavar="S", help="end the job when a wait has lasted this long")
    add("--abort-grace", metavar="S", help="how long an abort waits for on_fault (default: 60)")
    add("--report", metavar="FILE", help="append a line of JSON for each fault")
    add("--metrics", metavar="FILE", help="keep a file of Prometheus metrics up to date")
    add("--respawn", metavar="N", type=_count, help="replace a lost rank, at most this many times")


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(
            f"expected how many times, as in --respawn 3, got {text!r}"
        )
    return int(text)


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate meshcore's options from the script and its own, which argparse must not see."""
    count = 0
    while count < len(arguments) and arguments[count].startswith(("--", "-h")):
        word = arguments[count]
        if word == "--":
            return list(arguments[:count]), list(arguments[count + 1 :])
        count += 1 if "=" in word or word in ("-h", "--help") else 2
    return list(arguments[:count]), list(arguments[count:])


def _as_flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def run(options: argparse.Namespace) -> NoReturn:
    """Replace this process with the script, so that it runs exactly as under `python`."""
    settings = Settings.from_environment().overridden(vars(options), _as_flag)
    program = options.program
    if program in ([], ["-m"]):
        raise MeshError("Name a script, or a module after -m.")
    if not (program[0].startswith("-m") or os.path.exists(program[0])):
        raise MeshError(
            f"There is no script {program[0]!r}. "
            "Name the script itself, with no 'python' before it."
        )
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        report.print_message(
            "TORCH_DEVICE_BACKEND_AUTOLOAD keeps the watchdog from starting. Unset it, or call "
            "meshcore.watch() in the script."
        )
    variables = torchrun_variables() | settings.as_environment()
    # Keep the interpreter's own options, such as the -u that torchrun passes.
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    flags = flags[:-1] if flags[-1:] == ["-m"] else flags

    def execute(more: Mapping[str, str]) -> NoReturn:
        environment = {**os.environ, **variables, **more, RUN_VARIABLE: str(os.getpid())}
        os.execve(sys.executable, [sys.executable, *flags, *program], environment)

    if not options.respawn:
        execute({})
    if sys.platform != "linux":
        raise MeshError("--respawn needs Linux.")
    from meshcore.cli.run.respawn import supervise

    supervise(execute, options.respawn)
