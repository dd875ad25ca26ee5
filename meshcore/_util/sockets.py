"""Sockets and addresses."""

import contextlib
import ipaddress
import selectors
import socket
from collections.abc import Iterable

LOOPBACK = "127.0.0.1"
#: A flag for `send`, in case the script has restored SIGPIPE. Not every platform has it.
NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)
# `select` fails on descriptors past 1,023, which a store's host has. Windows has no `poll`.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def readable(sockets: Iterable[socket.socket | None], seconds: float) -> list[socket.socket]:
    with _Selector() as selector:
        for connection in filter(None, sockets):
            selector.register(connection, selectors.EVENT_READ, connection)
        return [key.data for key, _ in selector.select(seconds)]


def listen_on(address: str | None, port: int, backlog: int | None = None) -> socket.socket:
    """With no `address`, listen on all."""
    dual_stack = address is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual_stack or ":" in (address or "") else socket.AF_INET
    where = address or "", port
    return socket.create_server(where, family=family, backlog=backlog, dualstack_ipv6=dual_stack)


def is_loopback(address: str) -> bool:
    """A name is not looked up, and gives False."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False
