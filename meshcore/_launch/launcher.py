"""What a launcher must answer, and what meshcore makes of the answers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from meshcore.errors import LaunchError


@dataclass(frozen=True, kw_only=True)
class Launch:
    """This process's place in the job. Where a launcher does not know a field, it is None."""

    launcher: str
    rank: int
    world_size: int
    local_rank: int | None = None
    #: How many ranks are on this host.
    local_world_size: int | None = field(default=None, compare=False)
    master_addr: str | None = None
    master_port: int | None = None
    job_id: str | None = None
    #: Whether the launcher says that all ranks are on this host.
    one_host: bool = False
    #: Whether the launcher runs a TCPStore at the master's address. If not, rank 0 does.
    has_store: bool = False


class Launcher(ABC):
    """Reads one launcher's variables. Their values come stripped, and blank ones are left out."""

    #: What `MESHCORE_LAUNCHER` and `Launch.launcher` call it.
    name: str
    #: Launchers nest, and of those detected the deepest wins. Ours range from 5 (PMIx) to 50
    #: (torchrun).
    depth: int = 35

    @abstractmethod
    def detect(self, env: Mapping[str, str]) -> bool:
        """Whether this launcher started the process, or one of its ancestors."""

    @abstractmethod
    def read(self, env: Mapping[str, str]) -> Launch:
        """What the launcher knows. The user's own address, port and job id replace its answers."""

    def find_master(self, launch: Launch) -> tuple[str, int] | None:
        """Rank 0's address and a free port, for a job on several hosts that was given no address.

        Every rank calls it, so it may communicate.
        """
        return None


def integer(env: Mapping[str, str], name: str, least: int = 0) -> int:
    if name not in env:
        raise LaunchError(
            f"{name} is not set, although the rest of the environment describes a distributed "
            "job. Set it on every rank, or set MESHCORE_LAUNCHER=none to run as a single rank."
        )
    text = env[name]
    if not (text.isascii() and text.isdigit() and int(text) >= least):
        raise LaunchError(f"{name} must be a whole number, {least} or more, got {text!r}.")
    return int(text)


def optional_integer(env: Mapping[str, str], name: str) -> int | None:
    return integer(env, name) if name in env else None


def read_place(
    launcher: str, env: Mapping[str, str], rank: str, size: str, local_rank: str, local_size: str
) -> Launch:
    """A `Launch` from the names of a launcher's variables. The local two may be unset."""
    world_size = integer(env, size, least=1)
    own_rank = integer(env, rank)
    if own_rank >= world_size:
        raise LaunchError(
            f"{rank} must be below {size}, got {rank}={own_rank} and {size}={world_size}. "
            "Ranks count from 0."
        )
    return Launch(
        launcher=launcher,
        rank=own_rank,
        world_size=world_size,
        local_rank=optional_integer(env, local_rank),
        local_world_size=optional_integer(env, local_size),
        one_host=world_size in (1, optional_integer(env, local_size)),
    )
