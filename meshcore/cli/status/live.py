"""`status --live`: surveys a job again and again, until it ends or the user quits."""

import contextlib
import json
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial

from rich.live import Live
from rich.text import Text

from meshcore.cli import _output
from meshcore.cli.status.snapshot import Snapshot, show, take_snapshot
from meshcore.errors import CommError, CommTimeoutError

#: Seconds between surveys. If a survey takes longer than this, so does the pause.
_PAUSE = 2.0

#: Shows a snapshot, and why the job has not answered since.
_Draw = Callable[[Snapshot, str], None]
#: Waits for so many seconds, and returns whether the user has asked to quit.
_Pause = Callable[[float], bool | None]


def follow(address: tuple[str, int], first: Snapshot, *, as_json: bool) -> Snapshot:
    """Returns the last snapshot. Into a file or a pipe, one is printed after the other."""
    console = _output.console()
    if as_json or not console.is_terminal or console.is_dumb_terminal:
        last, ending = _repeat(address, first, partial(_print, as_json=as_json), time.sleep)
    else:
        with _keys() as pause, Live(console=console, screen=True, auto_refresh=False) as screen:
            last, ending = _repeat(address, first, partial(_draw, screen, address), pause)
        print(show(last))  # The screen is gone, and the job may be too.
    if ending:
        print(ending, file=sys.stderr)
    return last


def _repeat(
    address: tuple[str, int], snapshot: Snapshot, draw: _Draw, pause: _Pause
) -> tuple[Snapshot, str | None]:
    """Returns the last snapshot and, if the job has ended, a sentence that says so."""
    problem, took = "", 0.0
    while True:
        draw(snapshot, problem)
        if pause(max(_PAUSE, took)):
            return snapshot, None
        began = time.monotonic()
        try:
            snapshot, problem = take_snapshot(address), ""
        except CommTimeoutError as error:
            problem = str(error)
        except CommError:
            return snapshot, "The job at {}:{} has ended since that answer.".format(*address)
        took = time.monotonic() - began


def _print(snapshot: Snapshot, problem: str, *, as_json: bool) -> None:
    if problem:
        print(problem, file=sys.stderr)
    elif as_json:
        print(json.dumps(asdict(snapshot)), flush=True)
    else:
        print(f"{time.strftime('%X')}\n{show(snapshot)}\n", flush=True)


def _draw(screen: Live, address: tuple[str, int], snapshot: Snapshot, problem: str) -> None:
    text = Text()
    text.append("{}:{}  {}  q quits\n".format(*address, time.strftime("%X")), "reverse")
    if problem:
        text.append(f"{problem} Its last answer was:\n", "bold red")
    text.append(show(snapshot))
    text.highlight_regex("(?m)^Held up:", "bold red")
    screen.update(text, refresh=True)


@contextlib.contextmanager
def _keys() -> Iterator[_Pause]:
    """Read keys as they are pressed, and restore the terminal afterwards."""
    import termios
    import tty

    if not os.isatty(0):
        yield time.sleep
        return
    before = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield _wait_for_q
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, before)


def _wait_for_q(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while select.select([0], [], [], max(deadline - time.monotonic(), 0))[0]:
        if os.read(0, 1) in (b"q", b"Q", b""):
            return True
    return False
