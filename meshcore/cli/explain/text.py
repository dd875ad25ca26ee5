"""Prints a report and its evidence. Both come from files, so every text is escaped."""

from collections import defaultdict
from collections.abc import Sequence

from rich.padding import Padding

from meshcore._util.formatting import format_list, format_ranks, printable
from meshcore._watchdog.evidence_file import EvidenceFile, Stack
from meshcore.cli import _output
from meshcore.cli.explain import calls, stacks
from meshcore.cli.explain.calls import Cell, Comparison
from meshcore.cli.explain.lines import Line

_MAX_GROUPS, _MAX_COLUMNS, _MAX_STACKS = 3, 3, 6
#: A file or a pipe has no width, and a folded path cannot be searched for.
_FILE_WIDTH = 240


def line_numbers(numbers: Sequence[int]) -> str:
    return f"line{'s' if len(numbers) > 1 else ''} {format_list(map(str, numbers))}"


def print_lines(lines: Sequence[Line]) -> None:
    if not lines:
        print("The report has no fault.")
    attempts = defaultdict(list)
    for line in lines:
        attempts[line.attempt].append(line)
    for index, ((job, attempt), own) in enumerate(attempts.items()):
        if index:
            print()
        if job is not None or len(attempts) > 1:
            name = "A job without a name" if job is None else f"Job {printable(job)}"
            print(f"{name}:" if attempt is None else f"{name}, attempt {attempt}:")
        for line in own:
            entry = line.entry
            step = f", after step {entry.step:,}" if entry.step else ""
            print(printable(f"Line {line.number}, {entry.time}{step}: {entry.kind}"))
            for part in entry.message.split("\n"):
                print(f"  {printable(part)}")


def print_evidence(line: Line, evidence: EvidenceFile, *, show_all: bool) -> None:
    print(f"\nThe evidence of line {line.number}. --line chooses another.")
    if missing := set(range(evidence.size)) - {found.rank for found in evidence.ranks}:
        print(f"It lacks {format_ranks(missing)}, which could not be asked.")
    comparisons = calls.compare(evidence, line.entry.ranks)
    shown = comparisons if show_all else comparisons[:_MAX_GROUPS]
    for comparison in shown:
        _print_calls(comparison, show_all=show_all)
    if rest := len(comparisons) - len(shown):
        print(f"\n--all shows {_output.counted(rest, 'more group')}.")
    _print_stacks(stacks.in_order(evidence, line.entry.ranks), show_all=show_all)


def _print_calls(comparison: Comparison, *, show_all: bool) -> None:
    columns, difference = comparison.columns, comparison.first_difference
    finding = f"The first difference is call {difference:,}" if difference else "They do not differ"
    print(f"\nLast calls on {printable(comparison.label)}. {finding}:")
    if len(columns) > _MAX_COLUMNS:  # The largest shows what most ranks did.
        columns, rest = [*columns[: _MAX_COLUMNS - 1], columns[-1]], columns[_MAX_COLUMNS - 1 : -1]
    else:
        rest = []
    console = _output.console()
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    more = range(0, len(rest) if show_all else 0, _MAX_COLUMNS)
    for shown in (columns, *(rest[start : start + _MAX_COLUMNS] for start in more)):
        table = _output.table(
            "", "call", *(format_ranks(c.ranks) for c in shown), numeric=("call",)
        )
        for row, number in enumerate(comparison.numbers):
            cells = (_describe(column.cells[row]) for column in shown)
            mark, style = (">", "bold red") if number == difference else ("", None)
            table.add_row(mark, f"{number:,}", *cells, style=style)
        with console.capture() as captured:
            console.print(Padding.indent(table, 2))
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    if rest and not show_all:
        others = [rank for column in rest for rank in column.ranks]
        print(f"  --all shows the calls of {format_ranks(others)}.")


def _describe(cell: Cell) -> str:
    if not cell.operation:
        return cell.state
    size = f" of {cell.size}" if cell.size else ""
    state = f", {cell.state}" if cell.state in ("unfinished", "failed") else ""
    parts = f"{cell.operation}{size}{state}", cell.where and f"  at {cell.where}"
    return "\n".join(printable(part) for part in parts if part)


def _print_stacks(ordered: list[Stack], *, show_all: bool) -> None:
    if not ordered:
        return
    shown = [stack for stack in ordered if stack.is_main or "DataLoader" in stack.thread]
    if len(shown) > _MAX_STACKS:
        commonest = max(shown[_MAX_STACKS - 1 :], key=lambda stack: len(stack.ranks))
        shown = [*shown[: _MAX_STACKS - 1], commonest]
    print("\nStacks, innermost frame first:")
    for stack in ordered if show_all else shown:
        native = ", with native frames" if stack.is_native else ""
        print(f"  {format_ranks(stack.ranks)}, {printable(stack.thread) or 'a thread'}{native}:")
        for line in stacks.describe(stack.frames, show_all=show_all):
            print(f"    {printable(line)}")
    if not show_all and (rest := len(ordered) - len(shown)):
        print(f"  --all shows {_output.counted(rest, 'more stack')}.")
