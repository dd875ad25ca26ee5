"""A store's address, as a user types it."""

from meshcore._launch.ports import CUSTOMARY_PORT
from meshcore._util.sockets import LOOPBACK


def parse_address(text: str) -> tuple[str, int]:
    """Either part of HOST:PORT may be left out. Raises `ValueError`."""
    host, colon, port = text.strip().removeprefix("tcp://").rpartition(":")
    if not colon and not port.isdecimal():
        host, port = port, str(CUSTOMARY_PORT)
    if not (port.strip().isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"expected HOST:PORT, as in node-a:29500, got {text!r}")
    return host.strip("[] ") or LOOPBACK, int(port)
