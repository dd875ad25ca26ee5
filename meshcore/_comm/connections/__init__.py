"""Connecting to any kind of backend."""

from meshcore._comm.builtin_backends import UnusedBackend
from meshcore._comm.connections.base import Connection
from meshcore._comm.connections.cpu_side import CpuSide
from meshcore._comm.connections.native import connect_native
from meshcore._comm.connections.stream import StreamConnection
from meshcore._comm.connections.transport import TransportConnection
from meshcore._comm.connections.unused import UnusedConnection
from meshcore.backend import Backend, GroupSpec, NativeBackend, StreamTransport, Transport


def connect(backend: Backend, spec: GroupSpec, for_cpu: NativeBackend | None = None) -> Connection:
    if spec.device.index is not None:
        backend.bind_device(spec.device)  # The current device is per thread.
    cpu_side = CpuSide.connect(for_cpu, spec) if for_cpu else None
    if isinstance(backend, NativeBackend):
        connection: Connection = connect_native(backend, spec, cpu_side)
    else:
        connection = _connect_transport(backend, spec)
    connection.cpu_side = cpu_side
    return connection


def _connect_transport(backend: Backend, spec: GroupSpec) -> Connection:
    transport = backend.connect(spec)
    if isinstance(transport, StreamTransport):
        return StreamConnection(backend, spec, transport)
    if not isinstance(transport, Transport):
        raise TypeError(
            f"{type(backend).__name__}.connect must return a meshcore.Transport or "
            f"StreamTransport, got {transport!r}. "
            "To return a c10d backend, derive from meshcore.NativeBackend"
        )
    refuses = isinstance(backend, UnusedBackend) and spec.size > 1
    return (UnusedConnection if refuses else TransportConnection)(backend, spec, transport)
