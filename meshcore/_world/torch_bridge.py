"""`TorchBridge`: a world's place in torch's process-wide state."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from meshcore._comm import registry
from meshcore._comm.group import Group
from meshcore._plugins import catalog
from meshcore._plugins.choice import Choice
from meshcore._torch import tables
from meshcore._world.group_cache import Request
from meshcore._world.torch_backends import name_in_torch
from meshcore.backend import NativeBackend, Options
from meshcore.errors import UnsupportedError


def choice_for_torch(wanted: Choice, device_type: str) -> Choice:
    """The backend of torch's default group: the user's, but a c10d one in place of a transport.

    A composite backend stays, since no other may serve all the ranks' devices.
    """
    natives = [b for b in catalog.usable_backends(device_type) if isinstance(b, NativeBackend)]
    automatic = [b for b in natives if device_type in catalog.automatic_types(b)]
    name = catalog.name_on(wanted.name, device_type)
    is_transport = name not in (None, *(backend.name for backend in natives))
    if automatic and is_transport and not catalog.is_composite(name):
        with_cpu = catalog.cpu_side(wanted.name, device_type)
        both = f"cpu:gloo,{device_type}:{automatic[0].name}" if with_cpu else None
        return Choice(both, Options(timeout=wanted.timeout))
    return wanted


def check_timeout_can_change(group: Group) -> None:
    if group.key is None and group.process_group() is tables.default_group():
        raise UnsupportedError(
            "meshcore does not change the timeout of a default group that it adopted. "
            "Pass timeout= to dist.init_process_group, or make the mesh with init_device_mesh."
        )


class TorchBridge:
    """torch's default group is `default`, made from `request`, or with None one of the user's."""

    def __init__(
        self, on_destroy: Callable[[], None], request: Any = None, default: Group | None = None
    ) -> None:
        self.request: Request = request
        self.default: Group | None = None
        self._on_destroy = on_destroy
        self._padding = 0
        self._entered: dict[Group, weakref.finalize[[], Any]] = {}
        self._default_finalizer: weakref.finalize[[], Any] | None = None
        self.set_default(default)

    def set_default(self, group: Group | None) -> None:
        if self._default_finalizer is not None:
            self._default_finalizer.detach()
        if group is not None:
            self._enter(group)
            self._entered[group].detach()
            group.connection.become_default()
            tables.set_default_group(group.process_group())
        self.default = group
        self._default_finalizer = tables.on_destroy(
            tables.default_group(), self._torch_destroyed_all
        )

    def enter(self, groups: Iterable[Group], padding: int) -> None:
        """Enter new groups, and `padding` rows that even out the tables' lengths across ranks."""
        for group in groups:
            self._enter(group)
        tables.pad_names(padding - self._padding)
        self._padding = padding

    def end(self, *, abort: bool) -> list[Any]:
        """Take the world out of torch's tables. If the default group is ours, empty them.

        Returns the groups that torch or the user made, if they remain to be aborted.
        """
        others: list[Any] = []
        if self._default_finalizer is not None:
            self._default_finalizer.detach()
            if self.default is None:
                for group in list(self._entered):
                    self._remove(group)
                tables.unpad_names()
            elif abort:
                ours = [group.process_group() for group in self._forget_all()]
                others = [group for group in tables.drop_default_group() if group not in ours]
            else:
                tables.clear_default_group()
                for group in self._forget_all():
                    group.mark_stopped()
        self._default_finalizer = None  # This comes last, so that an abort can follow a hang.
        return others

    def _enter(self, group: Group) -> None:
        if group in self._entered or group.key is None or group.stopped:
            return
        process_group = group.process_group()
        name = "fake" if group.unused else name_in_torch(group.backend)
        store = group.connection.spec.store
        backends = dict.fromkeys(group.backend.device_types, name)
        if cpu := group.connection.cpu_side:
            backends = {"cpu": cpu.backend.name, group.connection.spec.device.type: name}
        tables.enter(process_group, backends, group.ranks, store)
        self._entered[group] = tables.on_destroy(process_group, group.mark_stopped)
        registry.enter(group)
        group.on_close.append(partial(self._remove, group))

    def _remove(self, group: Group) -> None:
        if finalizer := self._entered.pop(group, None):
            finalizer.detach()
            tables.remove(group.process_group())

    def _forget_all(self) -> list[Group]:
        entered, self._entered = self._entered, {}
        for finalizer in entered.values():
            finalizer.detach()
        return list(entered)

    def _torch_destroyed_all(self) -> None:
        self._default_finalizer = None
        for group in self._forget_all():
            group.mark_stopped()
        self._on_destroy()
