"""The `Launcher` interface, its result `Launch`, and helpers that read variables."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from meshcore.errors import LaunchError


@dataclass(frozen=True, kw_only=True)
class Launch:
    """This process's rank and job. A field is None if the launcher does not provide it."""

    launcher: str
    rank: int
    world_size: int
    local_rank: int | None = None
    #: How many ranks are on this host.
    local_world_size: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    job_id: str | None = None
    #: Whether the launcher says that all ranks are on this host.
    one_host: bool = False
    #: Whether the launcher runs a TCPStore at the master's address. If not, rank 0 does.
    has_store: bool = False


class Launcher(ABC):
    """Reads one launcher's variables. The values are stripped, and blank ones are left out."""

    #: The launcher's name in `MESHCORE_LAUNCHER` and `Launch.launcher`.
    name: str
    #: Launchers can be nested, and the detected one with the greatest depth is used. The built-in
    #: ones range from 5 (PMIx) to 50 (torchrun).
    depth: int = 35

    @abstractmethod
    def detect(self, env: Mapping[str, str]) -> bool:
        """Whether this launcher started the process, or one of its ancestors."""

    @abstractmethod
    def read(self, env: Mapping[str, str]) -> Launch:
        """Read the launcher's variables. The user's address, port and job id take precedence."""

    def find_master(self, launch: Launch) -> tuple[str, int] | None:
        """Rank 0's address and a free port, for a job on several hosts that was given no address.

        Every rank calls it, so it may communicate.
        """
        return None


def read_integer(env: Mapping[str, str], name: str, least: int = 0) -> int:
    if name not in env:
        raise LaunchError(
            f"{name} is not set, although the rest of the environment describes a distributed "
            "job. Set it on every rank, or set MESHCORE_LAUNCHER=none to run as a single rank."
        )
    text = env[name]
    if not (text.isascii() and text.isdigit() and int(text) >= least):
        raise LaunchError(f"{name} must be a whole number, {least} or more, got {text!r}.")
    return int(text)


def read_optional_integer(env: Mapping[str, str], name: str) -> int | None:
    return read_integer(env, name) if name in env else None


def read_ranks(
    launcher: str, env: Mapping[str, str], rank: str, size: str, local_rank: str, local_size: str
) -> Launch:
    """Make a `Launch` from the variables with these names. The two local ones may be unset."""
    world_size = read_integer(env, size, least=1)
    own_rank = read_integer(env, rank)
    if own_rank >= world_size:
        raise LaunchError(
            f"{rank} must be below {size}, got {rank}={own_rank} and {size}={world_size}. "
            "Ranks count from 0."
        )
    local_world_size = read_optional_integer(env, local_size)
    return Launch(
        launcher=launcher,
        rank=own_rank,
        world_size=world_size,
        local_rank=read_optional_integer(env, local_rank),
        local_world_size=local_world_size,
        one_host=world_size in (1, local_world_size),
    )
