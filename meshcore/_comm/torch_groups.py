"""The c10d backends under the groups that torch made, and their failures."""

import contextlib
import weakref
from typing import Any

import torch

from meshcore._plugins import catalog
from meshcore._torch import native_group, tables
from meshcore.backend import NativeBackend


def backends_of(process_group: Any) -> list[tuple[NativeBackend | None, Any]]:
    """Pairs of a plugin, or None if there is none, and a c10d backend of the group."""
    plugins = {b.name: b for b in catalog.installed_backends() if isinstance(b, NativeBackend)}
    _, names = tables.members_and_backends(process_group)
    device_types = {name: device_type for device_type, name in names.items()}
    pairs = []
    for name, device_type in device_types.items():
        native = native_group.backend_of(process_group, torch.device(device_type))
        if native is not None:
            pairs.append((plugins.get(name), native))
    return pairs


class TorchGroups:
    """Finds torch's groups whose backend has aborted a call, and left wrong values behind."""

    def __init__(self) -> None:
        self._ignored: weakref.WeakSet[Any] = weakref.WeakSet()

    def ignore(self, process_group: Any) -> None:
        self._ignored.add(process_group)

    def find_failure(self) -> tuple[Any, Exception] | None:
        if tables.default_group() is None:
            return None
        for process_group in tables.groups().values():
            if process_group in self._ignored:
                continue
            with contextlib.suppress(KeyError):  # Another thread has just destroyed it.
                for plugin, native in backends_of(process_group):
                    if plugin and not plugin.has_watchdog and (error := plugin.failure(native)):
                        return process_group, error
        return None
