"""Show how a mesh maps to hosts. It needs no cluster, and no torch.

examples:
  meshcore plan dp=-1 tp=8 --world-size 64 --ranks-per-host 8
  meshcore plan pp=2 dp=4 tp=2 --ranks-per-host 4 --rank 5
  meshcore plan dp=4 tp=4 --ranks-per-host 8 --svg mesh.svg

Give dimensions from the outermost to the innermost, as in init_device_mesh.
Each host is taken to hold consecutive ranks.
"""

import argparse
import dataclasses
import json
import re
import sys
from math import prod
from typing import Any

from rich.console import Console
from rich.text import Text

from meshcore._layout import shapes
from meshcore._layout.layout import Layout
from meshcore.cli import _arguments, _output
from meshcore.cli._output import counted
from meshcore.cli.plan import picture
from meshcore.cli.plan.placement import Dimension, Placement
from meshcore.errors import MeshError

#: Up to this many ranks, every host and every group is shown. Larger worlds are summarised.
_SHOWN_WHOLE = 128
_LISTED_IN_JSON = 4096
_COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red")


def declare(parser: argparse.ArgumentParser) -> None:
    count = _arguments.count
    parser.add_argument("dims", nargs="+", metavar="NAME=SIZE", help="one size may be -1")
    parser.add_argument("--world-size", type=count, metavar="N", help="needed with a size of -1")
    parser.add_argument("--ranks-per-host", type=count, metavar="N", help="default: all on one")
    parser.add_argument("--rank", type=int, metavar="N", help="show this rank's place and groups")
    parser.add_argument("--svg", type=_arguments.new_file, metavar="FILE", help="draw a picture")


def run(options: argparse.Namespace) -> int:
    if options.svg and options.svg.suffix.lower() != ".svg":
        raise MeshError(f"--svg needs a name that ends in .svg, got {str(options.svg)!r}.")
    layout = _read_layout(" ".join(options.dims), options.world_size)
    placement = Placement(layout, options.ranks_per_host or layout.size())
    if options.rank is not None and not 0 <= options.rank < layout.size():
        raise MeshError(f"--rank must be from 0 to {layout.size() - 1}, got {options.rank}.")
    if options.svg:
        options.svg.write_text(picture.draw(placement, _title(placement)), encoding="utf-8")
    if options.json:
        # Stream the output. As one string, a group of 2^24 ranks would take gigabytes.
        json.dump(_report(placement, options.rank), sys.stdout, indent=2, default=list)
        print()
        return 0
    console = _output.console()
    console.print(_title(placement), style="bold", end="\n\n")
    if options.rank is None:
        _show_hosts(console, placement)
        _show_dimensions(console, placement)
    else:
        _show_rank(console, placement, options.rank)
    opened = counted(placement.communicators, "communicator")
    console.print(f"\nEach rank opens {opened}, the world's included.")
    if warning := _warning(placement):
        console.print(f"Warning: {warning}", style="yellow")
    return 0


def _read_layout(text: str, world_size: int | None) -> Layout:
    names, sizes = [], []
    for item in re.sub(r"\s*=\s*", "=", text).replace(",", " ").split() or [text]:
        match = re.fullmatch(r"([^=]+)=(-?\d{1,18})", item)
        if not match or not item.isprintable():
            raise MeshError(f"Give each dimension as NAME=SIZE, such as tp=8, got {item!r}.")
        names.append(match[1])
        sizes.append(int(match[2]))
    shape = shapes.as_shape(sizes, may_infer=True)
    if -1 in shape and world_size is None:
        raise MeshError(f"{names[shape.index(-1)]}=-1 needs --world-size to fix its size.")
    return Layout(shapes.fit_shape(shape, world_size or prod(shape), "the world"), names)


def _format_sizes(dimensions: list[Dimension]) -> str:
    return " ".join(f"{dim.name}={dim.size}" for dim in dimensions)


def _title(placement: Placement) -> str:
    ranks, hosts = counted(placement.world_size, "rank"), counted(placement.hosts, "host")
    return f"{_format_sizes(placement.dimensions)}: {ranks} on {hosts}"


def _warning(placement: Placement) -> str | None:
    inner = placement.innermost
    if not inner.groups_across_hosts:
        return None
    fault = f"the innermost dimension, {inner.name}, crosses hosts."
    resize = f"{fault} Give it a size that divides {placement.ranks_per_host}"
    if order := placement.better_order():
        busier = f"{order[-1].name} carries more traffic than {inner.name}"
        return f"{resize}, or if {busier}, use this order:\n  {_format_sizes(order)}"
    return f"{resize}: no other order helps."


def _report(placement: Placement, rank: int | None) -> dict[str, Any]:
    def describe(dim: Dimension) -> dict[str, Any]:
        listed = placement.world_size <= _LISTED_IN_JSON
        members = [list(dim.group(number)) for number in range(dim.groups)] if listed else None
        return {**dataclasses.asdict(dim), "members": members}

    order = placement.better_order()
    report: dict[str, Any] = {
        "world_size": placement.world_size,
        "ranks_per_host": placement.ranks_per_host,
        "hosts": placement.hosts,
        "dimensions": list(map(describe, placement.dimensions)),
        "communicators": placement.communicators,
        "warning": " ".join((_warning(placement) or "").split()) or None,
        "better_order": order and [dim.name for dim in order],
    }
    if rank is not None:
        groups = {dim.name: dim.group(dim.number_of(rank)) for dim in placement.dimensions}
        report["rank"] = {
            "rank": rank,
            "host": rank // placement.ranks_per_host,
            "coordinate": {name: group.index(rank) for name, group in groups.items()},
            "groups": groups,
        }
    return report


def _name_group(group: range) -> str:
    if len(group) > 2 and group.step == 1:
        return f"{group[0]}-{group[-1]}"
    if len(group) > 4:
        return f"{group[0]},{group[1]},..,{group[-1]}"
    return ",".join(map(str, group))


def _show_hosts(console: Console, placement: Placement) -> None:
    inner, last = placement.innermost, placement.hosts - 1
    whole = placement.world_size <= _SHOWN_WHOLE
    hosts = range(last + 1) if whole or last < 5 else (0, 1, 2, None, last)
    digits = len(str(placement.world_size - 1))
    grid = _output.table("", "")
    for host in hosts:
        if host is None:
            grid.add_row("...", "")
            continue
        ranks, line = placement.ranks_on(host), Text()
        most = len(ranks) if whole else 8
        for rank in ranks[:most]:
            number = inner.number_of(rank)
            if rank != ranks[0]:
                line.append(" | " if rank == inner.group(number)[0] else " ")
            line.append(f"{rank:{digits}}", _COLOURS[number % len(_COLOURS)])
        if len(ranks) > most:
            line.append(f" .. {ranks[-1]}")
        grid.add_row(f"host {host}", line)
    console.print(grid)
    if inner.size % placement.ranks_per_host and inner.size > 1:
        console.print(f"Bars and colours separate the groups of {inner.name}.", style="dim")
    console.print()


def _show_dimensions(console: Console, placement: Placement) -> None:
    numeric = ("size", "groups", "across hosts")
    table = _output.table("dimension", *numeric, "members", numeric=numeric)
    for dim in placement.dimensions:
        shown = dim.groups if placement.world_size <= _SHOWN_WHOLE and dim.size > 1 else 1
        members = [f"{{{_name_group(dim.group(number))}}}" for number in range(shown)]
        if shown < dim.groups:
            members.append("...")
        crossing = dim.groups_across_hosts
        table.add_row(
            dim.name,
            f"{dim.size:,}",
            f"{dim.groups:,}",
            {0: "none", dim.groups: "all"}.get(crossing, f"{crossing:,}"),
            " ".join(members),
        )
    console.print(table)


def _show_rank(console: Console, placement: Placement, rank: int) -> None:
    host, local_rank = divmod(rank, placement.ranks_per_host)
    console.print(f"Rank {rank} is local rank {local_rank} of host {host}.\n")
    numeric = ("coordinate", "hosts")
    table = _output.table("dimension", *numeric, "its group", numeric=numeric)
    for dim in placement.dimensions:
        group = dim.group(dim.number_of(rank))
        place = f"{group.index(rank)} of {dim.size}"
        table.add_row(dim.name, place, str(placement.hosts_of(group)), _name_group(group))
    console.print(table)
