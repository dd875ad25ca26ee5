"""`watch`, and the one watchdog that a process has."""

import atexit
import os
from collections.abc import Callable

from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._torch.compat import has_distributed
from meshcore._util.exit_code import cause_of_exit
from meshcore._util.settings import Timeout
from meshcore._watchdog.loop import Loop
from meshcore._watchdog.observing import own_groups
from meshcore._watchdog.report import Entry, write
from meshcore._watchdog.settings import File, Settings


class Watchdog:
    """What `watch` returns."""

    __module__ = "meshcore"

    def __init__(self) -> None:
        self._loop: Loop | None = None
        #: What the user asked for. While it is None, the default world decides.
        self._chosen: Settings | None = None

    def stop(self) -> None:
        """Stop watching this rank, until `watch` is called again. Repeating it is harmless."""
        self._chosen = Settings(warn_after=0)
        self._run_with(self._chosen)

    def _run_with(self, settings: Settings) -> None:
        if not (settings.warn_after and has_distributed()):
            loop, self._loop = self._loop, None
            if loop:
                loop.close()
        elif self._loop:
            self._loop.settings = settings
        else:
            self._loop = Loop(settings)
            # Hooks run from the last to the first, and this one must see the groups still open.
            atexit.unregister(at_exit)
            atexit.register(at_exit)


_watchdog = Watchdog()


def watch(
    warn_after: Timeout | None = None,
    abort_after: Timeout | None = None,
    report: File | None = None,
) -> Watchdog:
    """Watch every torch group in this process, and name the rank at fault when the job hangs.

    Call it on every rank, before or after `init_process_group`. It does not communicate. A wait of
    `warn_after` seconds is explained, and one of `abort_after` ends the job. `report` is a file
    that gets a line of JSON for each fault. What is left out stays as an earlier call set it, or
    else comes from `MESHCORE_WARN_AFTER` (30), `MESHCORE_ABORT_AFTER` and `MESHCORE_REPORT`.
    """
    running = _watchdog._loop.settings if _watchdog._loop else Settings.from_environment()
    return watch_with(running.overridden(warn_after, abort_after, report))


def watch_with(settings: Settings) -> Watchdog:
    _watchdog._chosen = settings
    _watchdog._run_with(settings)
    return _watchdog


def default_world_began(diagnoser: Diagnoser, settings: Settings) -> None:
    own_groups.diagnoser = diagnoser
    if _watchdog._chosen is None:
        _watchdog._run_with(settings)


def default_world_shrinks(diagnoser: Diagnoser) -> None:
    """Its faults are for the shrink to name, and a rank that is left out must disturb nobody."""
    if own_groups.diagnoser is diagnoser and (loop := _watchdog._loop):
        loop.drop_job()


def move_keys(scope: str, launchers_store: tuple[str, int] | None) -> Callable[[], None]:
    """For the next default group, which comes of a shrink. Returns what undoes it."""
    own_groups.shrunk = own_groups.Shrunk(scope, launchers_store)
    return lambda: setattr(own_groups, "shrunk", None)


def announce(entry: Entry, settings: Settings) -> bool:
    """Returns False if the watchdog is off. `settings` are the default world's."""
    settings = _watchdog._chosen or settings
    if settings.warn_after:
        write(entry, settings.report)
    return bool(settings.warn_after)


def default_world_ends(diagnoser: Diagnoser, crash: BaseException | None) -> None:
    if own_groups.diagnoser is diagnoser:
        leave(crash, final=False)
        own_groups.diagnoser = None
        if _watchdog._chosen is None:
            _watchdog._run_with(Settings(warn_after=0))


def leave(error: BaseException | None, *, final: bool) -> None:
    if loop := _watchdog._loop:
        loop.leave(error, final=final)


def at_exit() -> None:
    leave(cause_of_exit(), final=True)
    _watchdog.stop()


def _forget_in_child() -> None:
    _watchdog._loop = _watchdog._chosen = own_groups.diagnoser = own_groups.shrunk = None


os.register_at_fork(after_in_child=_forget_in_child)
