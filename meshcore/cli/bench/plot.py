"""Latency and bus bandwidth against size, with a row of panels for each operation."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from meshcore._util.formatting import format_bytes
from meshcore.cli.bench.timing import Row


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    operations = list(dict.fromkeys(row.operation for row in rows))
    figure = Figure(figsize=(10, 0.4 + 3.4 * len(operations)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(len(operations), 2, squeeze=False)
    for operation, (latency, bandwidth) in zip(operations, panels, strict=True):
        own = [row for row in rows if row.operation == operation]
        for backend in dict.fromkeys(row.backend for row in own):
            line = [row for row in own if row.backend == backend]
            sizes = [max(row.bytes, 1) for row in line]
            latency.plot(sizes, [row.microseconds for row in line], "o-", label=backend)
            bandwidth.plot(sizes, [row.bus_bandwidth for row in line], "o-")
        latency.set(yscale="log", ylabel="µs", title=f"{operation}: latency")
        bandwidth.set(ylim=0, ylabel="GB/s", title=f"{operation}: bus bandwidth")
        latency.legend()
        for panel in (latency, bandwidth):
            panel.set_xscale("log", base=32)
            panel.xaxis.set_major_formatter(lambda size, _: format_bytes(int(size)))
            panel.grid(alpha=0.3)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # Labels stay text.
        figure.savefig(path)
