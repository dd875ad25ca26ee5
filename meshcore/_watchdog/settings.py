"""The watchdog's three settings, from arguments or from the environment."""

import math
import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from meshcore._util.settings import Timeout
from meshcore.errors import MeshError

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Settings:
    #: 0 if the watchdog is off.
    warn_after: float = 30
    abort_after: float = math.inf
    report: Path | None = None

    @classmethod
    def from_environment(cls) -> "Settings":
        names = ("MESHCORE_WARN_AFTER", "MESHCORE_ABORT_AFTER", "MESHCORE_REPORT")
        warn, abort, report = (os.environ.get(name, "").strip() or None for name in names)
        return cls().overridden(warn, abort, report, names)

    def overridden(
        self,
        warn_after: Timeout | str | None,
        abort_after: Timeout | str | None,
        report: File | None,
        names: tuple[str, str, str] = ("warn_after", "abort_after", "report"),
    ) -> "Settings":
        return Settings(
            self.warn_after if warn_after is None else _seconds(warn_after, names[0]),
            self.abort_after
            if abort_after is None
            else _seconds(abort_after, names[1]) or math.inf,
            self.report if report is None else _writable(report, names[2]),
        )

    @property
    def overdue(self) -> float:
        """The length of a wait that is looked into."""
        return min(self.warn_after, self.abort_after)

    @property
    def settled(self) -> float:
        """A rank in a shorter wait than this counts as busy."""
        return min(1.0, self.overdue / 2)


def _seconds(value: Any, name: str) -> float:
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if isinstance(value, bool) or not seconds >= 0:
        raise MeshError(f"{name} must be a number of seconds, or 0 for never, got {value!r}.")
    return seconds


def _writable(file: object, name: str) -> Path:
    """Checked now, since a fault's report would otherwise be lost. The script may `chdir` later."""
    if isinstance(file, str | os.PathLike):
        path = Path(file).expanduser().absolute()
        target = path if path.exists() else path.parent
        if path.parent.is_dir() and not path.is_dir() and os.access(target, os.W_OK):
            return path
    raise MeshError(f"{name} must name a file in a writable folder, got {str(file)!r}.")
