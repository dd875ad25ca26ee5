"""Formatting of ranks, lists, sizes and errors for messages."""

import re
from collections.abc import Iterable

_MAX_LISTED = 12


def format_list(items: Iterable[str]) -> str:
    """Join with commas, cutting a list that would flood a log."""
    words = list(items)
    if len(words) > _MAX_LISTED:
        words[_MAX_LISTED:] = [f"and {len(words) - _MAX_LISTED} more"]
    return ", ".join(words)


def format_quoted(names: Iterable[object]) -> str:
    return format_list(map(repr, names))


def format_ranks(ranks: Iterable[int]) -> str:
    """`[3, 0, 1]` becomes "ranks 0-1, 3", and `[2]` becomes "rank 2"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    spans = format_list(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"


def format_bytes(count: int) -> str:
    """`65536` becomes "64 KiB"."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_error(error: BaseException) -> str:
    """One line for an exception."""
    first_line = str(error).strip().partition("\n")[0]
    if from_cpp := re.match(r"\[[^\]]*\.(?:cc|cpp|h):\d+\] (.*?)(?:\. |$)", first_line):
        first_line = from_cpp[1]  # Without the build machine's path, and the general advice.
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def printable(text: str) -> str:
    """A file's name or an error's text must not add lines, or control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
