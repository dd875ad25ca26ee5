"""Backends for tests. All of them move real data between real processes."""

import os
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch

import meshcore
from meshcore_gloo import GlooBackend, GlooOptions


def register(*backends, launchers=()):
    class Plugin:
        @meshcore.hookimpl
        def meshcore_backends(self):
            return list(backends)

        @meshcore.hookimpl
        def meshcore_launchers(self):
            return list(launchers)

    meshcore.register_plugin(Plugin())


@dataclass(frozen=True, kw_only=True)
class OtherOptions(GlooOptions):
    split: bool = False


class OtherGloo(GlooBackend):
    """Gloo under another name, which keeps a record of what it is asked."""

    name = "other"
    priority = 0
    options_class = OtherOptions

    def __init__(self, **attributes):
        vars(self).update(attributes)
        self.events = []

    def options_from_native(self, native):
        return None

    def connect(self, spec):
        self.events.append(("split" if spec.split_from else "connect", spec.ranks))
        if spec.split_from:
            self._meet_in_parent(spec.split_from)
        return super().connect(replace(spec, split_from=None))

    def splits(self, options):
        return options.split

    def skip_split(self, parent, device):
        self.events.append(("skip", ()))
        self._meet_in_parent(parent)

    def _meet_in_parent(self, parent):
        """Like ncclCommSplit, this hangs unless every rank of the parent calls it."""
        parent.allreduce([torch.zeros(1)]).wait()


class Accelerator(OtherGloo):
    """Stands in for a vendor's devices, of which MOCK_DEVICES lists the visible ones' ids.

    It borrows the device type "hpu", which torch knows by name. No tensor can be made there, so
    with `carries_cpu` it takes CPU tensors.
    """

    name = "mock"
    priority = 50
    shares_devices = False
    cpu_only_operations = frozenset()

    def __init__(self, *, carries_cpu=True, **attributes):
        super().__init__(**attributes)
        self.device_types = ("hpu", "cpu") if carries_cpu else ("hpu",)
        self.named_only_device_types = ("cpu",)
        self.state = SimpleNamespace(current=0, bound=[])

    def unavailable_reason(self):
        return None if self.device_ids("hpu") else "no hpu device is visible"

    def device_ids(self, device_type):
        return os.environ.get("MOCK_DEVICES", "").split()

    def current_device(self, device_type):
        return self.state.current

    def bind_device(self, device):
        self.state.current = device.index
        self.state.bound.append(device.index)

    def connect(self, spec):
        assert self.state.bound, "the device must be bound before the first communicator"
        return super().connect(
            replace(spec, options=replace(spec.options, interface="lo")) if spec.one_host else spec
        )
