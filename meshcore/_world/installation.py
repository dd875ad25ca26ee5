"""`Installation`: a world's place in torch's process-wide state."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from meshcore._torch import tables
from meshcore._world.group import Group
from meshcore._world.torch_names import name_in_torch


class Installation:
    """torch's default group is `own_default`, or if that is None, one that the user made."""

    def __init__(self, own_default: Group | None, on_destroy: Callable[[], None]) -> None:
        self._owns_default = own_default is not None
        self._padding = 0
        self._entered: dict[Group, weakref.finalize[[], Any]] = {}
        self._on_destroy = on_destroy
        self._destroyed = False
        if own_default is not None:
            self._enter(own_default)
            self._entered[own_default].detach()
            tables.set_default_group(own_default.process_group())
        self._default_watch = tables.on_destroy(tables.default_group(), self._torch_destroyed_all)

    def update(self, groups: Iterable[Group], padding: int) -> None:
        """Enter new groups, and `padding` rows that even out the tables' lengths across ranks."""
        for group in groups:
            self._enter(group)
        tables.pad_names(padding - self._padding)
        self._padding = padding

    def _enter(self, group: Group) -> None:
        if group in self._entered or group.key is None or group.channel.closed:
            return
        spec, process_group = group.spec, group.process_group()
        name = name_in_torch(group.backend)
        tables.enter(process_group, name, group.backend.device_types, spec.ranks, spec.store)
        self._entered[group] = tables.on_destroy(process_group, group.channel.mark_closed)

    def end(self, *, abort: bool) -> list[Any]:
        """Take the world out of torch's tables, and with our own default group, empty them.

        Returns the groups that torch or the user made, if they remain to be aborted.
        """
        self._default_watch.detach()
        others = []
        if self._destroyed:
            pass
        elif not self._owns_default:
            for group, watch in self._entered.items():
                watch.detach()
                tables.remove(group.process_group())
            tables.unpad_names()
        elif abort:
            ours = [group.process_group() for group in self._entered]
            others = [group for group in tables.drop_default_group() if group not in ours]
        else:
            tables.clear_default_group()
            self._mark_all_closed()
        self._destroyed = True
        return others

    def _torch_destroyed_all(self) -> None:
        self._destroyed = True
        self._mark_all_closed()
        self._on_destroy()

    def _mark_all_closed(self) -> None:
        """torch has shut the groups down, and once is enough."""
        for group, watch in self._entered.items():
            watch.detach()
            group.channel.mark_closed()
