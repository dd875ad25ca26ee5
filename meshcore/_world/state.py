"""`WorldState`: what lies behind a `World`, for the layers that build on it."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from meshcore._control.agreement import Agreement
from meshcore._control.assignment import RankAssignment
from meshcore._control.identity import RankSet, digest
from meshcore._control.rendezvous import JoinRequest
from meshcore._control.store import StoreClient
from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._launch.detect import local_rank_of
from meshcore._plugins.choice import BackendArgument, Choice
from meshcore._shrink.membership import Membership
from meshcore._shrink.participant import Participant, enrol
from meshcore._torch import tables
from meshcore._torch.compat import c10d
from meshcore._util.deadline import Deadline
from meshcore._util.fork import disown_in_children, inherited_error
from meshcore._util.settings import Timeout, checks_collectives, timeout_or_default
from meshcore._watchdog import watch
from meshcore._watchdog.settings import Settings
from meshcore._world import devices, process_exit, teardown
from meshcore._world.group_cache import GroupCache, Request, Stale
from meshcore._world.interruption import Interrupter
from meshcore._world.rank_prefix import prefix_tracebacks
from meshcore._world.torch_bridge import TorchBridge, choice_for_torch
from meshcore.backend import Options
from meshcore.errors import ClosedError, CommError, MeshcoreError, MeshError

if TYPE_CHECKING:
    from meshcore._world.world import World

_CLOSED = "This world is closed, and so are its meshes. Make a new mesh to start again."


@dataclass(frozen=True)
class Origin:
    """Where a world comes from."""

    request: JoinRequest
    #: Finds the other ranks. None if there are none to find.
    join: Callable[[JoinRequest, Deadline], tuple[StoreClient, RankAssignment]] | None = None
    simulated: bool = False


class WorldState:
    #: The world of meshes that are given none.
    default: ClassVar["WorldState | None"] = None

    def __init__(
        self,
        world: "World",
        origin: Origin,
        device: object,
        timeout: Timeout | None,
        backend: BackendArgument = None,
    ) -> None:
        self.world, self.origin, self.size = world, origin, origin.request.size
        self.assignment = RankAssignment(origin.request.rank)
        self.wanted_device = devices.as_device(device) or torch.device(devices.automatic_type())
        #: This rank's device of each type that it has used.
        self.devices = {"cpu": devices.CPU}
        self.choice = Choice(None, Options(timeout=timeout_or_default(timeout))).overridden(backend)
        self.diagnoser: Diagnoser = Diagnoser(self.rank, lambda: self.groups.all())
        checked = checks_collectives() and not origin.simulated
        self.groups = GroupCache(self.diagnoser, simulated=origin.simulated, checked=checked)
        self.bridge: TorchBridge | None = None
        #: What any further use raises.
        self.refusal: MeshcoreError | None = None
        self.on_close: list[Callable[[], object]] = []
        #: What the layer of meshes keeps for each world.
        self.meshes: Any = None
        #: Each rank's rank in the world that this one was shrunk from.
        self.previous_ranks: Sequence[int] = range(self.size)
        self.interrupter = Interrupter(self)
        #: What `shrink` needs, or else why there is none.
        self.participant: Participant | None = None
        self.no_shrinking = "its ranks have not met. Call meshcore.init() before from_group"
        self.shrink_error: CommError | None = None
        self._agreements_held: Counter[str] = Counter()
        self._padding = 0
        self.watchdog_settings = Settings.from_environment()
        self._joined = origin.simulated
        self._inherited = False

    @property
    def rank(self) -> int:
        return self.assignment.rank

    @property
    def device(self) -> torch.device:
        return self.devices.get(self.wanted_device.type, self.wanted_device)

    def require_open(self) -> None:
        if self.refusal is not None:
            raise copy.copy(self.refusal)

    def join(self) -> None:
        self.require_open()
        if self._joined:
            return
        kind = self.wanted_device.type
        if self.origin.join is not None:
            same = {"device type": kind, "MESHCORE_CHECK": str(int(self.groups.checked))}
            deadline = Deadline(self.choice.timeout.total_seconds())
            client, self.assignment = self.origin.join(
                replace(self.origin.request, same=same), deadline
            )
            self.groups.one_host = self.assignment.one_host
            self.diagnoser.connect(client, self.rank)
        self._joined = True
        self._belong_to_process()
        try:
            if self.diagnoser.client:
                self._enrol(self.diagnoser.client)
            if kind != "cpu":
                with self.collective(range(self.size), "choosing devices", self.choice.timeout, {}):
                    self.device_for(kind)
        except BaseException as error:
            self.close(error)
            raise

    def _enrol(self, client: StoreClient) -> None:
        timeout, process = self.choice.timeout, self.diagnoser.process
        with self.agreement(range(self.size), "joining the world", timeout) as agreement:
            found = enrol(
                agreement, client, process, timeout.total_seconds(), one_host=self.groups.one_host
            )
        if isinstance(found, str):
            self.no_shrinking = found
        else:
            self.participant = found
            self.attach(found.membership)

    def attach(self, membership: Membership) -> None:
        """Let a shrink end this world's calls, and its agreements notice dead ranks."""
        membership.attach(self.interrupter)
        self.diagnoser.find_dead = membership.find_dead if membership.contacts else None

    def succeed(
        self, old: "WorldState", previous: Sequence[int], client: StoreClient | None, one_host: bool
    ) -> None:
        """In place of `join`, for a world that came of a shrink."""
        self.previous_ranks, self.choice, self.devices = previous, old.choice, dict(old.devices)
        self.assignment = RankAssignment(self.rank, old._local_rank(), one_host)
        self.groups.one_host, self.groups.checked = one_host, old.groups.checked
        self.watchdog_settings, self._joined = old.watchdog_settings, True
        if client:
            self.diagnoser.connect(client, self.rank)
        self._belong_to_process()

    def device_for(self, device_type: str) -> torch.device:
        """This rank's device of a type, which is chosen and bound on first use."""
        if self.origin.simulated:
            return torch.device(device_type)
        if device_type not in self.devices:
            own_type = self.wanted_device.type == device_type
            wanted = self.wanted_device if own_type else torch.device(device_type)
            local_rank = self._local_rank()
            self.devices[device_type] = devices.choose_and_bind(wanted, self.rank, local_rank)
        return self.devices[device_type]

    def _local_rank(self) -> int:
        launchers = local_rank_of(self.origin.request.rank, self.size)
        return self.assignment.index_on_host if launchers is None else launchers

    def agreement(
        self, members: Sequence[int], purpose: str, timeout: timedelta
    ) -> contextlib.AbstractContextManager[Agreement]:
        """The same members come to the same agreements, so their own count of them names each."""
        self.join()
        if self.diagnoser.client:
            self.diagnoser.client.require_uninterrupted()
        party = digest(RankSet.of(members))
        self._agreements_held[party] += 1
        key = f"agreement/{party}/{self._agreements_held[party]}"
        return self.diagnoser.agreement(key, members, purpose, timeout)

    @contextlib.contextmanager
    def collective(
        self,
        members: Sequence[int],
        purpose: str,
        timeout: timedelta,
        same: dict[str, str],
        *,
        only_finds: bool = False,
    ) -> Iterator[Agreement]:
        """Agree on `same`, clear away failed groups, do the body, and succeed or fail together.

        `only_finds` says that the body will find all its groups open. If every member's will,
        nothing can fail, and the last round is saved.
        """
        bridge, groups = self.bridge, self.groups
        with self.agreement(members, purpose, timeout) as agreement:
            offer = groups.stale(members, opens=not only_finds)
            stale = agreement.round("plan", offer, Stale.union, same={"call": purpose, **same})
            ended = groups.retire(stale)
            old = bridge.default if bridge and bridge.default in ended else None
            teardown.discard(groups.remove(group for group in ended if group is not old))
            new = groups.open(agreement, "default", bridge.request) if bridge and old else None
            yield agreement
            if not (stale.opens or stale.failed or stale.destroyed or stale.retimed):
                return
            rows = self._padding + sum(g.key is not None and g is not old for g in groups.all())
            most = agreement.conclude(rows, lambda proposals: max(p.offer for p in proposals))
        if len(members) == self.size:
            self._padding += most - rows
        if bridge and old and new:
            bridge.set_default(new)
            teardown.discard(groups.remove([old]))
        if bridge:
            bridge.enter(groups.all(), self._padding)

    def install(self) -> None:
        self.require_open()
        if self.bridge is not None:
            return
        c10d()
        if tables.default_group() is not None:
            raise MeshError(
                "torch already has a default process group. End it first, with "
                "meshcore.shutdown(), its world's close(), or dist.destroy_process_group()."
            )
        kind, purpose = self.wanted_device.type, "making torch's default group"
        same = self.groups.claims(self.choice, kind, "the meshes")
        check = partial(self.groups.candidates, self.choice, kind)
        with self.installing(self.choice, kind, purpose, self.choice.timeout, same, check):
            pass

    @contextlib.contextmanager
    def installing(
        self,
        wanted: Choice,
        device_type: str,
        purpose: str,
        timeout: timedelta,
        same: dict[str, str],
        prepare: Callable[[], object],
    ) -> Iterator[Agreement]:
        """A `collective` of the whole world that makes torch's default group, after `prepare`."""
        choice = choice_for_torch(wanted, device_type)
        same = same | self.groups.claims(choice, device_type, "the world")
        with self.collective(range(self.size), purpose, timeout, same) as agreement:
            prepare()
            request = self.request_for_all(choice, self.device_for(device_type))
            group = self.groups.open(agreement, "world", replace(request, name=tables.DEFAULT_NAME))
            yield agreement
        self.stand_behind_torch(TorchBridge(self.world.close, request, group))

    def install_as(self, request: Request) -> None:
        """Make torch's default group as an earlier world had it."""
        everyone, purpose = range(self.size), "making torch's default group"
        request = replace(request, members=tuple(everyone))
        with self.collective(everyone, purpose, self.choice.timeout, {}) as agreement:
            group = self.groups.open(agreement, "world", replace(request, name=tables.DEFAULT_NAME))
        self.stand_behind_torch(TorchBridge(self.world.close, request, group))

    def request_for_all(self, choice: Choice, device: torch.device) -> Request:
        members = tuple(range(self.size))
        return Request(members, device, choice, "the world", "default_pg", prefer_native=True)

    def stand_behind_torch(self, bridge: TorchBridge) -> None:
        self.bridge, WorldState.default = bridge, self
        bridge.enter(self.groups.all(), self._padding)
        self._belong_to_process()
        if self.size > 1 and not self.origin.simulated:
            if bridge.default is not None:
                prefix_tracebacks(self.rank)
            watch.default_world_began(self.diagnoser, self.watchdog_settings)

    def _belong_to_process(self) -> None:
        process_exit.open_worlds[self] = self.close
        disown_in_children(self)

    def disown(self) -> None:
        self.refusal, self._inherited = inherited_error("This world"), True

    def close(
        self, crash: BaseException | None, *, abort: bool = False, why: str = _CLOSED
    ) -> None:
        if WorldState.default is self:
            WorldState.default = None
            if self._inherited and self.bridge:  # Make room for a world of the child's own.
                self.bridge.end(abort=True)
        process_exit.open_worlds.pop(self, None)
        if self.refusal is None:
            self.refusal = ClosedError(why)
            participant, self.participant = self.participant, None
            if participant:  # First, so that no shrink waits for this rank while it waits itself.
                participant.close()
            crash = None if isinstance(crash, SystemExit) and not crash.code else crash
            watch.default_world_ends(self.diagnoser, crash)
            teardown.close_world(self, crash, abort=abort)
