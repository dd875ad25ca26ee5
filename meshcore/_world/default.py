"""The default world: the launcher's, or the one behind torch's default group."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial

import torch

from meshcore._launch.detect import detect_launch, launch_at
from meshcore._plugins import catalog
from meshcore._plugins.choice import BackendArgument
from meshcore._store.client import StoreClient, StoreOwner
from meshcore._store.connect import join_launch
from meshcore._store.rendezvous import JoinRequest, join_store
from meshcore._torch import tables
from meshcore._torch.compat import c10d, has_distributed
from meshcore._util.settings import Timeout, as_timeout, job_id_from_user, requested_timeout
from meshcore._world import devices, events
from meshcore._world.origin import Origin
from meshcore._world.state import WorldState
from meshcore._world.torch_bridge import TorchBridge
from meshcore._world.world import World, check_rank_and_size, new_state, world_of
from meshcore.errors import MeshError

#: A rank and a world size that the user gave.
_Place = tuple[int, int] | None


def init(
    *,
    device: str | torch.device = "auto",
    backend: BackendArgument = None,
    timeout: Timeout | None = None,
    placement: str = "rank",
    rank: int | None = None,
    world_size: int | None = None,
    survive: bool = False,
) -> World:
    """Make the default world from the launcher's environment. Collective over all ranks.

    It becomes torch's default process group, or adopts the one that exists. `backend` and
    `timeout` are the defaults of its meshes. `placement="host"` renumbers the ranks so that each
    host's are consecutive. `rank` and `world_size` replace a launcher, as under `mp.spawn`.
    `survive=True` sets up the backends so that this process outlives a peer, and can `shrink`.
    With `MESHCORE_JOIN` set, it waits until that running job admits this process, in `grow`.
    The first mesh calls this if you did not. A second call returns the same world, unless it asks
    for something else.
    """
    rule = placement.strip().lower() if isinstance(placement, str) else placement
    if rule not in ("rank", "host"):
        raise MeshError(f"placement must be 'rank' or 'host', got {placement!r}.")
    if (rank is None) != (world_size is None):
        raise MeshError("Pass both rank and world_size, or neither.")
    if not isinstance(survive, bool):
        raise MeshError(f"survive must be True or False, got {survive!r}.")
    place = None if rank is None else check_rank_and_size(rank, world_size)
    if WorldState.default is not None:
        _require_no_change(WorldState.default, device, backend, timeout, rule, place)
    if survive:
        from meshcore._world import survival

        survival.require_no_watchdog()
    prepare = survival.prepare_backends if survive else None
    with default_world(device, timeout, backend, rule, place, prepare=prepare) as state:
        state.join()
        if has_distributed():
            state.install()
    return world_of(state)


def shutdown() -> None:
    """Close the default world, if there is one. All ranks call it.

    It waits for the calls in flight. If meshcore started the store, rank 0 also keeps that up until
    all ranks have closed. A world that is still open at exit waits for only a few seconds.
    """
    if WorldState.default is not None:
        WorldState.default.close_by_user()


@contextlib.contextmanager
def default_world(
    device: object,
    timeout: Timeout | None,
    backend: BackendArgument = None,
    placement: str = "rank",
    place: _Place = None,
    *,
    prepare: Callable[[WorldState], None] | None = None,
    first_backend: BackendArgument = None,
    mixes_devices: bool = False,
) -> Iterator[WorldState]:
    """Yield the default world. A new one closes if its first use fails.

    It has not met the other ranks yet, unless it has joined a running job. `prepare` runs before
    any group is made. `first_backend` is that of the mesh which will make torch's default group,
    and `mixes_devices` is whether that mesh names a composite backend.
    """
    prepare = prepare or (lambda state: None)
    if WorldState.default is not None:
        WorldState.default.require_open()
        prepare(WorldState.default)
        yield WorldState.default
        return
    events.load_subscribers()
    if running_job := os.environ.get("MESHCORE_JOIN", "").strip():
        from meshcore._world.join import join_named_job

        settings = new_state(Origin(JoinRequest(0, 1, None, placement)), device, timeout, backend)
        if mixes_devices:
            settings.allow_mixed_devices()
        prepare(settings)
        state = join_named_job(settings, running_job, first_backend)
    elif tables.default_group() is None:
        state = new_state(launched(placement, place), device, timeout, backend)
        state.diagnoser.is_default = True
        if mixes_devices:
            state.allow_mixed_devices()
    else:
        from meshcore._world.adopted import default_group_timeout

        timeout = requested_timeout(timeout) or default_group_timeout()
        state = new_state(_adopted(placement, place), _bound_device(device), timeout, backend)
        if mixes_devices or catalog.is_composite(torch.distributed.get_backend()):
            state.allow_mixed_devices()
        state.install_as_default(TorchBridge(state.close_by_user))
    WorldState.default = state
    try:
        prepare(state)
        yield state
    except BaseException as error:
        state.close(error, abort=True)
        raise


def launched(placement: str, place: _Place = None) -> Origin:
    """The world that the launcher describes."""
    launch = detect_launch() if place is None else launch_at(*place)
    request = JoinRequest(launch.rank, launch.world_size, launch.job_id, placement)
    if launch.world_size == 1:
        return Origin(request)
    c10d()
    return Origin(request, partial(join_launch, launch), launch=launch)


def _adopted(placement: str, place: _Place) -> Origin:
    if placement != "rank":
        raise MeshError(
            "placement='host' cannot renumber the ranks of torch's default group, which exists "
            "already. Leave out dist.init_process_group, which meshcore.init replaces."
        )
    group = tables.default_group()
    # torch's connection to the store comes on top of meshcore's three.
    request = JoinRequest(group.rank(), group.size(), job_id_from_user(), connections=4)
    if place not in (None, (request.rank, request.size)):
        raise MeshError(
            f"torch's default group exists already, in which this is rank {request.rank} of "
            f"{request.size}. Leave out rank and world_size."
        )
    if torch.distributed.get_backend(group) == "fake":
        return Origin(request, simulated=True)
    store, in_rank_zero, in_agent = tables.default_store()
    owner = StoreOwner.LAUNCHER if in_agent else StoreOwner.USER
    client = StoreClient(store, StoreOwner.TORCH if in_rank_zero else owner)
    return Origin(request, partial(join_store, client) if request.size > 1 else None)


def _bound_device(device: object) -> object:
    """A device that was given to `init_process_group` is the user's choice."""
    bound, wanted = tables.default_group().bound_device_id, devices.as_device(device)
    is_unspecific = wanted is None or (bound and wanted == torch.device(bound.type))
    return bound if bound and is_unspecific else device


def _require_no_change(
    state: WorldState,
    device: object,
    backend: BackendArgument,
    timeout: Timeout | None,
    placement: str,
    place: _Place,
) -> None:
    wanted, request = devices.as_device(device), state.origin.request
    unchanged = {
        "device": wanted in (None, state.device, torch.device(state.device.type)),
        "backend": state.choice.overridden(backend) == state.choice,
        "timeout": timeout is None or as_timeout(timeout) == state.choice.timeout,
        "placement": placement in ("rank", request.placement),
        "rank or world_size": place in (None, (request.rank, request.size)),
    }
    if changed := [setting for setting, same in unchanged.items() if not same]:
        raise MeshError(
            f"The default world exists already, with another {' and '.join(changed)}. Call "
            "meshcore.init() before the first mesh, or meshcore.shutdown() before this call."
        )
