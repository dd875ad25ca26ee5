"""Switching the watchdog on and off. The recorder is imported only when it is needed."""

import math
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from meshcore._torch.compat import has_distributed
from meshcore._util.settings import Timeout
from meshcore._watchdog.settings import RUN_VARIABLE, File, Settings, is_asked_for
from meshcore.errors import MeshError

if TYPE_CHECKING:
    from meshcore._watchdog.recorder.watcher import Watcher
    from meshcore._watchdog.report import ReportEntry


class Watchdog:
    """What `watch` returns."""

    __module__ = "meshcore"

    def __init__(self) -> None:
        self._watcher: Watcher | None = None
        #: Whether `watch` or `stop` was called. If so, the environment has no more say.
        self._chosen = False
        #: The variables that `watch` has set, with their earlier values.
        self._replaced: dict[str, str | None] = {}

    def stop(self) -> None:
        """Stop watching this rank, until `watch` is called again. Repeating it is harmless."""
        self._chosen = True
        self._export({})
        self._run_with(Settings(warn_after=0))

    def _export(self, variables: dict[str, str]) -> None:
        for name, value in self._replaced.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._replaced = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)

    def _run_with(self, settings: Settings) -> None:
        if not (settings.warn_after and has_distributed() and sys.platform == "linux"):
            watcher, self._watcher = self._watcher, None
            if watcher:
                watcher.close()
        elif self._watcher:
            self._watcher.configure(settings)
        else:
            from meshcore._watchdog.recorder.watcher import Watcher

            self._watcher = Watcher(settings)


_watchdog = Watchdog()


def watch(
    warn_after: Timeout | None = None,
    abort_after: Timeout | None = None,
    report: File | None = None,
    *,
    on_fault: "Callable[[ReportEntry], object] | None" = None,
    abort_grace: Timeout | None = None,
    metrics: File | None = None,
) -> Watchdog:
    """Watch every torch group in this process, and name the rank at fault when the job hangs.

    Call it on every rank, before or after `init_process_group`, or in the script that starts the
    ranks. It does not communicate. A wait of `warn_after` seconds is explained, and one of
    `abort_after` ends the job. `report` is a file that gets a line of JSON for each fault, and
    `metrics` one for Prometheus. What is left out stays as an earlier call set it, or else comes
    from a variable such as `MESHCORE_WARN_AFTER`.

    `on_fault(fault)` is called in this process, on a thread, for each such line. It must not call a
    collective. An abort waits for it, for at most `abort_grace` seconds.
    """
    if on_fault is not None and not callable(on_fault):
        raise MeshError(f"on_fault must be a function that takes the fault, got {on_fault!r}.")
    running = _watchdog._watcher.settings if _watchdog._watcher else Settings.from_environment()
    seconds = {"warn_after": warn_after, "abort_after": abort_after, "abort_grace": abort_grace}
    settings = running.overridden({**seconds, "report": report, "metrics": metrics})
    _watchdog._chosen = True
    _watchdog._export(settings.as_environment() if settings.warn_after else {})
    _watchdog._run_with(settings)
    if on_fault is not None and _watchdog._watcher:
        _watchdog._watcher.callbacks.on_fault = on_fault
    return _watchdog


def abort_after() -> float:
    """In seconds. It is infinite in an unwatched process."""
    return _watchdog._watcher.settings.abort_after if _watchdog._watcher else math.inf


def watch_from_import() -> None:
    """At the end of `import torch`, if `MESHCORE_WATCH` is set."""
    if os.environ.get(RUN_VARIABLE) == str(os.getpid()) and has_distributed():
        import meshcore

        meshcore.register_with_torch()
    watch_if_asked()


def watch_if_asked() -> None:
    if not (_watchdog._chosen or _watchdog._watcher) and is_asked_for():
        _watchdog._run_with(Settings.from_environment())
