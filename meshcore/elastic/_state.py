"""`State`: what the training function gets, on one world."""

import math
import time
from collections.abc import Iterator

import torch

from meshcore._layout.shapes import as_integer
from meshcore._util.formatting import format_quoted
from meshcore._world import grow
from meshcore._world.world import World, world_of
from meshcore.elastic._links import Links
from meshcore.elastic._plan import Start
from meshcore.elastic._restore import Restorer
from meshcore.elastic._schedule import Pace, Schedule
from meshcore.elastic._settings import Settings
from meshcore.elastic._snapshots import Snapshots
from meshcore.elastic._tracked import Tracked, as_tracked
from meshcore.elastic._updates import Updates
from meshcore.errors import MeshError, MismatchError


class NewcomersWait(BaseException):
    """Leaves the training function. It is no `Exception`, so that the script does not catch it."""


class State:
    """Tracks the objects that must outlive a fault, and counts the steps."""

    __module__ = "meshcore.elastic"

    def __init__(
        self, links: Links, snapshots: Snapshots, settings: Settings, start: Start
    ) -> None:
        self._links, self._snapshots, self._settings = links, snapshots, settings
        self._slot = start.slots[links.world.rank]
        self._objects: dict[str, Tracked] = {}
        self._restorer: Restorer | None = None
        if start.version:
            snapshot, device = snapshots.held[0], links.world.device
            self._restorer = Restorer(links.bulk, device, snapshot, start.holdings, start.slots)
        self._restored = start.version is not None
        self._step = self._next_step = start.version.step if start.version else 0
        self._has_looped = self._is_in_step = False
        self._updates = Updates()
        self._schedule = Schedule(settings.snapshot_every)
        self._met_at = self._snapshot_at = self._snapshot_seconds = 0.0

    @property
    def world(self) -> World:
        return world_of(self._links.world)

    @property
    def restored(self) -> bool:
        """Whether there is a snapshot, which `track` loads. If so, load no checkpoint."""
        return self._restored

    @property
    def step(self) -> int:
        """The step that is running, or else the next. Set it after loading a checkpoint."""
        return self._step if self._is_in_step else self._next_step

    @step.setter
    def step(self, step: int) -> None:
        self._step = self._next_step = as_integer(step, "step")

    def track(self, **objects: object) -> None:
        """Keep these objects in the snapshots, and restore them if there is one. Collective.

        Each needs `state_dict` and `load_state_dict`. DTensors are resharded. All else counts as
        the same on every rank, unless the object is marked with `own`.
        """
        if self._has_looped:
            raise MeshError("Call track before the loop over steps.")
        if repeated := objects.keys() & self._objects.keys():
            raise MeshError(f"{format_quoted(repeated)} is tracked already. Choose another name.")
        added = {name: as_tracked(name, value) for name, value in objects.items()}
        marked = [f"{name}=own(...)" if each.is_own else name for name, each in added.items()]
        self._require_on_all_ranks(f"track({', '.join(marked)})")
        if self._restorer:
            self._snapshots.wait()
            self._restorer.load(added)
        self._objects |= added
        optimizers = (isinstance(each.value, torch.optim.Optimizer) for each in added.values())
        self._updates.is_expected |= any(optimizers)

    def steps(self, stop: int) -> Iterator[int]:
        """The steps from the snapshot's up to `stop`. Collective.

        Snapshots are taken between steps, and newcomers join there. A function has one such loop.
        """
        stop = as_integer(stop, "steps")
        if self._has_looped:
            raise MeshError(
                "An elastic function can loop over steps only once, since the code between two "
                "loops would run again after every fault. Use one loop, and do the work of an "
                "epoch's end inside it, as in `if (step + 1) % steps_per_epoch == 0`."
            )
        self._has_looped = True
        return self._loop(stop)

    def _loop(self, stop: int) -> Iterator[int]:
        try:
            while self._next_step < stop:
                self._between_steps(self._next_step)
                self._step, self._is_in_step = self._next_step, True
                self._next_step += 1
                yield self._step
                self._updates.end_step()
                self._is_in_step = False
        finally:
            self._is_in_step = False
        self._snapshots.wait()
        self._links.control.barrier()  # On a device, the last steps may hold wrong values.

    def _between_steps(self, step: int) -> None:
        schedule = self._schedule
        if not schedule.has_begun:
            self._end_restoring()
            self._take_snapshot(step, is_initial=not self._restored)
            schedule.note_first_snapshot(step)
            return
        if self._settings.snapshot_every:  # Only then does the last snapshot surely count.
            self._snapshots.wait()
        if not schedule.is_meeting(step):
            return
        paces = self._links.control.all_gather_object(self._pace())
        self._met_at = time.monotonic()
        if schedule.meet(step, paces):
            self._take_snapshot(step, is_initial=False)
            if paces[0].has_newcomers:
                raise NewcomersWait

    def _require_on_all_ranks(self, call: str) -> None:
        calls = self._links.control.all_gather_object(call)
        if differing := [rank for rank, other in enumerate(calls) if other != calls[0]]:
            raise MismatchError(
                f"The tracked state differs: rank 0 calls {calls[0]}, where rank {differing[0]} "
                f"calls {calls[differing[0]]}. Every rank must track the same objects.",
                ranks=differing,
            )

    def _end_restoring(self) -> None:
        self._require_on_all_ranks("steps()")
        if self._restorer:
            self._snapshots.wait()
            if missing := self._restorer.names - self._objects.keys():
                raise MismatchError(
                    f"The snapshot has {format_quoted(sorted(missing))}, which is not tracked this "
                    "time. Track the same objects in every call of the function."
                )
        self._restorer = None

    def _take_snapshot(self, step: int, *, is_initial: bool) -> None:
        links, objects = self._links, self._objects
        self._snapshot_seconds = self._snapshots.take(links, objects, self._slot, step, is_initial)
        self._met_at = self._snapshot_at = time.monotonic()

    def _pace(self) -> Pace:
        now, copies = time.monotonic(), self._snapshots.seconds_of_copies
        cost = math.inf if copies is None else self._snapshot_seconds + copies
        can_grow = self._can_grow(ask=False) and self._can_grow(ask=True)
        since = now - self._met_at, now - self._snapshot_at
        return Pace(*since, cost, can_grow, self._updates.are_pending)

    def _can_grow(self, *, ask: bool) -> bool:
        world = self._links.world
        return self._settings.usable(world.size + len(grow.waiting(world, ask=ask))) > world.size


def end(state: State) -> tuple[int, bool]:
    """Returns the last step that has begun, and whether this world has taken a snapshot."""
    state._updates.close()
    return state._step, state._schedule.has_begun
