"""`WorldState`: the inside of a `World`, for the layers that build on it."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

import torch

from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._launch.detect import local_rank_of
from meshcore._plugins import catalog
from meshcore._plugins.choice import BackendArgument, Choice
from meshcore._shrink.enrolment import Enrolment
from meshcore._store.agreement import Agreement, Series
from meshcore._store.assignment import RankAssignment
from meshcore._store.client import StoreClient
from meshcore._store.identity import RankSet, digest
from meshcore._torch import tables
from meshcore._torch.compat import c10d
from meshcore._util.deadline import Deadline
from meshcore._util.fork import inherited_error, register_for_fork
from meshcore._util.settings import Timeout, checks_collectives, default_timeout, requested_timeout
from meshcore._util.timeouts import TIMEOUTS
from meshcore._world import devices, events, process_exit, store_host, teardown
from meshcore._world.group_cache import GroupCache, Request, Stale
from meshcore._world.interruption import Interrupter
from meshcore._world.origin import Origin
from meshcore._world.rank_prefix import prefix_tracebacks
from meshcore._world.torch_bridge import TorchBridge, choice_for_torch
from meshcore.backend import Options
from meshcore.errors import ClosedError, CommError, MeshcoreError, MeshError

_CLOSED = "This world is closed, and so are its meshes. Make a new mesh to start again."
_MAKING_DEFAULT = "making torch's default group"


class WorldState:
    #: The world of the meshes that are given none.
    default: ClassVar["WorldState | None"] = None

    def __init__(
        self,
        world: object,
        make: Callable[..., "WorldState"],
        origin: Origin,
        device: object,
        timeout: Timeout | None,
        backend: BackendArgument = None,
    ) -> None:
        #: The public `World` that wraps this. `world_of` returns it with its type.
        self.world, self._make = world, make
        self.origin, self.size = origin, origin.request.size
        self.assignment = RankAssignment(origin.request.rank)
        self.wanted_device = devices.as_device(device) or torch.device(devices.automatic_type())
        #: This rank's device of each type that it has used.
        self.devices = {"cpu": devices.CPU}
        requested, default = requested_timeout(timeout), default_timeout(self.wanted_device.type)
        self.choice = Choice(None, Options(timeout=requested or default)).overridden(backend)
        self._has_default_timeout = requested is None and self.choice.timeout == default
        #: Whether the ranks may differ in their device type.
        self.mixes_devices = False
        if backend is not None and catalog.is_composite(self.choice.name):
            self.allow_mixed_devices()
        self.diagnoser: Diagnoser = Diagnoser(self.rank, lambda: self.groups.all())
        checked = checks_collectives() and not origin.simulated
        self.groups = GroupCache(self.diagnoser, simulated=origin.simulated, checked=checked)
        self.bridge: TorchBridge | None = None
        #: What any further use raises.
        self.error: MeshcoreError | None = None
        #: What the mesh layer keeps for each world.
        self.meshes: Any = None
        #: Each rank's rank in the world that this one has replaced, or None if it is new.
        self.previous_ranks: Sequence[int | None] = range(self.size)
        self.interrupter = Interrupter(self)
        #: What `shrink` needs. None until the ranks have met.
        self.enrolment: Enrolment | None = None
        self.shrink_error: CommError | None = None
        self._series: dict[RankSet, Series] = {}
        #: Unused rows in torch's tables, which make them equally long on all ranks.
        self._padding = 0
        self._joined = origin.simulated
        self._inherited = False

    @property
    def rank(self) -> int:
        return self.assignment.rank

    @property
    def device(self) -> torch.device:
        return self.devices.get(self.wanted_device.type, self.wanted_device)

    @property
    def claimed_device_type(self) -> str:
        """What all ranks must have in common."""
        return catalog.MIXED if self.mixes_devices else self.wanted_device.type

    @property
    def subscribers(self) -> list[events.Subscriber]:
        """Only the default world has any."""
        return list(events.subscribers) if self.diagnoser.is_default else []

    def allow_mixed_devices(self) -> None:
        """Call this before the ranks meet. They must then have one default timeout."""
        self.choice, self.mixes_devices = self.choice_for("cpu"), True

    def choice_for(self, device_type: str) -> Choice:
        """The defaults of a mesh. If the user gave no timeout, it is torch's for that device."""
        if self._has_default_timeout and not self.mixes_devices:
            return self.choice.timed(default_timeout(device_type))
        return self.choice

    def require_open(self) -> None:
        if self.error is not None:
            raise copy.copy(self.error)

    def join(self) -> None:
        """Meet the other ranks, unless that has been done."""
        self.require_open()
        if self._joined:
            return
        self._meet_peers()
        self._joined = True
        self._register_with_process()
        if self.wanted_device.type != "cpu" or self.mixes_devices:
            try:
                with self.collective(range(self.size), "choosing devices", self.choice.timeout, {}):
                    self.device_for(self.wanted_device.type)
            except BaseException as error:
                self.close(error)
                raise

    def _meet_peers(self) -> None:
        origin, seconds = self.origin, self.choice.timeout.total_seconds()
        if origin.join is None:
            return
        checked = str(int(self.groups.checked))
        same = {"device type": self.claimed_device_type, "MESHCORE_CHECK": checked}
        enrolment = Enrolment(self.diagnoser.process.host_id, self.interrupter)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(enrolment.close)
            request = replace(origin.request, same=same, introductions=enrolment)
            with contextlib.ExitStack() as announced:
                if origin.launch:
                    for subscriber in self.subscribers:
                        announced.enter_context(subscriber.joining(origin.launch, seconds))
                client, self.assignment = origin.join(request, Deadline(seconds))
            if origin.launch and client.address:
                for subscriber in self.subscribers:
                    subscriber.joined(self.rank, client.address)
            self.groups.one_host = self.assignment.one_host
            self.diagnoser.connect(client, self.rank)
            enrolment.finish(client, self.diagnoser.process, seconds)
            if self.diagnoser.is_default:
                enrolment.publish(client)
            on_failure.pop_all()
        self.enrolment = enrolment
        if enrolment.is_candidate:
            self.diagnoser.find_dead = enrolment.find_dead

    def successor(
        self, rank: int, previous: Sequence[int | None], client: StoreClient | None, one_host: bool
    ) -> "WorldState":
        """A world with this one's settings, whose ranks an election has brought together."""
        request = replace(self.origin.request, rank=rank, size=len(previous))
        new = self._make(Origin(request, simulated=self.origin.simulated), self.wanted_device, None)
        new.previous_ranks, new.devices = previous, dict(self.devices)
        new.choice, new._has_default_timeout = self.choice, self._has_default_timeout
        new.assignment = RankAssignment(rank, self._local_rank(), one_host)
        new.groups.one_host, new.groups.checked = one_host, self.groups.checked
        new._joined, new.mixes_devices = True, self.mixes_devices
        if client:
            new.diagnoser.connect(client, rank)
        new._register_with_process()
        return new

    def device_for(self, device_type: str) -> torch.device:
        """This rank's device of a type. It is chosen and bound on first use."""
        if self.origin.simulated:
            return torch.device(device_type)
        if device_type not in self.devices:
            is_own_type = self.wanted_device.type == device_type
            wanted = self.wanted_device if is_own_type else torch.device(device_type)
            local_rank = self._local_rank()
            self.devices[device_type] = devices.choose_and_bind(wanted, self.rank, local_rank)
        return self.devices[device_type]

    def _local_rank(self) -> int:
        from_launcher = local_rank_of(self.origin.request.rank, self.size)
        return self.assignment.index_on_host if from_launcher is None else from_launcher

    def agreement(
        self, members: Sequence[int], purpose: str, timeout: timedelta
    ) -> contextlib.AbstractContextManager[Agreement]:
        self.join()
        if self.diagnoser.client:
            self.diagnoser.client.check_interrupted()
        ranks = RankSet.of(members)
        series = self._series.setdefault(ranks, Series(f"agreement/{digest(ranks)}"))
        return self.diagnoser.agreement(series, members, purpose, timeout)

    @contextlib.contextmanager
    def collective(
        self,
        members: Sequence[int],
        purpose: str,
        timeout: timedelta,
        same: dict[str, str],
        *,
        all_open: bool = False,
    ) -> Iterator[Agreement]:
        """Agree on `same`, discard failed groups, run the body, and succeed or fail together.

        `all_open` promises that the body will find all its groups open. If that holds on every
        member, nothing can fail, and the last round is skipped.
        """
        bridge, groups = self.bridge, self.groups
        with self.agreement(members, purpose, timeout) as agreement:
            offer = groups.stale(members, opens=not all_open)
            stale = agreement.round("plan", offer, Stale.union, same={"call": purpose, **same})
            ended = groups.retire(stale)
            # torch's default group stays until its replacement is connected.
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
        events.load_subscribers()
        if tables.default_group() is not None:
            raise MeshError(
                "torch already has a default process group. End it first, with "
                "meshcore.shutdown(), its world's close(), or dist.destroy_process_group()."
            )
        choice, device_type = self.choice, self.wanted_device.type
        same = self.groups.claims(choice, self.claimed_device_type, "the meshes")
        check = partial(self.groups.candidates, choice, device_type)
        with self.installing(choice, device_type, _MAKING_DEFAULT, choice.timeout, same, check):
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
        """A `collective` of the whole world that runs `prepare`, and makes the default group."""
        choice = choice_for_torch(wanted, device_type)
        claims = self.groups.claims(choice, device_type, "the world")
        if not self.mixes_devices:
            same = same | claims
        with self.collective(range(self.size), purpose, timeout, same) as agreement:
            prepare()
            request = self.request_for_all(choice, self.device_for(device_type))
            request = self._for_all_devices(agreement, request, claims)
            group = self.groups.open(agreement, "world", replace(request, name=tables.DEFAULT_NAME))
            yield agreement
        self.install_as_default(TorchBridge(self.close_by_user, request, group))

    def install_like(self, request: Request) -> None:
        """Make torch's default group as an earlier world's `request` made it."""
        everyone = range(self.size)
        request = replace(request, members=tuple(everyone))
        with self.collective(everyone, _MAKING_DEFAULT, self.choice.timeout, {}) as agreement:
            request = self._for_all_devices(agreement, request, {})
            group = self.groups.open(agreement, "world", replace(request, name=tables.DEFAULT_NAME))
        self.install_as_default(TorchBridge(self.close_by_user, request, group))

    def _for_all_devices(
        self, agreement: Agreement, request: Request, claims: dict[str, str]
    ) -> Request:
        if not self.mixes_devices:
            return request
        from meshcore._world import mixed

        return mixed.default_request(agreement, request, self.rank, claims)

    def request_for_all(self, choice: Choice, device: torch.device) -> Request:
        members = tuple(range(self.size))
        return Request(members, device, choice, "the world", "default_pg", prefer_native=True)

    def install_as_default(self, bridge: TorchBridge) -> None:
        self.bridge, WorldState.default = bridge, self
        bridge.enter(self.groups.all(), self._padding)
        self._register_with_process()
        self.diagnoser.is_default = not self.origin.simulated
        if self.size > 1 and not self.origin.simulated and bridge.default is not None:
            prefix_tracebacks(self.rank)

    def _register_with_process(self) -> None:
        process_exit.open_worlds[self] = self.close
        register_for_fork(self)

    def after_fork(self) -> None:
        self.error, self._inherited = inherited_error("This world"), True

    def close_by_user(self, *, abort: bool = False) -> None:
        """An exception that the caller is handling counts as a crash."""
        self.close(sys.exception(), abort=abort)

    def close(
        self,
        crash: BaseException | None,
        *,
        abort: bool = False,
        at_exit: bool = False,
        why: str = _CLOSED,
    ) -> None:
        if WorldState.default is self:
            WorldState.default = None
            if self._inherited and self.bridge:  # Make room for a world of the child's own.
                self.bridge.end(abort=True)
        process_exit.open_worlds.pop(self, None)
        if self.error is not None:
            return
        self.error = ClosedError(why)
        enrolment, self.enrolment = self.enrolment, None
        if enrolment:  # This comes first, so that no shrink waits for a rank that is closing.
            enrolment.close()
        if isinstance(crash, SystemExit) and not crash.code:
            crash = None
        if self.bridge is None or self.bridge.default:  # An adopted group outlives the world.
            for subscriber in self.subscribers:
                subscriber.closing(crash)
        self._tear_down(crash, abort=abort or bool(crash) or self._has_failed(), at_exit=at_exit)

    def _has_failed(self) -> bool:
        client = self.diagnoser.client
        lost_store = client and client.error and not client.host_finished
        return any([lost_store, self.diagnoser.failure, *(g.failed for g in self.groups.all())])

    def _tear_down(self, crash: BaseException | None, *, abort: bool, at_exit: bool) -> None:
        """At exit the code is unknown, so no wait may be long: the rank may have failed."""
        seconds = self.choice.timeout.total_seconds()
        if at_exit:
            seconds = min(seconds, TIMEOUTS.close_at_exit)
        self.diagnoser.depart(crash, aborted=abort)
        self.groups.stop_monitoring()
        with contextlib.ExitStack() as cleanup:
            ending = teardown.Teardown(self.groups.all(), self.bridge, at_exit=at_exit)
            cleanup.enter_context(ending)
            if self.diagnoser.client:
                cleanup.callback(self.diagnoser.client.close)
            is_orderly = False
            try:
                is_orderly = not abort and ending.shut_down(Deadline(seconds))
            finally:
                if not is_orderly:
                    ending.abort(self.error)
            timeout = seconds if is_orderly and not at_exit else TIMEOUTS.store_linger
            store_host.leave(self.diagnoser, self.size, timeout, ending.wake_peers)
