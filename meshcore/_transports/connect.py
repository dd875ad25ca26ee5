"""Creating the connection for a backend that is written in Python."""

from meshcore._comm.builtin_backends import UnusedBackend
from meshcore._transports.base import PythonConnection
from meshcore._transports.blocking import TransportConnection
from meshcore._transports.stream import StreamConnection
from meshcore._transports.unused import UnusedConnection
from meshcore.backend import Backend, GroupSpec, StreamTransport, Transport


def connect_transport(backend: Backend, spec: GroupSpec) -> PythonConnection:
    transport = backend.connect(spec)
    if isinstance(transport, StreamTransport):
        return StreamConnection(backend, spec, transport)
    if not isinstance(transport, Transport):
        raise TypeError(
            f"{type(backend).__name__}.connect must return a meshcore.Transport or "
            f"StreamTransport, got {transport!r}. "
            "To return a c10d backend, derive from meshcore.NativeBackend"
        )
    if isinstance(backend, UnusedBackend) and spec.size > 1:
        return UnusedConnection(backend, spec, transport)
    return TransportConnection(backend, spec, transport)
