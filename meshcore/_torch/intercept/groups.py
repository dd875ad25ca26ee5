"""Intercepts the creation and destruction of groups.

Scripts may bind `init_process_group` and `new_group` at import, so the wrappers go around the inner
functions that those two call.
"""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlparse

from meshcore._torch import stores, tables
from meshcore._torch.compat import c10d, uses_private_names
from meshcore._torch.intercept import recording
from meshcore._torch.intercept.patches import Patches


@dataclass(frozen=True)
class Job:
    """A process's place in a default group."""

    rank: int
    size: int
    #: The store's address, if it is a TCPStore.
    address: tuple[str, int] | None
    #: Identifies a job that has no address, for example by its `FileStore`'s path.
    name: str = ""
    #: Whether rank 0, or its launcher, hosts the store.
    store_with_rank_zero: bool = False
    #: Whether the launcher says that all ranks are on this host.
    one_host: bool = False


class Listener(Protocol):
    def joining(self, job: Job, seconds: float, *, last: bool) -> Any:
        """A context manager around one phase of `init_process_group`, which ends with `last`."""

    def default_changed(self) -> None: ...
    def group_added(self, group: Any) -> None: ...
    def group_removed(self, name: str) -> None: ...


@uses_private_names
def install(patches: Patches, listener: Listener) -> None:
    module = c10d()
    patches.wrap(module, "rendezvous", partial(_rendezvous, listener))
    patches.wrap(module, "_new_process_group_helper", partial(_helper, listener))
    reactions: dict[str, Callable[..., None]] = {
        "_update_default_pg": lambda pg: listener.default_changed(),
        "_register_process_group": lambda name, group: listener.group_added(group),
        "_unregister_process_group": listener.group_removed,
    }
    for name, react in reactions.items():
        patches.wrap(module, name, partial(_followed_by, react))


def default_job() -> Job | None:
    """This process's job, or None if there is no default group or only a simulated one."""
    group = tables.default_group()
    if group is None or tables.is_simulated(group):
        return None
    store, in_rank_zero, in_agent = tables.default_store()
    return _job_on(store, group.rank(), group.size(), in_rank_zero or in_agent)


def _job_on(store: Any, rank: int, size: int, store_with_rank_zero: bool) -> Job:
    address = stores.network_address(store)
    # With MPI there is no store, and a host's ranks have one parent.
    name = "" if address else stores.file_of(store) or str(os.getppid())
    return Job(rank, size, address, name, store_with_rank_zero)


def _job_at(url: str, rank: int, size: int) -> Job | None:
    """The job that an `init_method` names. None if the scheme is unknown or a value is invalid."""
    with contextlib.suppress(KeyError, ValueError, TypeError):
        parts = urlparse(url)
        given = dict(parse_qsl(parts.query))
        if parts.scheme == "env":
            given = {
                "rank": os.getenv("RANK", ""),
                "world_size": os.getenv("WORLD_SIZE", ""),
            } | given
        rank = int(given["rank"] if rank == -1 else rank)
        size = int(given["world_size"] if size == -1 else size)
        if parts.scheme == "env":
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            return Job(rank, size, address, store_with_rank_zero=True)
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            return Job(rank, size, (parts.hostname, parts.port), store_with_rank_zero=True)
        if parts.scheme == "file":
            return Job(rank, size, None, parts.path)
    return None


def _seconds(timeout: timedelta | None) -> float:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else 0


def _rendezvous(listener: Listener, original: Any) -> Callable[..., Any]:
    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **keywords: Any) -> Any:
        steps, job = original(url, rank, world_size, **keywords), _job_at(url, rank, world_size)
        return steps if job is None else recorded(steps, job, _seconds(keywords.get("timeout")))

    def recorded(steps: Iterator[Any], job: Job, seconds: float) -> Iterator[Any]:
        with listener.joining(job, seconds, last=False):
            first = next(steps)
        yield first
        yield from steps

    return rendezvous


def _helper(listener: Listener, original: Any) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def _new_process_group_helper(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        ranks, seconds = given["global_ranks_in_group"], _seconds(given.get("timeout"))
        rank, size = given["group_rank"], given["group_size"]
        context: Any = contextlib.nullcontext()
        if ranks and rank is not None and recording.recorder:
            name = given["group_name"]
            context = recording.blocking(
                recording.recorder.enter_rendezvous("new_group", ranks, seconds, name)
            )
        elif not ranks and size > 0 and given["backend"] not in tables.SIMULATED:
            job = _job_on(given["store"], rank, size, store_with_rank_zero=False)
            context = listener.joining(job, seconds, last=True)
        with context:
            return original(*arguments, **keywords)

    return _new_process_group_helper


def _followed_by(react: Callable[..., None], original: Any) -> Callable[..., Any]:
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        react(*arguments, *keywords.values())
        return result

    return wrapper
