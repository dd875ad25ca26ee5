"""Keeps the job's address where newcomers look for it, after the store has moved."""

import contextlib
import socket
import time
from concurrent.futures import Future
from functools import partial

import torch.distributed as dist

from meshcore._shrink.endpoint import ADDRESS_KEY, Endpoint, JobAddress
from meshcore._store.client import PREFIX
from meshcore._store.codec import encode
from meshcore._store.server import StoreServer, serve
from meshcore._store.socket_store import SocketStore
from meshcore._store.torch_store import TorchStore
from meshcore._util.sockets import listen_on
from meshcore._util.threads import ThreadPool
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
        self._address = endpoint.contact.address or None
        self._server: StoreServer | None = None
        self._shown: JobAddress | None = None
        self._showing: Future[None] | None = None
        self._next_try, self._is_closed = 0.0, False

    def show(self, job: JobAddress, threads: ThreadPool) -> None:
        """Call it again and again, since a rank that was left out may hold the port for a while."""
        is_busy = self._showing is not None and not self._showing.done()
        if not (is_busy or job == self._shown or time.monotonic() < self._next_try):
            self._next_try = time.monotonic() + TIMEOUTS.signpost
            self._showing = threads.submit(partial(self._serve, job))  # It may wait for DNS.

    def close(self) -> None:
        self._is_closed = True
        server, self._server = self._server, None
        if server:
            server.close()

    def _serve(self, job: JobAddress) -> None:
        with contextlib.suppress(OSError, dist.DistError):
            if job.port and self._server is None:
                listener = listen_on(self._address, job.port)
                self._server = serve(listener, self._address, TIMEOUTS.store_call)
            if self._is_closed:
                self.close()
            elif store := self._server and self._server.torch_store:
                TorchStore(store).with_prefix(PREFIX).set(ADDRESS_KEY, encode(job))
                self._shown = job
