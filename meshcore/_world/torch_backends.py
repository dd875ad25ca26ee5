"""Plugins' names in `torch.distributed`, for `init_process_group` and `new_group`."""

import contextlib
import dataclasses
import json
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from meshcore._comm.connections import connect
from meshcore._comm.connections.python import PythonConnection
from meshcore._comm.group import Group
from meshcore._comm.stream_monitor import monitor
from meshcore._control.identity import host_id
from meshcore._plugins import catalog
from meshcore._plugins.choice import Choice
from meshcore._torch import stores, tables
from meshcore._watchdog.observing import own_groups
from meshcore._world import devices, process_exit
from meshcore.backend import Backend, GroupSpec, NativeBackend, Options
from meshcore.errors import BackendUnavailableError

_registered: set[str] = set()


def register_with_torch() -> None:
    """Make every plugin's name valid in `dist.init_process_group` and `dist.new_group`.

    A name of torch's own is never taken: a transport called "mpi" becomes "meshcore_mpi".
    Repeating the call is harmless, and it does not communicate.
    """
    for backend in catalog.installed_backends():
        name_in_torch(backend)


def name_in_torch(backend: Backend) -> str:
    """A name under which torch can make more groups of this backend."""
    name = backend.name
    if name not in _registered and tables.knows_backend(name):
        if isinstance(backend, NativeBackend):
            return name
        name = f"meshcore_{name}"
    if name not in _registered:
        tables.add_backend(name, backend.device_types, partial(_create, backend.name))
        _registered.add(name)
    return name


def _create(name: str, request: Any, given_options: object) -> Any:
    """What torch calls for each group. `request` is c10d's `_DistributedBackendOptions`."""
    backend = catalog.get_backend(name)
    choice = Choice(name, Options(timeout=request.timeout)).overridden((name, given_options))
    rank, size, store = request.group_rank, request.group_size, request.store
    address = stores.network_address(store)
    # torch uses a group's name again after destroy_process_group, on a store that may live on.
    store = stores.prefixed(f"meshcore/{store.add(f'meshcore/generations/{rank}', 1)}", store)
    exchange = partial(_exchange, store, size, choice.timeout)
    spec = GroupSpec(
        ranks=tuple(request.global_ranks_in_group or range(size)),
        rank=rank,
        device=_current_device(backend),
        options=choice.options_for(backend),
        timeout=choice.timeout,
        store=store,
        name=request.group_id,
        description=f"torch group {request.group_id}",
        one_host=len(exchange("host", host_id())) == 1,
        master_addr=address[0] if address else None,
    )
    if objection := next(
        filter(None, exchange("objection", backend.unsuitable_reason(spec))), None
    ):
        raise BackendUnavailableError(f"The backend {name!r} cannot serve this group: {objection}.")
    backend.start()
    if isinstance(backend, NativeBackend):
        return backend.connect(spec)
    from meshcore._torch.python.group import for_c10d

    connection = connect(backend, spec)
    assert isinstance(connection, PythonConnection)
    own_groups.groups[spec.name] = group = Group(connection, spec.name, spec.description)
    served = connection.torch_side(group)
    if group.on_stream:
        monitor().add(group)
        process_exit.open_worlds[group] = lambda crash: _end(group, abort=bool(crash))
        shutdown, abort = (partial(_end, group, abort=flag) for flag in (False, True))
        served = dataclasses.replace(served, shutdown=shutdown, abort=abort)
    return for_c10d(served, backend.device_types, spec)


def _end(group: Group, *, abort: bool) -> None:
    """For a group that no world owns."""
    process_exit.open_worlds.pop(group, None)
    monitor().remove([group])
    with contextlib.closing(group):
        if not abort:
            group.shutdown()


def _current_device(backend: Backend) -> torch.device:
    for device_type in catalog.automatic_types(backend):
        if device_type != "cpu" and devices.has_devices(backend, device_type):
            return torch.device(device_type, backend.current_device(device_type))
    return torch.device("cpu")


def _exchange(
    store: Any, size: int, timeout: timedelta, topic: str, own: str | None
) -> list[str | None]:
    """Up to two distinct words of the members'. Only the last to arrive reads them all."""
    store.append(f"{topic}/words", json.dumps(own) + "\n")
    if store.add(f"{topic}/count", 1) == size:
        words = dict.fromkeys(store.get(f"{topic}/words").splitlines())
        store.set(topic, b"[%s]" % b",".join(list(words)[:2]))
    store.wait([topic], timeout)
    return list(json.loads(store.get(topic)))
