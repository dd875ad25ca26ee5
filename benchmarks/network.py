"""Two hosts made of network namespaces, joined by a plain link or by one with a delay.

Not every kernel has netem, so a process relays the delayed link's packets between two TUN devices.
"""

import contextlib
import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Sequence

ADDRESSES = ("10.78.0.1", "10.78.0.2")
INTERFACE = "link0"

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
#: The kernel passes a plain link packets of this size too, and they keep the relay's cost low.
_MTU = 65000


def _ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


def _open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
    return device


def _relay(ends: Sequence[int], delay: float) -> None:
    # The ranks keep all cores busy, and would otherwise lengthen the delay.
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    packets: deque[tuple[float, int, bytes]] = deque()
    while True:
        timeout = max(packets[0][0] - time.monotonic(), 0) if packets else None
        for end in select.select(ends, [], [], timeout)[0]:
            other = ends[1 - ends.index(end)]
            packets.append((time.monotonic() + delay, other, os.read(end, _MTU)))
        while packets and packets[0][0] <= time.monotonic():
            os.write(*packets.popleft()[1:])


@contextlib.contextmanager
def two_hosts(delay: float) -> Iterator[dict[str, str]]:
    """Yield each address with its namespace's name. `delay` is in seconds, each way."""
    names = [f"bench{os.getpid()}{letter}" for letter in "ab"]
    with contextlib.ExitStack() as cleanup:
        if delay:
            ends = list(map(_open_tun, names))
            for end in ends:
                cleanup.callback(os.close, end)
        else:
            _ip(f"link add {names[0]} type veth peer name {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip(f"netns add {name}")
            cleanup.callback(_ip, f"netns delete {name}")
            _ip(f"link set {name} netns {name} name {INTERFACE} mtu {_MTU} txqueuelen 10000")
            _ip(f"-n {name} address add {address}/24 dev {INTERFACE}")
            _ip(f"-n {name} link set {INTERFACE} up")
            _ip(f"-n {name} link set lo up")
        if delay:
            relay = multiprocessing.get_context("fork").Process(target=_relay, args=(ends, delay))
            relay.start()
            cleanup.callback(relay.kill)
        yield dict(zip(ADDRESSES, names, strict=True))


def bytes_on_link() -> int:
    """On a host: what the link has carried so far, in both directions and with all headers."""
    with open("/proc/self/net/dev") as table:
        counters = next(line for line in table if f"{INTERFACE}:" in line).split(":")[1].split()
    return int(counters[0]) + int(counters[8])
