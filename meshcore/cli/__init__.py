"""The `meshcore` command. Each subcommand is a module with `declare` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import meshcore
from meshcore.cli import bench, check, doctor, plan, run, status

_COMMANDS = (run, status, doctor, plan, bench, check)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="meshcore", description="Device meshes for PyTorch.")
    parser.add_argument("--version", action="version", version=meshcore.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        summary, _, examples = str(module.__doc__).partition("\n\n")
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=summary,
            description=summary,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.declare(command)
        if module is not run:
            command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(run=module.run, prog=command.prog)
    words, program = list(sys.argv[1:] if arguments is None else arguments), list[str]()
    if words[:1] == ["run"]:
        words[1:], program = run.split(words[1:])
    options, strays = parser.parse_known_args(words, argparse.Namespace(program=program))
    if strays and hasattr(options, "dims") and not any(word.startswith("--") for word in strays):
        options.dims += strays  # argparse takes only the first run of positional arguments.
    elif strays:
        parser.exit(
            2, f"{options.prog}: unknown argument {strays[0]!r}. See {options.prog} --help.\n"
        )
    try:
        outcome = options.run(options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it ends.
        return 141
    except (meshcore.MeshcoreError, OSError) as error:
        print(f"{options.prog}: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return int(outcome() if callable(outcome) else outcome)
