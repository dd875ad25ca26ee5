"""`Endpoint`: what a rank sets up when it first joins, and keeps through all its shrinks."""

import time
from dataclasses import dataclass, field

from meshcore._shrink.local_socket import LocalSocket
from meshcore._shrink.roster import Contact, Roster


@dataclass(frozen=True)
class Endpoint:
    #: This rank's contact in the first world, and that world's roster, whose id is the secret.
    contact: Contact
    roster: Roster
    #: All ranks' contacts in that world. Empty unless this rank is a candidate.
    contacts: list[Contact]
    local_socket: LocalSocket
    #: The address by which this rank reaches the host of the first store.
    store_host: str
    #: The world's timeout.
    seconds: float
    #: The first store's port, if rank 0 on this host serves it.
    store_port: int | None = None
    #: The first store's address, if a launcher serves it.
    launchers_store: tuple[str, int] | None = None
    joined_at: float = field(default_factory=time.monotonic)
