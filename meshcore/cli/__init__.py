"""The `meshcore` command. Each subcommand is a module with `declare` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import meshcore
from meshcore.cli import bench, check

_COMMANDS = (bench, check)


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
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(run=module.run, prog=command.prog)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except meshcore.MeshcoreError as error:
        print(f"{options.prog}: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
