"""`World`: the store, the device and every group of one job."""

from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from meshcore._comm.communicator import Communicator
from meshcore._layout.shapes import MAX_RANKS, as_integer
from meshcore._store.client import StoreClient
from meshcore._store.rendezvous import JoinRequest, join_store
from meshcore._torch import stores
from meshcore._util.settings import Timeout, job_id_from_user
from meshcore._world.origin import Origin
from meshcore._world.state import WorldState
from meshcore.errors import MeshError


class World:
    """Owns the store, the device and every group. Meshes are cheap views of it.

    Making one is collective over its `size` ranks, which must share `store`. It is independent of
    torch's global state and of other worlds until `install()`. Use it from one thread.
    """

    __module__ = "meshcore"

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        *,
        device: str | torch.device = "auto",
        timeout: Timeout | None = None,
    ) -> None:
        rank, size = check_rank_and_size(rank, size)
        if (size > 1 or store is not None) and not stores.is_store(store):
            raise MeshError(f"store must be a torch.distributed.Store, got {store!r}.")
        join = partial(join_store, StoreClient(store)) if size > 1 else None
        origin = Origin(JoinRequest(rank, size, job_id_from_user()), join)
        self._state = WorldState(self, partial(new_state, kind=type(self)), origin, device, timeout)
        self._state.join()

    @classmethod
    def simulated(cls, size: int, rank: int = 0) -> "World":
        """A world with no peers and no traffic, for planning and dry runs at any size."""
        origin = Origin(JoinRequest(*check_rank_and_size(rank, size)), simulated=True)
        return world_of(new_state(origin, "cpu", None, kind=cls))

    @property
    def rank(self) -> int:
        return self._state.rank

    @property
    def size(self) -> int:
        return self._state.size

    @property
    def device(self) -> torch.device:
        return self._state.device

    @property
    def timeout(self) -> timedelta:
        """The default for this world's meshes."""
        return self._state.choice.timeout

    @property
    def closed(self) -> bool:
        return self._state.error is not None

    @property
    def previous_ranks(self) -> tuple[int | None, ...]:
        """Each rank's number before the `shrink` or `grow` that made this world, if any.

        A rank that has joined has None. In a first world, each has its number now.
        """
        return tuple(self._state.previous_ranks)

    @property
    def communicators(self) -> list[Communicator]:
        """The communicators that are open now, each once."""
        groups = self._state.groups.all()
        return [group.communicator for group in groups if not (group.error or group.unused)]

    def install(self) -> None:
        """Become torch's default group, which `get_group` and torch's tools need. Collective.

        Meshes that are given no world then use this one.
        """
        self._state.install()

    def shrink(
        self,
        *,
        exclude: Iterable[int] = (),
        min_size: int | None = None,
        timeout: Timeout | None = None,
    ) -> "World":
        """Abort this world, and return a new one of the ranks that are still there. Collective.

        Ranks that wait in a call get an error, so that they can call this too. It leaves out the
        ranks that have died, that any caller names in `exclude`, or that have not called it within
        `timeout`. Those get a `LeftOutError`. The rest are numbered from 0 in their old order. If
        this world is torch's default, so is the new one.

        It raises `CommError`, and still closes this world, if fewer than `min_size` ranks would be
        left, or if the callers are no majority of the ranks that are not proved dead. If every
        caller gives `min_size`, a rank whose port refuses connections counts as dead without proof.
        """
        from meshcore._world.shrink import shrink

        return world_of(shrink(self._state, exclude, min_size, timeout))

    def grow(self) -> "World":
        """Return a new world with the processes that wait to join, or this one. Collective.

        Those are the processes that have `MESHCORE_JOIN` set, and have reached their `init` or
        first mesh. Call it with no call in flight. A new world closes this one, as `shrink` does.
        The ranks keep their order, and a newcomer comes after the last rank of its host.
        """
        from meshcore._world.grow import grow

        return world_of(grow(self._state))

    def close(self, abort: bool = False) -> None:
        """End every group, then the store. All ranks call it; repeating it is harmless.

        It aborts, without waiting for operations in flight, if `abort` is set, if a failure has
        not been recovered from, or if an exception is being handled.
        """
        self._state.close_by_user(abort=abort)

    def __enter__(self) -> "World":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()

    def __repr__(self) -> str:
        notes = ", simulated" if self._state.origin.simulated else ""
        if self.closed:
            notes += ", closed"
        return f"<World: rank {self.rank} of {self.size} on {self.device}{notes}>"

    def __deepcopy__(self, memo: object) -> "World":
        return self

    def __reduce__(self) -> Any:
        raise MeshError("A world holds live connections. Pickle a mesh's layout instead.")


def state_of(world: object) -> WorldState:
    if not isinstance(world, World):
        raise MeshError(f"world must be a meshcore.World, got {world!r}.")
    return world._state


def world_of(state: WorldState) -> World:
    assert isinstance(state.world, World)
    return state.world


def new_state(origin: Origin, *settings: Any, kind: type[World] = World) -> WorldState:
    """A world that has not met the other ranks yet. Its first collective call does that."""
    world = object.__new__(kind)
    world._state = WorldState(world, partial(new_state, kind=kind), origin, *settings)
    return world._state


def check_rank_and_size(rank: object, size: object) -> tuple[int, int]:
    rank, size = as_integer(rank, "rank"), as_integer(size, "size")
    if not 1 <= size <= MAX_RANKS:
        raise MeshError(f"size must be from 1 to 2^24 = {MAX_RANKS}, got {size}.")
    if not 0 <= rank < size:
        raise MeshError(f"rank must be from 0 to {size - 1}, got {rank}.")
    return rank, size
