"""`StoreServer`: a TCPStore server in this process."""

import contextlib
import errno
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from meshcore._store.file_limit import file_limit_advice
from meshcore._util.fork import register_for_fork
from meshcore._util.sockets import LOOPBACK, listen_on
from meshcore.errors import LaunchError


class StoreServer:
    """The server runs for as long as something refers to `torch_store`."""

    def __init__(self, address: str | None, port: int, seconds: float, descriptor: int) -> None:
        self.port = port
        # As a tenant, it shares the port with torch's own stores in this process, such as RPC's.
        self.torch_store: Any = open_tcp_store(
            address or LOOPBACK,
            port,
            seconds,
            is_master=True,
            multi_tenant=True,
            wait_for_workers=False,
            master_listen_fd=descriptor,
        )
        register_for_fork(self)

    def has_other_clients(self) -> bool:
        """A dead process holds no connection, but a frozen one does."""
        links = psutil.Process().net_connections("tcp")
        own = [link for link in links if link.raddr and link.raddr.port == self.port]
        clients = [link for link in links if link.raddr and link.laddr.port == self.port]
        return len(clients) > len(own)

    def close(self) -> None:
        self.torch_store = None

    def after_fork(self) -> None:
        """A child that kept the server's sockets would hold the port after the world has ended."""
        if self.torch_store is not None:
            with open(os.devnull) as devnull:
                for link in psutil.Process().net_connections("tcp"):
                    if link.laddr.port == self.port:
                        os.dup2(devnull.fileno(), link.fd, inheritable=False)


def open_tcp_store(address: str, port: int, seconds: float, **options: Any) -> Any:
    use_libuv = sys.platform != "win32"  # torch is built without libuv there.
    timeout = timedelta(seconds=seconds)
    return dist.TCPStore(address, port, timeout=timeout, use_libuv=use_libuv, **options)


def start_server(address: str | None, port: int, seconds: float) -> StoreServer | None:
    """Listen on `address`, or with None on all. Returns None if another process has the port."""
    try:
        listener = listen_on(address, port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return _share_server(address, port, seconds)
        advice = file_limit_advice(error) or "Set another MASTER_PORT or MASTER_ADDR."
        message = f"rank 0 cannot listen on port {port} ({error.strerror}). {advice}"
        raise LaunchError(message) from None
    return serve(listener, address, seconds)


def start_server_on_any_port(
    address: str | None, preferred: int | None, seconds: float
) -> StoreServer:
    """Use the `preferred` port if it is free, or if a server of this process has it."""
    try:
        listener = listen_on(address, preferred or 0)
    except OSError:
        if preferred and (shared := _share_server(address, preferred, seconds)):
            return shared
        listener = listen_on(address, 0)
    return serve(listener, address, seconds)


def serve(listener: socket.socket, address: str | None, seconds: float) -> StoreServer:
    port = listener.getsockname()[1]
    return StoreServer(address, port, seconds, listener.detach())


def _share_server(address: str | None, port: int, seconds: float) -> StoreServer | None:
    """Return the server that this process already has on `port`, if any."""
    with contextlib.suppress(dist.DistError):
        # Given no descriptor at all, torch would listen on every interface if the port came free.
        return StoreServer(address, port, seconds, -1)
    return None
