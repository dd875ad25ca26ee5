"""The `meshcore` command. Each subcommand is a module with `declare` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import NoReturn

import meshcore
from meshcore.cli import bench, check, doctor, explain, plan, run, status

_COMMANDS = (run, status, explain, doctor, plan, bench, check)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def _build_parser() -> argparse.ArgumentParser:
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
    return parser


def _split_off_program(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """meshcore's own arguments and, for `run`, the user's program with its arguments."""
    # DeepSpeed and torch.distributed.launch put this option before a program's own arguments.
    prefixes = ("--local_rank=", "--local-rank=")
    from_launcher = list(takewhile(lambda word: word.startswith(prefixes), arguments))
    own = list(arguments[len(from_launcher) :])
    if own[:1] != ["run"]:
        return own, []
    run_options, program = run.split(own[1:])
    if program:
        script_end = 2 if program[0] == "-m" else 1
        program[script_end:script_end] = from_launcher
    return ["run", *run_options], program


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _build_parser()
    own, program = _split_off_program(arguments)
    options, unknown = parser.parse_known_args(own, argparse.Namespace(program=program))
    if unknown and hasattr(options, "dims") and not any(word.startswith("--") for word in unknown):
        options.dims += unknown  # argparse takes only the first run of positional arguments.
    elif unknown:
        prog = options.prog
        parser.exit(2, f"{prog}: unknown argument {unknown[0]!r}. See {prog} --help.\n")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    try:
        outcome = options.run(options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes again at exit.
        return 141
    except (meshcore.MeshcoreError, OSError) as error:
        print(f"{options.prog}: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return int(outcome)
