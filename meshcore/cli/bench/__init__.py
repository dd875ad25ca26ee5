"""Time backends side by side, over a range of sizes, and check their results.

examples:
  meshcore bench
  meshcore bench --backend shm gloo --op all_reduce send -n 4
  meshcore bench --size 4KiB 1MiB --plot bench.svg
  srun meshcore bench --json > bench.json

Tensors are float32. Sizes and bandwidths mean what they do in nccl-tests.
"""

import argparse
import dataclasses
import importlib.util
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

import meshcore
from meshcore._util.formatting import format_bytes, format_list
from meshcore.cli import _arguments

if TYPE_CHECKING:
    from meshcore.cli.bench.timing import Row

OPERATIONS = (
    *("all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all", "barrier"),
    *("send", "sendrecv", "reduce", "gather", "scatter"),
)
SIZES = [2**power for power in (10, 13, 16, 18, 20, 22, 24, 27)]
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
_LINE = "{:<15}{:>11}  {:<12}{:>12}{:>11}{:>11}{:>6}"


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+)\s*(?:([kmg])i?)?b?", text.strip().lower())
    if not match or not int(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64KiB or 1M")
    return int(match[1]) * _UNITS[match[2] or ""]


def declare(parser: argparse.ArgumentParser) -> None:
    many = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--backend", type=_arguments.word, help="default: all usable", **many)  # type: ignore[arg-type]
    parser.add_argument(
        "--op",
        type=_arguments.word,
        choices=(*OPERATIONS, "all"),
        metavar="OP",
        help=f"all, or any of {format_list(OPERATIONS)} (default: all_reduce)",
        **many,  # type: ignore[arg-type]
    )
    parser.add_argument("--size", type=_size, help="default: 1KiB to 128MiB", **many)  # type: ignore[arg-type]
    parser.add_argument(
        "-n", "--ranks", type=_arguments.count, help="ranks to start on this host (default: 2)"
    )
    parser.add_argument("--device", default="auto", help="the device type")
    parser.add_argument(
        "--rounds", type=_arguments.count, default=9, help="timings to take the median of"
    )
    parser.add_argument(
        "--plot", type=_arguments.new_file, metavar="FILE", help="draw a .svg, .png or .pdf"
    )


def run(options: argparse.Namespace) -> int:
    launch = meshcore.detect_launch()
    launched = launch.world_size > 1
    if launched and options.ranks not in (None, launch.world_size):
        raise meshcore.MeshError(
            f"{launch.launcher} started {launch.world_size} ranks. Leave out -n {options.ranks}."
        )
    if options.plot:
        _require_plottable(options.plot)
    from meshcore.cli.bench.sweep import Sweep

    size = launch.world_size if launched else options.ranks or 2
    operations = OPERATIONS if "all" in options.op else options.op or ["all_reduce"]
    sizes = sorted(set(options.size)) or SIZES
    sweep = Sweep(options.backend, operations, sizes, options.device, options.rounds)
    rows: list[Row] = []
    for found in sweep.on_this_rank() if launched else sweep.on_new_ranks(size):
        if launch.rank == 0 and not options.json:
            _show(found, size, first=not rows)
        rows += found
    wrong = any(row.wrong for row in rows)
    if launch.rank == 0 and options.json:
        report = {"ranks": size, "ok": not wrong, "rows": list(map(dataclasses.asdict, rows))}
        print(json.dumps(report, indent=2))
    if launch.rank == 0 and options.plot:
        from meshcore.cli.bench.plot import draw

        draw(rows, f"float32 on {size} ranks", options.plot)
    return wrong


def _require_plottable(path: Path) -> None:
    if path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise meshcore.MeshError(f"--plot needs a .svg, .png or .pdf file, got {str(path)!r}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise meshcore.MeshError("--plot needs matplotlib. Run: pip install matplotlib")


def _show(rows: "list[Row]", size: int, *, first: bool) -> None:
    if first:
        titles = ("size", "backend", "time (us)", "alg GB/s", "bus GB/s", "wrong")
        print(_LINE.format(f"{size} ranks", *titles))
    for row in rows:
        speeds = f"{row.algorithm_bandwidth:.3g}", f"{row.bus_bandwidth:.3g}"
        place = row.operation, format_bytes(row.bytes), row.backend
        print(_LINE.format(*place, f"{row.microseconds:,.1f}", *speeds, row.wrong), flush=True)
