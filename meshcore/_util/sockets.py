"""Sockets and addresses."""

import contextlib
import ipaddress
import select
import socket
from collections.abc import Iterable


def readable(sockets: Iterable[socket.socket | None], seconds: float) -> list[socket.socket]:
    """`select.select` fails on descriptors past 1,023, which a store's host has."""
    poller, by_descriptor = select.poll(), {s.fileno(): s for s in sockets if s is not None}
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(1000 * seconds)]


def is_loopback(address: str) -> bool:
    """False for a name, which is not looked up."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False
