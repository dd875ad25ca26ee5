"""`Endpoint`: what a rank sets up when it first joins, and keeps through all its shrinks."""

import time
from dataclasses import dataclass, field

from meshcore._shrink.local_socket import LocalSocket
from meshcore._shrink.roster import Contact, Roster

#: The store's key for the `JobAddress`. It has no world's prefix.
ADDRESS_KEY = "address"
#: `meshcore run --respawn` puts the path of its file of `Whereabouts` here.
RESPAWN_VARIABLE = "MESHCORE_RESPAWN_FILE"


@dataclass(frozen=True)
class JobAddress:
    """What a process outside the job needs to ask its ranks."""

    secret: str
    roster: Roster
    #: The address by which the writer reaches the host of the first store, and that store's port.
    store_host: str
    port: int | None = None


@dataclass(frozen=True)
class Endpoint:
    #: This rank's contact in its first world, and the address of the job at that time.
    contact: Contact
    job: JobAddress
    #: All ranks' contacts in that world. Empty unless this rank is a candidate.
    contacts: list[Contact]
    local_socket: LocalSocket
    #: The world's timeout.
    seconds: float
    #: The first store's port, if rank 0 on this host serves it.
    store_port: int | None = None
    #: The first store's address, if a launcher serves it.
    launchers_store: tuple[str, int] | None = None
    joined_at: float = field(default_factory=time.monotonic)
