"""Timeouts, and the `MESHCORE_*` variables that are not about the launcher."""

import os
from datetime import timedelta
from numbers import Real
from typing import Any

from meshcore.errors import MeshError

Timeout = float | timedelta

# c10d counts whole milliseconds, reads 0 as "wait for ever", and polls with a 32-bit count.
_SHORTEST = timedelta(milliseconds=1)
LONGEST_TIMEOUT = timedelta(days=20)


def as_timeout(value: object, name: str = "timeout") -> timedelta:
    """Check seconds or a timedelta. A value above c10d's longest wait is lowered to that."""
    if type(value) is timedelta and _SHORTEST <= value <= LONGEST_TIMEOUT:
        return value
    plain: Any = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's.
    seconds = plain.total_seconds() if isinstance(plain, timedelta) else plain
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, Real)
        or not float(seconds) >= _SHORTEST.total_seconds()
    ):
        raise MeshError(
            f"{name} must be a number of seconds (0.001 or more) or a timedelta, got {value!r}."
        )
    return timedelta(seconds=min(float(seconds), LONGEST_TIMEOUT.total_seconds()))


def default_timeout(device_type: str) -> timedelta:
    """The timeout that torch gives a group on this device, if it is given none."""
    return timedelta(minutes=10 if device_type == "cuda" else 30)


def requested_timeout(value: Timeout | None) -> timedelta | None:
    """The user's timeout: `value`, or else `MESHCORE_TIMEOUT`."""
    if value is not None:
        return as_timeout(value)
    text = os.environ.get("MESHCORE_TIMEOUT", "").strip()
    if not text:
        return None
    try:
        seconds = float(text)
    except ValueError:
        raise MeshError(
            f"MESHCORE_TIMEOUT must be a number of seconds, such as 600, got {text!r}."
        ) from None
    return as_timeout(seconds, "MESHCORE_TIMEOUT")


def job_id_from_user() -> str | None:
    return os.environ.get("MESHCORE_JOB_ID", "").strip() or None


def checks_collectives() -> bool:
    return bool(switch("MESHCORE_CHECK"))


def switch(name: str) -> bool | None:
    """A variable that is on or off, or None if it is not set."""
    text = os.environ.get(name, "").strip().lower()
    if not text:
        return None
    if text in ("0", "false", "no", "off"):
        return False
    if text in ("1", "true", "yes", "on"):
        return True
    raise MeshError(f"{name} must be 1 or 0, got {text!r}.")
