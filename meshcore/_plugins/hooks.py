"""The hooks that a plugin module may implement."""

from collections.abc import Iterable
from typing import Any

import pluggy

from meshcore.backend import Backend

PROJECT = "meshcore"

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@_hookspec
def meshcore_backends() -> Iterable[Backend]:
    """Return the plugin's backends."""
    raise NotImplementedError


@_hookspec
def meshcore_launchers() -> Iterable[Any]:
    """Return the plugin's `Launcher` instances."""
    raise NotImplementedError
