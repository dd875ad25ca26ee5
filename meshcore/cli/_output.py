"""Output helpers for all commands. Text from users and plugins is never treated as markup."""

from rich.console import Console
from rich.table import Table


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means that a fault was found.


def console() -> Console:
    return _Console(markup=False, highlight=False, emoji=False)


def table(*titles: str, numeric: tuple[str, ...] = ()) -> Table:
    """A table without borders or truncation, so that it is also readable in a log file."""
    made = Table(box=None, pad_edge=False, show_header=any(titles))
    for title in titles:
        made.add_column(title, justify="right" if title in numeric else "left", overflow="fold")
    return made


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
