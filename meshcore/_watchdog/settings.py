"""The watchdog's settings, from arguments or from the environment."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Any

from meshcore._util.settings import switch
from meshcore.errors import MeshError

File = str | os.PathLike[str]

SWITCH = "MESHCORE_WATCH"
#: `meshcore run` puts the script's process id here.
RUN_VARIABLE = "MESHCORE_RUN_PID"

_SECONDS, _FILES = ("warn_after", "abort_after", "abort_grace"), ("report", "metrics")
#: Each of these variables asks a mesh to start the watchdog.
_ASKING = ("warn_after", "abort_after", *_FILES)


@dataclass(frozen=True)
class Settings:
    #: 0 if the watchdog is off.
    warn_after: float = 30
    abort_after: float = math.inf
    abort_grace: float = 60
    report: str | None = None
    metrics: str | None = None

    @classmethod
    def from_environment(cls) -> "Settings":
        """The paths are left for the monitor to check: a cluster's mistake must fail no job."""
        given = {name: _from_variable(name) for name in (*_SECONDS, *_FILES)}
        return cls()._with(given, _variable)

    def as_environment(self) -> dict[str, str]:
        """The variables that make a new process watch with these settings."""
        values = {_variable(k): "" if v is None else str(v) for k, v in asdict(self).items()}
        return {SWITCH: "1", **values}

    def overridden(self, given: Mapping[str, Any], spell: Callable[[str], str] = str) -> "Settings":
        """None leaves a setting as it is. `spell` gives a setting's name as the user typed it."""
        settings = self._with(given, spell)
        for name in _FILES:
            if given.get(name) is not None and not can_write(getattr(settings, name)):
                raise _not_a_file(spell(name), given[name])
        return settings

    def _with(self, given: Mapping[str, Any], spell: Callable[[str], str]) -> "Settings":
        changes: dict[str, Any] = {}
        for name in (*_SECONDS, *_FILES):
            if given.get(name) is not None:
                parse = _absolute if name in _FILES else as_seconds
                changes[name] = parse(given[name], spell(name))
        if changes.get("abort_after") == 0:
            changes["abort_after"] = math.inf
        if changes.get("abort_grace") == math.inf:
            raise MeshError(f"{spell('abort_grace')} must be finite, or an abort could never end.")
        return replace(self, **changes)

    @property
    def overdue(self) -> float:
        """The monitor investigates a wait that has lasted this long."""
        return min(self.warn_after, self.abort_after)

    @property
    def settled(self) -> float:
        """A rank that has waited for less than this counts as busy."""
        return min(1.0, self.overdue / 2)

    @property
    def lingering(self) -> float:
        """A signal that comes after a wait of this length has ended a job that was hanging."""
        return min(5.0, self.overdue)

    @property
    def stalled(self) -> float:
        """A job that has made no call for this long has stalled, if its stacks stand still."""
        return 10 * self.warn_after


def is_asked_for() -> bool:
    """Whether the environment asks a mesh to start the watchdog."""
    chosen = switch(SWITCH)
    return any(map(_from_variable, _ASKING)) if chosen is None else chosen


def as_seconds(value: Any, name: str) -> float:
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if isinstance(value, bool) or not seconds >= 0:
        raise MeshError(f"{name} must be a number of seconds, 0 or more, got {value!r}.")
    return seconds


def can_write(path: str) -> bool:
    folder = os.path.dirname(path)
    target = path if os.path.exists(path) else folder
    return os.path.isdir(folder) and not os.path.isdir(path) and os.access(target, os.W_OK)


def _variable(name: str) -> str:
    return f"MESHCORE_{name.upper()}"


def _from_variable(name: str) -> str | None:
    return os.environ.get(_variable(name), "").strip() or None


def _absolute(file: object, name: str) -> str:
    """The script may `chdir` later."""
    if not isinstance(file, str | os.PathLike):
        raise _not_a_file(name, file)
    return os.path.join(os.getcwd(), os.path.expanduser(file))


def _not_a_file(name: str, file: object) -> MeshError:
    return MeshError(f"{name} must name a file in a writable folder, got {str(file)!r}.")
