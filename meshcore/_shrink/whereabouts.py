"""What a rank and its parent under `meshcore run --respawn` tell each other."""

import contextlib
import os
from dataclasses import dataclass

from meshcore._shrink.endpoint import RESPAWN_VARIABLE, JobAddress
from meshcore._shrink.roster import Contact
from meshcore._store.codec import decode, encode

#: Each replacement has its number here, from 1.
REPLACEMENT_VARIABLE = "MESHCORE_REPLACEMENT"


@dataclass(frozen=True)
class Whereabouts:
    """A rank's place in its last world, for the process that replaces it."""

    job: JobAddress
    contact: Contact
    seconds: float


def respawn_file() -> str | None:
    """The script's own children inherit the variable, but are not the ones to be replaced."""
    path = os.environ.get(RESPAWN_VARIABLE, "")
    return path if path.startswith(f"/proc/{os.getppid()}/") else None


def tell_respawner(whereabouts: Whereabouts) -> None:
    if path := respawn_file():
        with contextlib.suppress(OSError), open(path, "a") as file:
            file.write(encode(whereabouts))


def last_in(content: bytes) -> Whereabouts | None:
    lines = content.rpartition(b"\n")[0]  # The rank may be writing the last.
    return decode(lines.rpartition(b"\n")[2], Whereabouts) if lines else None


def is_replacement() -> bool:
    return bool(respawn_file() and os.environ.get(REPLACEMENT_VARIABLE))
