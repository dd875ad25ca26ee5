"""Noting `sys.exit`'s code. An exit hook has no other way to tell a failure from a clean end.

`import meshcore` loads this module, so what takes time to import is imported on use.
"""

import sys
from types import FrameType

#: With which meshcore ends a process that is stuck: `EX_TEMPFAIL` of sysexits.h.
ABORT_CODE = 75

_original = sys.exit
#: The main thread's last call, if it was a failure: the exit, and the caller's frame.
_noted: list[tuple[SystemExit, FrameType]] = []


def wrap_sys_exit() -> None:
    """This must come early: `sys.exit(main())` looks the function up before `main` runs."""

    def exit(status: str | int | None = None, /) -> None:
        import threading

        if threading.current_thread() is threading.main_thread():
            noted = SystemExit(status)
            noted.__context__ = sys.exception()
            _noted[:] = [(noted, sys._getframe(1))] if status else []
        _original(status)

    sys.exit = exit  # type: ignore[assignment]


def cause_of_exit() -> BaseException | None:
    """For an exit hook: what ends the process, unless it ends well."""
    # `last_value` is set when Python prints an uncaught exception.
    return getattr(sys, "last_value", None) or _failing_exit()


def _failing_exit() -> SystemExit | None:
    import opcode

    if not _noted:
        return None
    frame: FrameType | None
    noted, frame = _noted[0]
    while frame is not None:
        if opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            return None  # It was caught: a frame that it was raised in went on to its end.
        frame = frame.f_back
    return noted
