"""Groups on a plugin's backend that torch creates, as in `dist.new_group`. No world owns them."""

import contextlib
import dataclasses
from functools import partial
from typing import Any

import torch

from meshcore._comm import registry
from meshcore._comm.group import Group
from meshcore._plugins import catalog
from meshcore._plugins.choice import Choice, start_backend
from meshcore._store.identity import host_id
from meshcore._torch import stores, tables
from meshcore._world import devices, process_exit
from meshcore._world.connect import connect, start_monitoring, stop_monitoring
from meshcore.backend import Backend, CompositeBackend, GroupSpec, NativeBackend, Options
from meshcore.errors import BackendUnavailableError


def create_backend(name: str, request: Any, given_options: object) -> Any:
    """What torch calls for each group. `request` is c10d's `_DistributedBackendOptions`."""
    backend = catalog.get_backend(name)
    choice = Choice(name, Options(timeout=request.timeout)).overridden((name, given_options))
    rank, size, store = request.group_rank, request.group_size, request.store
    address = stores.network_address(store)
    # torch uses a group's name again after destroy_process_group, on a store that may live on.
    store = stores.prefixed(f"meshcore/{store.add(f'meshcore/generations/{rank}', 1)}", store)
    spec = GroupSpec(
        ranks=tuple(request.global_ranks_in_group or range(size)),
        rank=rank,
        device=_current_device(backend),
        options=choice.options_for(backend),
        timeout=choice.timeout,
        store=store,
        name=request.group_id,
        description=f"torch group {request.group_id}",
        one_host=False,
        host=host_id(),
        master_addr=address[0] if address else None,
    )
    hosts = spec.agree("hosts", spec.host, lambda hosts: len(set(hosts)))
    spec = dataclasses.replace(spec, one_host=hosts == 1)
    if objection := spec.agree("objection", backend.unsuitable_reason(spec) or "", max):
        raise BackendUnavailableError(f"The backend {name!r} cannot serve this group: {objection}.")
    start_backend(backend, choice, spec.device.type)
    if isinstance(backend, NativeBackend):
        return backend.connect(spec)
    from meshcore._torch.python.group import for_c10d
    from meshcore._transports.base import PythonConnection

    connection = connect(backend, spec)
    assert isinstance(connection, PythonConnection)
    group = Group(connection, spec.name, spec.description)
    registry.enter(group)
    served = connection.torch_side(group)
    if group.on_stream:
        start_monitoring(group)
        process_exit.open_worlds[group] = lambda crash, at_exit: _end(group, abort=bool(crash))
        shutdown, abort = (partial(_end, group, abort=flag) for flag in (False, True))
        served = dataclasses.replace(served, shutdown=shutdown, abort=abort)
    return for_c10d(served, backend.device_types, spec, request)


def _end(group: Group, *, abort: bool) -> None:
    process_exit.open_worlds.pop(group, None)
    stop_monitoring([group])
    with contextlib.closing(group):
        if not abort:
            group.shutdown()


def _current_device(backend: Backend) -> torch.device:
    if isinstance(backend, CompositeBackend):
        if default := tables.default_group() and registry.find(tables.default_group().group_name):
            return default.connection.spec.device
        backend = catalog.driver_of(backend, devices.automatic_type())
    for device_type in catalog.automatic_types(backend):
        if device_type != "cpu" and devices.has_devices(backend, device_type):
            return torch.device(device_type, backend.current_device(device_type))
    return torch.device("cpu")
