"""An SVG with a panel for each dimension: a row for each host, and a colour for each group."""

import colorsys
import math
from xml.etree import ElementTree

from meshcore.cli._output import counted
from meshcore.cli.plan.placement import Dimension, Placement

_MAX_HOSTS, _MAX_RANKS_OF_A_HOST, _CELLS_IN_A_ROW = 16, 64, 16
_ROW, _MARGIN, _HEADING, _LABEL, _LETTER = 26, 20, 46, 64, 7.3
_WIDEST = 1100
_GOLDEN_TURN = 0.381966  # Neighbouring groups get hues that lie far apart.


def draw(placement: Placement, title: str) -> str:
    hosts = range(min(placement.hosts, _MAX_HOSTS))
    rows = []
    for host in hosts:
        drawn = placement.ranks_on(host)[:_MAX_RANKS_OF_A_HOST]
        for start in range(0, len(drawn), _CELLS_IN_A_ROW):
            rows.append((host, drawn[start : start + _CELLS_IN_A_ROW], start == 0))
    shown = sum(len(ranks) for _, ranks, _ in rows)
    if shown < placement.world_size:
        title += f" ({shown} ranks are drawn)"
    cell = max(30, 8 * len(str(rows[-1][1][-1])) + 8)
    longest_heading = max(len(line) for dim in placement.dimensions for line in _heading(dim))
    width = round(max(_LABEL + cell * len(rows[0][1]), _LETTER * longest_heading)) + 2 * _MARGIN
    height = _HEADING + _ROW * len(rows) + _MARGIN
    across = min(max(_WIDEST // width, 1), len(placement.dimensions))
    down = math.ceil(len(placement.dimensions) / across)
    size = max(across * width, round(9 * len(title)) + 2 * _MARGIN), down * height + 2 * _MARGIN + 4

    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
    _set(svg, width=size[0], height=size[1], viewBox=f"0 0 {size[0]} {size[1]}")
    _set(svg, font_family="sans-serif", font_size=12)
    _add(svg, "rect", width="100%", height="100%", fill="white")
    _add(svg, "text", title, x=_MARGIN, y=_MARGIN + 6, font_size=15, font_weight="bold")
    for index, dim in enumerate(placement.dimensions):
        left, top = _MARGIN + index % across * width, 2 * _MARGIN + 4 + index // across * height
        panel = _add(svg, "g", transform=f"translate({left} {top})")
        name, crossing = _heading(dim)
        _add(panel, "text", name, y=14, font_weight="bold")
        _add(panel, "text", crossing, y=32, fill="#a33" if dim.groups_across_hosts else "#262")
        for line, (host, ranks, first) in enumerate(rows):
            y = _HEADING + line * _ROW
            if first:
                _add(panel, "text", f"host {host}", y=y + 15, fill="#555")
            for column, rank in enumerate(ranks):
                x, fill = _LABEL + column * cell, _colour(dim.number_of(rank))
                _add(panel, "rect", x=x, y=y, width=cell - 2, height=_ROW - 4, rx=3, fill=fill)
                _add(panel, "text", str(rank), x=x + cell / 2 - 1, y=y + 15, text_anchor="middle")
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _heading(dim: Dimension) -> tuple[str, str]:
    crossing = {0: "each inside a host", dim.groups: "all across hosts"}
    return (
        f"{dim.name}: {counted(dim.groups, 'group')} of {dim.size:,}",
        crossing.get(dim.groups_across_hosts, f"{dim.groups_across_hosts:,} across hosts"),
    )


def _colour(group: int) -> str:
    lightness = (0.8, 0.7, 0.88)[group // 5 % 3]
    channels = colorsys.hls_to_rgb((0.58 + group * _GOLDEN_TURN) % 1, lightness, 0.65)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def _set(element: ElementTree.Element, **attributes: object) -> None:
    element.attrib.update({name.replace("_", "-"): str(v) for name, v in attributes.items()})


def _add(
    parent: ElementTree.Element, tag: str, text: str | None = None, **attributes: object
) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag)
    element.text = text
    _set(element, **attributes)
    return element
