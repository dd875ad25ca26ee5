"""Creating the connection for a c10d backend."""

from dataclasses import replace
from typing import Any

from meshcore._comm.connections.cpu_side import CpuSide
from meshcore._comm.connections.native import NativeConnection
from meshcore._torch import native_group, stores
from meshcore.backend import GroupSpec, NativeBackend


def connect_native(
    backend: NativeBackend, spec: GroupSpec, cpu_side: CpuSide | None
) -> NativeConnection:
    own_store = None
    if backend.connects_lazily(spec.options):
        # Its calls wait on the store, which would block meshcore's own use of a shared client.
        own_store = stores.second_connection(spec.store)
    if own_store is not None:
        own_store.set_timeout(spec.timeout)
        spec = replace(spec, store=own_store)
    native = backend.connect(spec)
    is_fake = "meta" in backend.device_types
    checked = native if is_fake else native_group.with_debug_checks(native, spec)
    parts = [native_group.Part(backend.name, backend.device_types, checked)]
    if cpu_side:
        parts.append(cpu_side.part)
    group = native_group.assemble(parts, spec, bind=backend.stream_ordered)
    native_group.attach_monitors(group, parts, spec.ranks, health_check=backend.stream_ordered)
    backend.prepare_group(group, native, spec)
    connection = wrap_native(backend, spec, group, native, owned=True)
    connection.own_store = own_store
    return connection


def wrap_native(
    backend: NativeBackend, spec: GroupSpec, group: Any, native: Any, *, owned: bool
) -> NativeConnection:
    """The connection for the `ProcessGroup` `group`, whose c10d backend is `native`."""
    if backend.stream_ordered:
        from meshcore._comm.connections.native_stream import NativeStreamConnection

        return NativeStreamConnection(backend, spec, group, native, owned=owned)
    return NativeConnection(backend, spec, group, native, owned=owned)
