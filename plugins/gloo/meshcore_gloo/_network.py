"""Chooses the address that Gloo listens on.

By default Gloo advertises whatever the host's name resolves to. That needs DNS, and on Debian it
gives 127.0.1.1, which no other host can reach.
"""

import ipaddress
import os
import socket
from collections.abc import Callable

import psutil

from meshcore import CommError, GroupSpec, MeshError

_LOOPBACK = "127.0.0.1"


def choose_endpoints(spec: GroupSpec, interface: str | None) -> list[dict[str, str]]:
    """The arguments of `ProcessGroupGloo.create_device`, once for each device."""
    setting, pattern = "GlooOptions.interface", interface
    if pattern is None:
        setting, pattern = "GLOO_SOCKET_IFNAME", os.environ.get("GLOO_SOCKET_IFNAME", "").strip()
    if pattern:
        addresses = [_interfaces()[name] for name in match_interfaces(pattern, setting)]
    elif spec.one_host:
        addresses = [_LOOPBACK]
    else:
        addresses = [_route_to(spec.master_addr) if spec.master_addr else _own_address()]
    spec.store.set(f"addresses/{spec.ranks[spec.rank]}", " ".join(addresses))
    if pattern or not spec.one_host:
        addresses = _check_with_members(spec, addresses, may_reroute=not pattern)
    return [{"hostname": address} for address in addresses]


def match_interfaces(pattern: str, setting: str) -> list[str]:
    """The interfaces that NCCL's syntax selects: prefixes, `=` for exact names, `^` to exclude.

    Each listed name selects one interface. An exclusion selects the first that remains.
    """
    present = list(_interfaces())
    pattern = pattern.strip()
    excluding, exact = pattern.startswith("^"), pattern.lstrip("^ ").startswith("=")
    # On Windows, a name may have spaces inside it.
    names = [name.strip() for name in pattern.lstrip("^= ").split(",") if name.strip()]

    def matching(name: str) -> list[str]:
        longer = [] if exact else [found for found in present if found.startswith(name)]
        return sorted({*longer, *({name} & set(present))})

    if excluding:
        excluded = {found for name in names for found in matching(name)}
        rest = [found for found in present if found not in excluded]
        chosen = sorted(rest, key=lambda found: _is_loopback(_interfaces()[found]))[:1]
    else:
        chosen = list(dict.fromkeys(found for name in names for found in matching(name)[:1]))
    if not chosen:
        offered = ", ".join(f"{name} ({address})" for name, address in _interfaces().items())
        raise MeshError(
            f"{setting} is {pattern!r}, which selects no network interface on "
            f"{socket.gethostname()}. Choose from: {offered}; or leave it unset."
        )
    return chosen


def _interfaces() -> dict[str, str]:
    """Each interface that is up, with its address: IPv4 if it has one, and never link-local."""
    found = {}
    states = psutil.net_if_stats()
    for name, entries in sorted(psutil.net_if_addrs().items()):
        usable = sorted(
            (entry.family, entry.address)
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
        )
        if usable and (name not in states or states[name].isup):
            found[name] = usable[0][1]
    return found


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _route_to(host: str) -> str:
    """This host's address on the route to `host`. Connecting a UDP socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def _own_address() -> str:
    """Without a master address, take the first interface that other hosts might reach."""
    return min(_interfaces().values(), key=_is_loopback)


def _check_with_members(spec: GroupSpec, addresses: list[str], *, may_reroute: bool) -> list[str]:
    """Check that the members' addresses are compatible. Gloo would fail obscurely, or hang."""
    keys = [f"addresses/{rank}" for rank in spec.ranks]
    spec.store.wait(keys, spec.timeout)
    values = zip(spec.ranks, spec.store.multi_get(keys), strict=True)
    offered = {rank: value.decode().split() for rank, value in values}
    routable = {rank: found for rank, found in offered.items() if not _is_loopback(found[0])}
    _require_same(offered, "numbers of interfaces", lambda found: f"{len(found)}")
    _require_same(routable, "IP families", lambda found: "IPv6" if ":" in found[0] else "IPv4")
    if may_reroute and routable and _is_loopback(addresses[0]):
        # This is the master's own host, so use the interface that reaches the other members.
        return [_route_to(next(iter(routable.values()))[0])]
    return addresses


def _require_same(
    offered: dict[int, list[str]], topic: str, kind_of: Callable[[list[str]], str]
) -> None:
    ranks_by_kind: dict[str, list[int]] = {}
    for rank, addresses in offered.items():
        ranks_by_kind.setdefault(kind_of(addresses), []).append(rank)
    if len(ranks_by_kind) > 1:
        ordered = sorted(ranks_by_kind.items(), key=lambda item: -len(item[1]))
        examples = "; ".join(
            f"rank {ranks[0]} has {kind} ({', '.join(offered[ranks[0]])})"
            for kind, ranks in ordered
        )
        raise CommError(
            f"Gloo cannot connect ranks with different {topic}: {examples}. Give every rank a "
            "MASTER_ADDR of one family, or a GLOO_SOCKET_IFNAME that selects the same kinds of "
            "interface on each host.",
            ranks=[rank for _, ranks in ordered[1:] for rank in ranks],
        )
