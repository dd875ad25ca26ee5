"""Keeps the job's address where newcomers look for it, after the store has moved."""

import contextlib
import socket
import threading

import torch.distributed as dist

from meshcore._shrink.endpoint import ADDRESS_KEY, Endpoint, JobAddress
from meshcore._store.client import PREFIX
from meshcore._store.codec import encode
from meshcore._store.server import StoreServer, serve
from meshcore._store.socket_store import SocketStore
from meshcore._store.torch_store import TorchStore
from meshcore._util.sockets import listen_on
from meshcore._util.timeouts import TIMEOUTS


def tell_launchers_store(address: tuple[str, int], job: JobAddress) -> None:
    with contextlib.suppress(OSError):
        connected = socket.create_connection(address, TIMEOUTS.store_call)
        with contextlib.closing(SocketStore.over(connected)) as store:
            keys = store.with_prefix(PREFIX)
            keys.set(ADDRESS_KEY, encode(job))
            keys.contains(ADDRESS_KEY)  # The server does not acknowledge a write.


class Signpost:
    """A store with one key, on the port of the job's first store, if that is free on this host."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._server: StoreServer | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def show(self, job: JobAddress) -> None:
        """TCPStore looks up names, so this may take as long as DNS does."""
        address = self._endpoint.contact.address or None
        with self._lock, contextlib.suppress(OSError, dist.DistError):
            if self._is_closed or job.port is None:
                return
            server = self._server or serve(
                listen_on(address, job.port), address, TIMEOUTS.store_call
            )
            TorchStore(server.torch_store).with_prefix(PREFIX).set(ADDRESS_KEY, encode(job))
            self._server = server
        if self._is_closed:
            self.close()

    def close(self) -> None:
        self._is_closed = True
        server, self._server = self._server, None
        if server:
            server.close()
