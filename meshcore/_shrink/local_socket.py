"""`LocalSocket`: proves to the other ranks on a host whether a rank is dead.

A refused port proves nothing, since a firewall refuses too. No firewall applies to a Unix socket.
One with an abstract name, as only Linux has, exists until its owner dies or closes its world.
Unlike a pid, it works across pid namespaces, is never reused, and is not kept by a zombie.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Iterable, Sequence

from meshcore._shrink.roster import Contact
from meshcore._util.fork import register_for_fork
from meshcore._util.sockets import readable


class LocalSocket:
    def __init__(self, host_id: str) -> None:
        #: Empty if there is no socket. This rank is then never proved dead.
        self.name = ""
        self._host_id = host_id
        self._socket: socket.socket | None = None
        # Abstract names belong to a network namespace, which `host_id` reads from this path.
        if sys.platform == "linux" and os.path.exists("/proc/self/ns/net"):
            with contextlib.suppress(OSError):
                self._open(os.urandom(8).hex())

    def _open(self, name: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        register_for_fork(self)
        self._socket.setblocking(False)
        self._socket.bind(_address(name))
        self.name = name

    def can_check(self, contact: Contact) -> bool:
        return bool(self.name and contact.local_name) and contact.process.host_id == self._host_id

    def is_dead(self, contact: Contact) -> bool:
        """Whether it is proved that the rank has died or has closed its world."""
        if not self.can_check(contact):
            return False
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
                probe.connect(_address(contact.local_name))  # This sends nothing.
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def find_dead(self, contacts: Sequence[Contact], ranks: Sequence[int]) -> list[int]:
        return [rank for rank in ranks if self.is_dead(contacts[rank])]

    def warn(self, contacts: Iterable[Contact]) -> None:
        """Tell those of the ranks that are on this host that this rank goes on without them.

        This rank may later finish and exit. They must not take that death for a reason to go on.
        """
        for contact in filter(self.can_check, contacts):
            assert self._socket
            # The rank is dead, or its queue is full of earlier warnings.
            with contextlib.suppress(ConnectionRefusedError, BlockingIOError):
                self._socket.sendto(b"!", _address(contact.local_name))

    def is_warned(self) -> bool:
        """Warnings are never read, so the kernel keeps them, also while this process is frozen."""
        try:
            return bool(readable([self._socket], 0))
        except ValueError:  # It has been closed, and its warnings are lost.
            return True

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def after_fork(self) -> None:
        """A child that kept the socket would make its dead parent look alive."""
        self.close()


def _address(name: str) -> str:
    return f"\0meshcore-{name}"
