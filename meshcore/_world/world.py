"""`World`: the store, the device and every group of one job."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, ClassVar

import torch

from meshcore._comm.communicator import Communicator
from meshcore._launch.detect import local_rank_of
from meshcore._plugins import catalog
from meshcore._plugins.choice import BackendArgument, Choice
from meshcore._settings import Timeout, checks_collectives, timeout_or_default
from meshcore._shapes import MOST_RANKS, as_integer
from meshcore._torch import stores, tables, torch_mesh
from meshcore._torch.compat import c10d
from meshcore._world import devices, teardown
from meshcore._world.group import Group
from meshcore._world.groups import Groups, Request
from meshcore._world.installation import Installation
from meshcore._world.join import Seat, Terms
from meshcore._world.line import Line
from meshcore._world.meeting import Meeting
from meshcore._world.peers import Peers
from meshcore._world.rendezvous import join_store
from meshcore._world.verdicts import Entry
from meshcore._world.vigil import Vigil
from meshcore.backend import NativeBackend, Options
from meshcore.errors import ClosedError, MeshError


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a world comes from."""

    rank: int
    size: int
    #: Finds the other ranks. None if there are none to find.
    join: Callable[[Terms, Vigil], tuple[Line, Seat]] | None = None
    job_id: str | None = None
    placement: str = "rank"
    simulated: bool = False


def job_id_from_user() -> str | None:
    return os.environ.get("MESHCORE_JOB_ID", "").strip() or None


class World:
    """Owns the store, the device and every group. Meshes are cheap views of it.

    Making one is collective over its `size` ranks, which must share `store`. It is independent of
    torch's global state and of other worlds until `install()`. Use it from one thread.
    """

    __module__ = "meshcore"

    #: The world of meshes that are given none.
    _default: ClassVar["World | None"] = None

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        *,
        device: str | torch.device = "auto",
        timeout: Timeout | None = None,
    ) -> None:
        rank, size = _as_place(rank, size)
        if (size > 1 or store is not None) and not stores.is_store(store):
            raise MeshError(f"store must be a torch.distributed.Store, got {store!r}.")
        join = partial(join_store, Line(store)) if size > 1 else None
        self._begin(
            Origin(rank=rank, size=size, join=join, job_id=job_id_from_user()), device, timeout
        )
        self._join()

    @classmethod
    def simulated(cls, size: int, rank: int = 0) -> "World":
        """A world with no peers and no traffic, for planning and dry runs at any size."""
        rank, size = _as_place(rank, size)
        return cls._from(Origin(rank=rank, size=size, simulated=True), "cpu", None)

    @classmethod
    def _from(
        cls,
        origin: Origin,
        device: object,
        timeout: Timeout | None,
        backend: BackendArgument = None,
    ) -> "World":
        """A world that has not met the other ranks yet. Its first collective call does that."""
        world = object.__new__(cls)
        world._begin(origin, device, timeout, backend)
        return world

    def _begin(
        self,
        origin: Origin,
        device: object,
        timeout: Timeout | None,
        backend: BackendArgument = None,
    ) -> None:
        self._origin = origin
        self._wanted = devices.as_device(device) or torch.device(devices.automatic_type())
        self._choice = Choice(None, Options(timeout=timeout_or_default(timeout))).overridden(
            backend
        )
        self._checked = checks_collectives() and not origin.simulated
        self._devices = {"cpu": devices.CPU}
        self._peers: Peers = Peers(origin.rank, lambda: [g.channel for g in self._groups.all()])
        self._groups = Groups(self._peers, simulated=origin.simulated, checked=self._checked)
        self._installation: Installation | None = None
        self._padding = 0
        #: The mesh layer's record of what it gave to torch.
        self._exports: Any = None
        self._joined = origin.simulated
        self._closed = False

    def _join(self) -> None:
        if self._joined:
            return
        origin = self._origin
        if origin.join is not None:
            same = {"device type": self._wanted.type, "MESHCORE_CHECK": str(int(self._checked))}
            terms = Terms(origin.rank, origin.size, origin.job_id, origin.placement, same)
            line, seat = origin.join(terms, Vigil(self.timeout.total_seconds()))
            self._peers.connect(line, seat, origin.size)
        self._joined = True
        teardown.close_at_exit(self, self._close)
        if self._wanted.type != "cpu":
            try:
                with self._meet(range(self.size), "choosing devices", self.timeout, {}):
                    self._device_for(self._wanted.type)
            except BaseException as error:
                self._close(error)
                raise

    @property
    def rank(self) -> int:
        return self._peers.rank

    @property
    def size(self) -> int:
        return self._origin.size

    @property
    def device(self) -> torch.device:
        return self._devices.get(self._wanted.type, self._wanted)

    @property
    def timeout(self) -> timedelta:
        """The default for this world's meshes."""
        return self._choice.timeout

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def communicators(self) -> list[Communicator]:
        """The communicators that are open now, each once."""
        return [group.communicator for group in self._groups.all() if not group.channel.ending]

    def install(self) -> None:
        """Become torch's default group, which `get_group` and `to_torch` need. Collective.

        Meshes that are given no world then use this one.
        """
        self._require_open()
        if self._installation is not None:
            return
        c10d()
        if tables.default_group() is not None:
            raise MeshError(
                "torch already has a default process group. End it first, with "
                "meshcore.shutdown(), its world's close(), or dist.destroy_process_group()."
            )
        choice = self._choice_for_torch(self._choice, self._wanted.type)
        claims = self._groups.claims(self._choice, self._wanted.type, "the meshes")
        claims |= self._groups.claims(choice, self._wanted.type, "the world")
        with self._meet(
            range(self.size), "making torch's default group", self.timeout, claims
        ) as m:
            self._groups.candidates(self._choice, self._wanted.type)
            group = self._groups.open(m, "world", self._request_for_all(choice, self.device))
        self._take_over(group)

    def close(self, abort: bool = False) -> None:
        """End every group, then the store. All ranks call it; repeating it is harmless.

        It aborts, without waiting for operations in flight, if `abort` is set, if anything has
        failed, or if an exception is being handled.
        """
        crash = sys.exception()
        self._close(None if isinstance(crash, SystemExit) and not crash.code else crash, abort)

    def __enter__(self) -> "World":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        notes = ", simulated" * self._origin.simulated + ", closed" * self._closed
        return f"<World: rank {self.rank} of {self.size} on {self.device}{notes}>"

    def __deepcopy__(self, memo: object) -> "World":
        return self

    def __reduce__(self) -> Any:
        raise MeshError("A world holds live connections. Pickle a mesh's layout instead.")

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedError(
                "This world is closed, and so are its meshes. Make a new mesh to start again."
            )

    def _device_for(self, device_type: str) -> torch.device:
        """This rank's device of a type, which is chosen and bound on first use."""
        if self._origin.simulated:
            return torch.device(device_type)
        if device_type not in self._devices:
            wanted = self._wanted if self._wanted.type == device_type else torch.device(device_type)
            local_rank = local_rank_of(self._origin.rank, self.size)
            if local_rank is None:
                local_rank = self._peers.index_on_host
            self._devices[device_type] = devices.choose_and_bind(wanted, self.rank, local_rank)
        return self._devices[device_type]

    @contextlib.contextmanager
    def _meet(
        self,
        members: Sequence[int],
        purpose: str,
        timeout: timedelta,
        same: dict[str, str],
        *,
        only_finds: bool = False,
    ) -> Iterator[Meeting]:
        """A collective call: agree on `same`, do the body, and succeed or fail together.

        `only_finds` says that the body will find all its groups open. If every member's will,
        nothing can fail, and the last round is saved.
        """
        self._require_open()
        self._join()
        with self._peers.meet(members, purpose, timeout) as meeting:
            # A member that was never in a failed call would still take its group for sound.
            offer = {"ended": self._groups.ended(), "only_finds": only_finds}
            plan = meeting.agree("plan", {"call": purpose, **same}, offer=offer, judge=_joint_plan)
            self._groups.forget(plan["ended"])
            yield meeting
            if plan["only_finds"] and not plan["ended"]:
                return
            rows = self._padding + sum(group.key is not None for group in self._groups.all())
            most = meeting.conclude(rows, lambda entries: max(e["offer"] for e in entries))
        if len(members) == self.size:
            self._padding += most - rows
        if self._installation is not None:
            self._installation.update(self._groups.all(), self._padding)

    def _choice_for_torch(self, wanted: Choice, device_type: str) -> Choice:
        """The user's backend is torch's default too, unless it is a transport and need not be."""
        natives = [b for b in catalog.usable_backends(device_type) if isinstance(b, NativeBackend)]
        automatic = any(device_type in catalog.automatic_types(backend) for backend in natives)
        if automatic and wanted.name not in (None, *(backend.name for backend in natives)):
            return Choice(None, Options(timeout=wanted.timeout))
        return wanted

    def _request_for_all(self, choice: Choice, device: torch.device) -> Request:
        members = tuple(range(self.size))
        return Request(members, device, choice, "the world", "default_pg", prefer_native=True)

    def _take_over(self, own_default: Group | None) -> None:
        """Stand behind torch's default group: `own_default`, or else the one that exists."""
        self._installation = Installation(own_default, self.close)
        self._installation.update(self._groups.all(), self._padding)
        World._default = self
        teardown.close_at_exit(self, self._close)

    def _close(self, crash: BaseException | None, abort: bool = False) -> None:
        if self._closed:
            return
        self._closed = True
        if World._default is self:
            World._default = None
        teardown.cancel_close_at_exit(self)
        groups, installation = self._groups.all(), self._installation
        seconds = self.timeout.total_seconds()
        failed = self._peers.met_with_failure or any(group.channel.failed for group in groups)
        abort = abort or failed or crash is not None
        self._peers.announce_departure(crash, abort=abort)
        orderly = False
        try:
            orderly = not abort and teardown.close_groups(groups, installation, seconds)
        finally:
            if not orderly:
                teardown.abort_groups(groups, installation)
            # Ranks that still wait on this one would otherwise keep it here until their timeout.
            self._peers.leave(seconds if orderly else None, lambda: teardown.abort_groups(groups))
            if installation is not None:
                torch_mesh.clear_dtensor_caches()
            if self._exports is not None:
                self._exports.release()
            teardown.release_groups(groups)


def _joint_plan(entries: list[Entry]) -> dict[str, Any]:
    offers = [entry["offer"] for entry in entries]
    return {
        "ended": sorted({group_id for offer in offers for group_id in offer["ended"]}),
        "only_finds": all(offer["only_finds"] for offer in offers),
    }


def _as_place(rank: object, size: object) -> tuple[int, int]:
    rank, size = as_integer(rank, "rank"), as_integer(size, "size")
    if not 1 <= size <= MOST_RANKS:
        raise MeshError(f"size must be from 1 to 2^24 = {MOST_RANKS}, got {size}.")
    if not 0 <= rank < size:
        raise MeshError(f"rank must be from 0 to {size - 1}, got {rank}.")
    return rank, size
