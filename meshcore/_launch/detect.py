"""Picks the innermost launcher, and combines its variables with the user's settings."""

import contextlib
import logging
import os
from collections import UserDict
from collections.abc import Mapping
from dataclasses import replace

from meshcore._launch.launcher import Launch, Launcher, read_integer
from meshcore._launch.mpi import Jsrun, Mvapich, OpenMpi, Pals, Pmix
from meshcore._launch.plain import NoLauncher, PlainVariables, no_rank_warning
from meshcore._launch.pmi import Pmi
from meshcore._launch.ports import CUSTOMARY_PORT, port_for_job
from meshcore._launch.slurm import Slurm, idle_tasks_warning
from meshcore._launch.torchrun import Torchrun
from meshcore._plugins.registry import registry
from meshcore._util.formatting import format_error, format_quoted
from meshcore.errors import LaunchError

_log = logging.getLogger("meshcore")

_MPI = (OpenMpi(), Pmi(), Mvapich(), Pals(), Jsrun(), Pmix())
_BUILT_IN = (Torchrun(), PlainVariables(), *_MPI, Slurm(), NoLauncher())
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def detect_launch(env: Mapping[str, str] | None = None) -> Launch:
    """Read the rank, world size and master address from `env`, by default `os.environ`.

    It communicates in one case: with `env` left out, in a job on several hosts that has no
    `MASTER_ADDR`, a plugin such as `mpi` may ask rank 0 for its address.
    """
    clean = _cleaned(os.environ if env is None else env)
    launchers = _all_launchers()
    launch = _forced(launchers, clean) or _innermost(launchers, clean)
    if launch.launcher == NoLauncher.name and "MESHCORE_LAUNCHER" not in clean:
        warning = idle_tasks_warning(clean) or no_rank_warning(clean)
        if warning:
            _log.warning(warning)
    launch = replace(launch, job_id=clean.get("MESHCORE_JOB_ID", launch.job_id))
    address = _user_address(clean) or ("127.0.0.1" if launch.one_host else launch.master_addr)
    port = _user_port(clean) or launch.master_port
    if address is None and env is None:
        for launcher in launchers:
            if found := launcher.find_master(launch):
                address, port = found[0], port or found[1]
                break
    if address is None:
        alternative = "" if launch.launcher == "env" else ", or install torch-meshcore-mpi"
        raise LaunchError(
            f"MASTER_ADDR is not set, and the launcher ({launch.launcher}) does not say where "
            f"rank 0 runs. Set MASTER_ADDR to rank 0's host on every rank{alternative}."
        )
    return replace(launch, master_addr=address, master_port=port or _derived_port(launch))


def launch_at(rank: int, world_size: int) -> Launch:
    """The launch for an explicit rank and world size, which may differ from the launcher's."""
    if world_size > 1 and _launch_if_matching(rank, world_size):
        return detect_launch()
    env = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
    env.update(RANK=str(rank), WORLD_SIZE=str(world_size), MESHCORE_LAUNCHER=PlainVariables.name)
    return detect_launch(env)


def launch_in(env: Mapping[str, str]) -> Launch | None:
    """The launch that another process's environment describes, if it has several ranks."""
    with contextlib.suppress(LaunchError):
        if _innermost(_all_launchers(), _cleaned(env)).world_size > 1:
            return detect_launch(env)
    return None


def local_rank_of(rank: int, world_size: int) -> int | None:
    """The launcher's local rank, if the launcher agrees on this process's rank and the size."""
    launch = _launch_if_matching(rank, world_size)
    return launch.local_rank if launch else None


def own_local_rank() -> int:
    """For a process that joins a running job, and so has no rank yet."""
    env = _cleaned(os.environ)
    if "LOCAL_RANK" in env:
        return read_integer(env, "LOCAL_RANK")
    launch = _launch_if_valid()
    return (launch and launch.local_rank) or 0


def _launch_if_matching(rank: int, world_size: int) -> Launch | None:
    launch = _launch_if_valid()
    return launch if launch and (launch.rank, launch.world_size) == (rank, world_size) else None


def _launch_if_valid() -> Launch | None:
    env, launchers = _cleaned(os.environ), _all_launchers()
    with contextlib.suppress(LaunchError):
        return _forced(launchers, env) or _innermost(launchers, env)
    return None


def variables_read() -> list[str]:
    """The names of the variables that are set here and that `detect_launch` reads."""
    read = {"MESHCORE_JOB_ID", "MASTER_ADDR", "MASTER_PORT"}

    class RecordsReads(UserDict[str, str]):
        def __contains__(self, name: object) -> bool:
            read.add(str(name))
            return name in self.data

        def __getitem__(self, name: str) -> str:
            read.add(name)
            return self.data[name]

    env, launchers = RecordsReads(_cleaned(os.environ)), _all_launchers()
    with contextlib.suppress(LaunchError):
        _forced(launchers, env) or _innermost(launchers, env)
    return sorted(read & env.data.keys())


def _cleaned(env: Mapping[str, str]) -> dict[str, str]:
    """Strip the values and drop unset ones. Hugging Face and others use -1 for an unset rank."""
    cleaned = {name: value.strip() for name, value in env.items() if value.strip()}
    for name in _RANK_VARIABLES:
        if cleaned.get(name) == "-1":
            del cleaned[name]
    return cleaned


def _all_launchers() -> list[Launcher]:
    added = []
    for launcher in registry().launchers:
        if isinstance(launcher, Launcher):
            added.append(launcher)
        else:
            _log.warning("Ignoring %r from meshcore_launchers(): it is not a Launcher.", launcher)
    return sorted([*_BUILT_IN, *added], key=lambda launcher: -launcher.depth)


def _forced(launchers: list[Launcher], env: Mapping[str, str]) -> Launch | None:
    name = env.get("MESHCORE_LAUNCHER")
    if name is None:
        return None
    for launcher in launchers:
        if launcher.name.lower() == name.lower():
            return launcher.read(env)
    names = format_quoted(sorted(launcher.name for launcher in launchers))
    raise LaunchError(f"MESHCORE_LAUNCHER must be one of {names}, got {name!r}.")


def _detects(launcher: Launcher, env: Mapping[str, str]) -> bool:
    try:
        return launcher.detect(env)
    except Exception as error:
        _log.warning("Ignoring the launcher %r: %s", launcher, format_error(error))
        return False


def _innermost(launchers: list[Launcher], env: Mapping[str, str]) -> Launch:
    inner, *outer = [launcher for launcher in launchers if _detects(launcher, env)]
    if isinstance(inner, NoLauncher) and env.get("WORLD_SIZE", "1") != "1":
        inner = PlainVariables()  # RANK is missing, and `read` raises an error that says so.
    launch = inner.read(env)
    if type(inner) is PlainVariables and not isinstance(outer[0], NoLauncher):
        return _plain_inside(launch, outer[0], env)
    return launch


def _plain_inside(plain: Launch, launcher: Launcher, env: Mapping[str, str]) -> Launch:
    """Decide between RANK and an outer launcher.

    RANK may be a copy of the launcher's rank, set by a script that spawns ranks, or a leftover.
    """
    try:
        outer = launcher.read(env)
    except LaunchError:
        return plain
    if (plain.rank, plain.world_size) == (outer.rank, outer.world_size):
        return outer if plain.local_rank in (None, outer.local_rank) else plain
    if plain.world_size < outer.world_size:
        raise LaunchError(
            f"RANK and WORLD_SIZE say rank {plain.rank} of {plain.world_size}, but the launcher "
            f"({outer.launcher}) says rank {outer.rank} of {outer.world_size}. Unset RANK, or "
            f"choose with MESHCORE_LAUNCHER={outer.launcher} or MESHCORE_LAUNCHER=env."
        )
    return plain


def _user_address(env: Mapping[str, str]) -> str | None:
    text = env.get("MASTER_ADDR")
    if text is None:
        return None
    address = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    if address.count(":") == 1 or any(character in address for character in " /[],"):
        raise LaunchError(
            f"MASTER_ADDR must be one host name or IP address, got {text!r}. "
            "The port goes in MASTER_PORT."
        )
    return address


def _user_port(env: Mapping[str, str]) -> int | None:
    if "MASTER_PORT" not in env:
        return None
    port = read_integer(env, "MASTER_PORT", least=1)
    if port > 65535:
        raise LaunchError(f"MASTER_PORT must be from 1 to 65535, got {port}.")
    return port


def _derived_port(launch: Launch) -> int | None:
    if launch.world_size == 1:
        return None
    if launch.job_id is not None:
        return port_for_job(launch.job_id)
    if launch.launcher in (PlainVariables.name, Torchrun.name):
        raise LaunchError(
            "MASTER_PORT is not set. Set it on every rank to a port that is free on rank 0's host."
        )
    return CUSTOMARY_PORT
