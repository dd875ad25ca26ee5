"""The default world: the launcher's, or the one behind torch's default group."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch

from meshcore._launch.detect import detect_launch
from meshcore._plugins.choice import BackendArgument
from meshcore._settings import Timeout, as_timeout
from meshcore._torch import tables
from meshcore._torch.compat import c10d, has_distributed
from meshcore._world import devices
from meshcore._world.line import Line
from meshcore._world.rendezvous import join_launch, join_store
from meshcore._world.world import Origin, World, job_id_from_user
from meshcore.errors import MeshError


def init(
    *,
    device: str | torch.device = "auto",
    backend: BackendArgument = None,
    timeout: Timeout | None = None,
    placement: str = "rank",
) -> World:
    """Make the default world from the launcher's environment. Collective over all ranks.

    It becomes torch's default process group, or adopts the one that exists. `backend` and
    `timeout` are the defaults of its meshes. `placement="host"` renumbers the ranks so that each
    host's are consecutive. The first mesh calls this if you did not. A second call returns the
    same world, unless it asks for something else.
    """
    rule = placement.strip().lower() if isinstance(placement, str) else placement
    if rule not in ("rank", "host"):
        raise MeshError(f"placement must be 'rank' or 'host', got {placement!r}.")
    if World._default is not None:
        _require_no_change(World._default, device, backend, timeout, rule)
    with default_world(device, timeout, backend, rule) as world:
        world._join()
        if has_distributed():
            world.install()
    return world


def shutdown() -> None:
    """Close the default world, if there is one. All ranks call it. Exit does so too."""
    if World._default is not None:
        World._default.close()


@contextlib.contextmanager
def default_world(
    device: object,
    timeout: Timeout | None,
    backend: BackendArgument = None,
    placement: str = "rank",
) -> Iterator[World]:
    """The default world. A new one has not met the others yet, and ends if its first use fails."""
    if World._default is not None:
        yield World._default
        return
    if tables.default_group() is None:
        world = World._from(launched(placement), device, timeout, backend)
    else:
        world = World._from(_adopted(placement), _bound_device(device), timeout, backend)
        world._take_over(None)
    World._default = world
    try:
        yield world
    except BaseException as error:
        world._close(error, abort=True)
        raise


def launched(placement: str) -> Origin:
    """The world that the launcher describes."""
    launch = detect_launch()
    if launch.world_size > 1:
        c10d()
    return Origin(
        rank=launch.rank,
        size=launch.world_size,
        join=partial(join_launch, launch) if launch.world_size > 1 else None,
        job_id=launch.job_id,
        placement=placement,
    )


def _adopted(placement: str) -> Origin:
    if placement != "rank":
        raise MeshError(
            "placement='host' cannot renumber the ranks of torch's default group, which exists "
            "already. Leave out dist.init_process_group, which meshcore.init replaces."
        )
    group = tables.default_group()
    rank, size = group.rank(), group.size()
    if torch.distributed.get_backend(group) == "fake":
        return Origin(rank=rank, size=size, simulated=True)
    store, in_rank_zero, in_agent = tables.default_store()
    line = Line(store, keeper=0 if in_rank_zero else None, outlives_ranks=in_agent)
    join = partial(join_store, line) if size > 1 else None
    return Origin(rank=rank, size=size, join=join, job_id=job_id_from_user())


def _bound_device(device: object) -> object:
    """A device that was given to `init_process_group` is the user's choice."""
    bound, wanted = tables.default_group().bound_device_id, devices.as_device(device)
    undecided = wanted is None or (bound and wanted == torch.device(bound.type))
    return bound if bound and undecided else device


def _require_no_change(
    world: World, device: object, backend: BackendArgument, timeout: Timeout | None, placement: str
) -> None:
    wanted = devices.as_device(device)
    kept = {
        "device": wanted in (None, world.device, torch.device(world.device.type)),
        "backend": world._choice.overridden(backend) == world._choice,
        "timeout": timeout is None or as_timeout(timeout) == world.timeout,
        "placement": placement in ("rank", world._origin.placement),
    }
    if changed := [setting for setting, same in kept.items() if not same]:
        raise MeshError(
            f"The default world exists already, with another {' and '.join(changed)}. Call "
            "meshcore.init() before the first mesh, or meshcore.shutdown() before this call."
        )
