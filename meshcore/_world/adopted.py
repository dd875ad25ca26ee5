"""Communicators over process groups that the user made."""

from datetime import timedelta
from typing import Any

import torch

from meshcore._comm import registry
from meshcore._comm.connections.connect import wrap_native
from meshcore._comm.group import Group
from meshcore._plugins import catalog
from meshcore._plugins.choice import Choice
from meshcore._torch import native_group, tables
from meshcore._util.formatting import format_ranks
from meshcore._world.group_cache import Request
from meshcore._world.state import WorldState
from meshcore.backend import GroupSpec, NativeBackend, Options
from meshcore.errors import MeshError, UnsupportedError


class _UnknownBackend(NativeBackend):
    """A c10d backend that no plugin describes, so only what all backends have is assumed."""

    def __init__(self, name: str, device_type: str) -> None:
        self.name = name
        self.device_types = (device_type,)
        self.stream_ordered = device_type != "cpu"

    def connect(self, spec: GroupSpec) -> Any:
        raise UnsupportedError(f"No plugin can make new groups of {self.name!r}.")


def members_of(process_group: Any) -> tuple[int, ...]:
    description = tables.describe(process_group, "cpu")
    if description is None:
        raise MeshError(
            f"from_group needs live process groups that this rank is in, got {process_group!r}. "
            "Pass what dist.new_group returned on one of its members."
        )
    return description[0]


def device_in_use(world: WorldState, device_type: str, process_group: Any) -> torch.device:
    """Since groups exist already, the user has chosen the device, even if it is device 0."""
    if world.origin.simulated:
        return torch.device(device_type)
    if device_type not in world.devices:
        bound = process_group.bound_device_id
        if bound is None or bound.type != device_type:
            _require_backend(process_group, device_type)
            bound = torch.device(device_type, _UnknownBackend("", "").current_device(device_type))
        world.devices[device_type] = bound
    return world.devices[device_type]


def _require_backend(process_group: Any, device_type: str) -> tuple[tuple[int, ...], str, Any]:
    ranks, name = tables.describe(process_group, device_type) or ((), None)
    native = native_group.backend_of(process_group, torch.device(device_type))
    if name is None or native is None:
        raise MeshError(
            f"The group of {format_ranks(ranks)} has no backend for {device_type!r} tensors. "
            "Pass the device type that it was made for."
        )
    return ranks, name, native


def choice_behind(group: Group) -> Choice:
    """The backend and options that groups derived from this one inherit."""
    if isinstance(group.backend, _UnknownBackend) or "meta" in group.backend.device_types:
        return Choice(None, Options(timeout=group.connection.spec.timeout))
    return Choice(group.backend.name, group.connection.spec.options)


def default_group_timeout() -> timedelta | None:
    """The timeout of the default group that the user made, if its backends tell it."""
    process_group = tables.default_group()
    if transport := registry.find(process_group.group_name):
        return timedelta(seconds=transport.seconds)
    device_types = tables.members_and_backends(process_group)[1]
    natives = (native_group.backend_of(process_group, torch.device(kind)) for kind in device_types)
    return max(filter(None, map(tables.timeout_of, natives)), default=None)


def default_request(world: WorldState) -> Request:
    """A request for a group like the default group that the user made."""
    process_group = tables.default_group()
    names = tables.members_and_backends(process_group)[1]
    device = world.device if world.device.type in names else torch.device("cpu")
    name = _require_backend(process_group, device.type)[1]
    if names.get("cpu", name) != name:
        name = f"cpu:{names['cpu']},{device.type}:{name}"
    timeout = default_group_timeout() or world.choice.timeout
    choice = Choice(name.replace("meshcore_", ""), Options(timeout=timeout))
    world.groups.candidates(choice, device.type)  # This raises if no plugin serves it.
    return world.request_for_all(choice, device)


def adopt_group(world: WorldState, process_group: Any, device: torch.device, label: str) -> Group:
    """The `Group` for a torch group. If that came from a mesh, the `Group` exists already."""
    for group in world.groups.all():
        if not group.stopped and group.name == process_group.group_name:
            group.add_label(label)
            return group
    ranks, name, native = _require_backend(process_group, device.type)
    plugins = (b for b in catalog.usable_backends(device.type) if b.name == name)
    backend = next((b for b in plugins if isinstance(b, NativeBackend)), None)
    backend = backend or _UnknownBackend(name, device.type)
    timeout = tables.timeout_of(native) or world.choice.timeout
    spec = GroupSpec(
        ranks=ranks,
        rank=process_group.rank(),
        device=device,
        options=backend.options_class(timeout=timeout),
        timeout=timeout,
        store=None,
        name=process_group.group_name,
        description=process_group.group_desc,
        one_host=False,
    )
    connection = wrap_native(backend, spec, process_group, native, owned=False)
    return world.groups.add(connection, f"torch/{spec.name}", label)
