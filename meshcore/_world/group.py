"""`Group`: one connected group, as meshcore and as torch see it."""

from collections.abc import Hashable
from typing import Any

from meshcore._comm.channel import Channel, Witness
from meshcore._comm.communicator import Communicator
from meshcore._comm.connection import Connection
from meshcore._comm.ledger import Ledger
from meshcore._comm.native import NativeConnection, connect_native
from meshcore._comm.transport import TransportConnection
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
    return TransportConnection(backend, spec, transport)


class Group:
    def __init__(
        self,
        connection: Connection,
        ledger: Ledger,
        witness: Witness | None,
        *,
        key: Hashable = None,
        checked: bool = False,
    ) -> None:
        self.channel = Channel(connection, ledger, witness)
        self.communicator = Communicator(self.channel, checked=checked)
        #: None for a group that the user made.
        self.key = key
        self._python_group: Any = None

    @property
    def backend(self) -> Backend:
        return self.channel.connection.backend

    @property
    def spec(self) -> GroupSpec:
        return self.channel.connection.spec

    @property
    def native(self) -> Any:
        """The c10d backend, or None for a transport."""
        return getattr(self.channel.connection, "native", None)

    def process_group(self) -> Any:
        if isinstance(self.channel.connection, NativeConnection):
            return self.channel.connection.group
        if self._python_group is None:
            from meshcore._torch.python_group import process_group

            self._python_group = process_group(
                self.communicator, self.backend.device_types, self.spec
            )
        return self._python_group

    def discard(self) -> None:
        self.channel.abort()
        self.release()

    def release(self) -> None:
        self.channel.release()
        self._python_group = None
