"""Training that loses a rank, goes on from memory, and takes a replacement. See docs/elastic.md."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

import meshcore
from meshcore._plugins.choice import BackendArgument
from meshcore._util.settings import Timeout
from meshcore._world.world import state_of
from meshcore.elastic._batches import Batches
from meshcore.elastic._job import Job
from meshcore.elastic._settings import Settings
from meshcore.elastic._state import State
from meshcore.elastic._tracked import own
from meshcore.errors import MeshError

__all__ = ["Batches", "State", "own", "run"]

P = ParamSpec("P")
R = TypeVar("R")


def run(
    *misplaced: Any,
    min_size: int | None = None,
    multiple_of: int = 1,
    snapshot_every: int | None = None,
    max_tries: int = 3,
    device: str | torch.device = "auto",
    backend: BackendArgument = None,
    timeout: Timeout | None = None,
) -> Callable[[Callable[Concatenate[State, P], R]], Callable[P, R]]:
    """Decorate a training function, which takes a `State` and makes its own meshes.

    After a fault, or when a rank joins, the function is called again on the new world, and
    `State.track` restores the last snapshot. A snapshot blocks the step while it copies this
    rank's state to host memory. By default they are spaced to take under 5% of the time, and with
    `snapshot_every` a fault costs at most that many steps.

    With fewer than `min_size` ranks, the job waits for newcomers. Its size stays a multiple of
    `multiple_of`, and ranks that are left over wait as spares. It ends once `max_tries` faults
    have come with no progress in between. The other arguments are those of `meshcore.init`.
    """
    if misplaced:
        raise MeshError(
            "meshcore.elastic.run takes only keywords, and needs its parentheses, as in "
            "@meshcore.elastic.run() or @meshcore.elastic.run(min_size=2)."
        )
    settings = Settings.checked(min_size, multiple_of, snapshot_every, max_tries)

    def decorate(function: Callable[Concatenate[State, P], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def elastic(*arguments: P.args, **keywords: P.kwargs) -> R:
            world = meshcore.init(device=device, backend=backend, timeout=timeout, survive=True)
            name = getattr(function, "__qualname__", type(function).__name__)
            job = Job(state_of(world), settings, name)
            result: R = job.run(lambda state: function(state, *arguments, **keywords))
            return result

        return elastic

    return decorate
