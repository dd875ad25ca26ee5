"""Finds rank 0's address in an MPI job on several hosts. MPI's launchers do not provide it."""

import ipaddress
import socket

import psutil

from meshcore import LaunchError
from meshcore_mpi import _runtime

_CONNECT_TIMEOUT = 2.0


def find_master() -> tuple[str, int]:
    """Collective over the MPI job."""
    mpi = _runtime.start()
    world = mpi.COMM_WORLD
    # Host names often do not resolve, so one rank on another host tries rank 0's addresses.
    with _listener() as listener:
        offer = (socket.gethostname(), _addresses(), listener.getsockname()[1])
        host, addresses, port = world.bcast(offer)
        candidate = world.rank if socket.gethostname() != host else world.size
        prober = world.allreduce(candidate, mpi.MIN) % world.size  # Rank 0, if there is one host.
        found = _first_reachable(addresses, port) if world.rank == prober else None
        address = world.bcast(found, root=prober)
    if address is None:
        raise LaunchError(
            f"rank {prober} can reach none of the addresses of rank 0's host, {host}: "
            f"{', '.join(addresses)}. Open the firewall, or set MASTER_ADDR and MASTER_PORT."
        )
    return address, port


def _listener() -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))


def _addresses() -> list[str]:
    """This host's addresses: IPv4 before IPv6, and loopback last."""
    found = [
        ipaddress.ip_address(entry.address)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    ]
    return [str(ip) for ip in sorted(found, key=lambda ip: (ip.is_loopback, ip.version))]


def _first_reachable(addresses: list[str], port: int) -> str | None:
    own = set(_addresses())
    # An address that this host has too, such as Docker's bridge, would lead back here.
    for address in [address for address in addresses if address not in own] or addresses:
        try:
            socket.create_connection((address, port), _CONNECT_TIMEOUT).close()
        except OSError:
            continue
        return address
    return None
