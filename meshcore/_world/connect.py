"""Connecting a group on any kind of backend. Code for one kind is imported when it is needed."""

from collections.abc import Collection

from meshcore._comm.connections.base import Connection
from meshcore._comm.connections.connect import connect_native
from meshcore._comm.connections.cpu_side import CpuSide
from meshcore._comm.group import Group
from meshcore._plugins.catalog import driver_of
from meshcore.backend import Backend, CompositeBackend, GroupSpec, NativeBackend


def connect(backend: Backend, spec: GroupSpec, for_cpu: NativeBackend | None = None) -> Connection:
    """`for_cpu` is the Gloo of a group that was asked for as "cpu:gloo,cuda:nccl"."""
    if spec.device.index is not None:  # The current device is per thread.
        driver_of(backend, spec.device.type).bind_device(spec.device)
    if isinstance(backend, CompositeBackend):
        from meshcore._transports.composite import connect_composite

        return connect_composite(backend, spec, connect)
    cpu_side = CpuSide.connect(for_cpu, spec) if for_cpu else None
    if isinstance(backend, NativeBackend):
        connection: Connection = connect_native(backend, spec, cpu_side)
    else:
        from meshcore._transports.connect import connect_transport

        connection = connect_transport(backend, spec)
    connection.cpu_side = cpu_side
    return connection


def start_monitoring(group: Group) -> None:
    """Have the `StreamMonitor` check the group, if its calls run on a stream."""
    if group.on_stream:
        from meshcore._comm.stream_monitor import monitor

        monitor().add(group)


def stop_monitoring(groups: Collection[Group]) -> None:
    if any(group.on_stream for group in groups):
        from meshcore._comm.stream_monitor import monitor

        monitor().remove(groups)
