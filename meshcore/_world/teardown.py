"""Ending a world's groups without hanging, and ending the worlds that are open at exit."""

import atexit
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from meshcore._threads import await_stragglers, finishes, run_aside
from meshcore._wording import name_error
from meshcore._world.group import Group
from meshcore._world.installation import Installation
from meshcore._world.vigil import Vigil

_log = logging.getLogger("meshcore")

_ABORT_PATIENCE = 10.0
_EXIT_PATIENCE = 2.0

#: Each open world's way to close itself after a crash or after none, and the process that owns it.
_open_worlds: dict[Any, tuple[Callable[[BaseException | None], None], int]] = {}


def close_groups(
    groups: Sequence[Group], installation: Installation | None, seconds: float
) -> bool:
    """Close in an order that all ranks share. Returns whether that worked in time."""

    def close() -> None:
        if installation is not None:
            installation.end(abort=False)
        for group in groups:
            if not group.channel.closed:
                group.channel.close()

    closing, vigil = run_aside("close", close), Vigil(seconds)
    while vigil.left and not vigil.sees_end_of(closing):
        vigil.report(lambda: "for the groups to finish their operations and close")
    if closing.done() and closing.exception() is None:
        return True
    cause = closing.exception() if closing.done() else None
    _log.warning("Aborting the groups: closing them %s.", name_error(cause) if cause else "hangs")
    return False


def abort_groups(groups: Sequence[Group], installation: Installation | None = None) -> None:
    """Abort all at once, since one NCCL communicator's abort can wait for another's kernel."""
    vigil = Vigil(_ABORT_PATIENCE)
    others = installation.end(abort=True) if installation else []
    aborts = [run_aside("abort", group.channel.abort) for group in groups]
    aborts += [run_aside("abort", group.abort) for group in others]
    if not all(finishes(abort, vigil.left) for abort in aborts):
        _log.warning("A backend did not abort within %g s, and is left behind.", _ABORT_PATIENCE)


def release_groups(groups: Sequence[Group]) -> None:
    """Free the backends, whose destructors wait for whatever torch itself left in flight."""

    def release() -> None:
        for group in groups:
            group.release()

    releasing = run_aside("close", release)
    if finishes(releasing, _ABORT_PATIENCE):
        releasing.result()


def close_at_exit(world: object, close: Callable[[BaseException | None], None]) -> None:
    _open_worlds[world] = close, os.getpid()


def cancel_close_at_exit(world: object) -> None:
    _open_worlds.pop(world, None)


@atexit.register
def _close_open_worlds() -> None:
    crash = getattr(sys, "last_value", None)  # Set when Python prints an uncaught exception.
    for close, owner in reversed(list(_open_worlds.values())):
        if owner == os.getpid():  # A forked child must not close its parent's connections.
            close(crash)
    await_stragglers(_EXIT_PATIENCE)
