"""Closing the worlds that are still open at exit, and knowing why the process ends."""

import atexit
import dis
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from meshcore._plugins import catalog
from meshcore._util.threads import NAME_PREFIX, join_threads

_PATIENCE = 2.0

#: Each open world's way to close itself, after a crash or after none.
open_worlds: dict[object, Callable[[BaseException | None], None]] = {}
#: The last code that was given to `sys.exit`, and the program's outermost frame.
_exits: list[tuple[Any, FrameType]] = []


@functools.cache
def note_exit_codes() -> None:
    """Wrap `sys.exit`. An exit hook has no other way to tell a failure from a clean end."""
    original = sys.exit

    @functools.wraps(original)
    def exit_and_note(code: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            *_, (outermost, _) = traceback.walk_stack(sys._getframe())
            _exits[:] = [(code, outermost)]
        original(code)

    sys.exit = exit_and_note


def _cause() -> BaseException | None:
    while _exits:
        code, outermost = _exits.pop()
        # A program that caught its `SystemExit` has ended by returning.
        if not dis.opname[outermost.f_code.co_code[outermost.f_lasti]].startswith("RETURN"):
            return getattr(sys, "last_value", SystemExit(code) if code else None)
    return getattr(sys, "last_value", None)  # Set when Python prints an uncaught exception.


@atexit.register
def _at_exit() -> None:
    cause = _cause()
    if isinstance(cause, SystemExit):
        for backend in catalog.installed_backends():
            backend.exit_failing(cause.code if isinstance(cause.code, int) else 1)
    for close in reversed(list(open_worlds.values())):
        close(cause)
    # A thread that comes back from C++ while Python finalises would abort the process.
    join_threads([t for t in threading.enumerate() if t.name.startswith(NAME_PREFIX)], _PATIENCE)
