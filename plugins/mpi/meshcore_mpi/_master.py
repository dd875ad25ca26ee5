"""Rank 0's address, for MPI jobs on several hosts. MPI's launchers do not give it."""

import ipaddress
import socket
from collections.abc import Mapping

import psutil

from meshcore import Launch, Launcher, LaunchError
from meshcore_mpi import _runtime

_DIAL_TIMEOUT = 2.0


class MasterByMpi(Launcher):
    """It starts no job itself, and only completes what MPI's launchers say."""

    name = "mpi"

    def detect(self, env: Mapping[str, str]) -> bool:
        return False

    def read(self, env: Mapping[str, str]) -> Launch:
        raise LaunchError("For an MPI job, set MESHCORE_LAUNCHER to 'openmpi', 'pmi' or 'pals'.")

    def find_master(self, launch: Launch) -> tuple[str, int] | None:
        if launch.launcher not in ("openmpi", "pmi", "mvapich", "pals", "jsrun", "pmix"):
            return None
        mpi = _runtime.start()
        world = mpi.COMM_WORLD
        # Host names often do not resolve, so a rank on another host tries rank 0's addresses.
        with _listener() as listener:
            offer = (socket.gethostname(), _addresses(), listener.getsockname()[1])
            host, addresses, port = world.bcast(offer)
            elsewhere = socket.gethostname() != host
            scout = world.allreduce(world.rank if elsewhere else world.size, mpi.MIN) % world.size
            found = _first_reachable(addresses, port) if world.rank == scout else None
            address = world.bcast(found, root=scout)
        if address is None:
            raise LaunchError(
                f"rank {scout} can reach none of the addresses of rank 0's host, {host}: "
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
            socket.create_connection((address, port), _DIAL_TIMEOUT).close()
        except OSError:
            continue
        return address
    return None
