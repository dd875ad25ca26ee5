"""The TCPStore that rank 0 hosts."""

import contextlib
import errno
import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from meshcore._control.file_limit import descriptor_cure
from meshcore._control.store import StoreClient
from meshcore._torch.name_lookups import stop_name_lookups
from meshcore._util.fork import disown_in_children
from meshcore.errors import LaunchError


class HostedStore(StoreClient):
    """Rank 0's client, which keeps the server running."""

    def __init__(self, store: Any) -> None:
        super().__init__(store, host_rank=0, hosted=True)
        self.port: int = store.port
        disown_in_children(self)

    def has_other_clients(self) -> bool:
        """A process that has died holds no connection, but a frozen one does."""
        links = psutil.Process().net_connections("tcp")
        own = {link.laddr.port for link in links if link.raddr and link.raddr.port == self.port}
        clients = [link.raddr for link in links if link.raddr and link.laddr.port == self.port]
        return len(clients) > len(own)

    def disown(self) -> None:
        """A child that kept the server's sockets would hold the port after the world's end."""
        if self.loss is None:
            with open(os.devnull) as nothing:
                for link in psutil.Process().net_connections("tcp"):
                    if link.laddr.port == self.port:
                        os.dup2(nothing.fileno(), link.fd, inheritable=False)


def listen_on(address: str | None, port: int, backlog: int | None = None) -> socket.socket:
    """On `address`, or with None on all."""
    both = address is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in (address or "") else socket.AF_INET
    where = address or "", port
    return socket.create_server(where, family=family, backlog=backlog, dualstack_ipv6=both)


def host_store(address: str | None, port: int, seconds: float) -> HostedStore | None:
    """Returns None if another process has the port."""
    try:
        listener = listen_on(address, port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise LaunchError(
                f"rank 0 cannot listen on port {port} ({error.strerror}). "
                + (descriptor_cure(error) or "Set another MASTER_PORT or MASTER_ADDR.")
            ) from None
        return _share(address, port, seconds)
    return _start(address, port, seconds, listener.detach())


def host_successor(address: str | None, port: int | None, seconds: float) -> HostedStore:
    """On `port`, if that is free or this process's own store has it, and else on any port."""
    stop_name_lookups()
    try:
        listener = listen_on(address, port or 0)
    except OSError:
        if port and (shared := _share(address, port, seconds)):
            return shared
        listener = listen_on(address, 0)
    return _start(address, listener.getsockname()[1], seconds, listener.detach())


def _share(address: str | None, port: int, seconds: float) -> HostedStore | None:
    """The server that this process has on `port`, if any."""
    with contextlib.suppress(dist.DistError):
        # With no descriptor at all, torch would listen on every interface if the port came free.
        return _start(address, port, seconds, -1)
    return None


def _start(address: str | None, port: int, seconds: float, descriptor: int) -> HostedStore:
    # As a tenant, it shares the port with torch's own stores in this process, such as RPC's.
    how: Any = {"is_master": True, "multi_tenant": True, "wait_for_workers": False}
    how |= {"timeout": timedelta(seconds=seconds), "master_listen_fd": descriptor}
    return HostedStore(dist.TCPStore(address or "127.0.0.1", port, **how))
