"""Connecting to either kind of backend."""

from meshcore._comm.builtin_backends import UnusedBackend
from meshcore._comm.connections.base import Connection
from meshcore._comm.connections.native import connect_native
from meshcore._comm.connections.transport import TransportConnection
from meshcore._comm.connections.unused import UnusedConnection
from meshcore.backend import Backend, GroupSpec, NativeBackend, Transport


def connect(backend: Backend, spec: GroupSpec) -> Connection:
    if spec.device.index is not None:
        backend.bind_device(spec.device)  # The current device is per thread.
    if isinstance(backend, NativeBackend):
        return connect_native(backend, spec)
    transport = backend.connect(spec)
    if not isinstance(transport, Transport):
        raise TypeError(
            f"{type(backend).__name__}.connect must return a meshcore.Transport, got "
            f"{transport!r}. To return a c10d backend, derive from meshcore.NativeBackend"
        )
    refuses = isinstance(backend, UnusedBackend) and spec.size > 1
    return (UnusedConnection if refuses else TransportConnection)(backend, spec, transport)
