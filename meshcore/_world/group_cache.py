"""`GroupCache`: chooses a group's backend, connects it, and gives equal requests the same one."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from meshcore._comm.builtin_backends import UnusedBackend
from meshcore._comm.connections.base import Connection
from meshcore._comm.group import Group
from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._plugins import catalog
from meshcore._plugins.choice import Choice, describe_options, start_backend
from meshcore._store.agreement import Agreement
from meshcore._store.identity import digest, format_ranks_with_hosts
from meshcore._store.proposals import Proposal
from meshcore._torch import stores
from meshcore._util.formatting import format_list, format_ranks
from meshcore._world import devices
from meshcore._world.connect import connect, start_monitoring, stop_monitoring
from meshcore.backend import Backend, GroupSpec, NativeBackend, Options
from meshcore.errors import BackendUnavailableError, CommError


class _Key(NamedTuple):
    members: tuple[int, ...]
    device_type: str
    backend: str | None
    options: Options
    cpu_side: NativeBackend | None


@dataclass(frozen=True)
class Request:
    members: tuple[int, ...]
    device: torch.device
    choice: Choice
    #: For messages, such as "dimension 'dp'".
    label: str
    #: For profiles, such as "mesh_dp".
    description: str
    #: Whether an automatic choice puts c10d backends first.
    prefer_native: bool = False
    #: A new group's name in torch's tables. With None, one is generated.
    name: str | None = None
    #: What `mixture_of` gives for the members' device types.
    mixture: str = ""

    @property
    def device_type(self) -> str:
        """What the backend must serve. A fake dimension joins no devices."""
        return catalog.MIXED if self.mixture and not self.choice.real else self.device.type


def mixture_of(device_types: Sequence[str]) -> str:
    """A digest of the members' device types, or "" if they all have the same."""
    return digest(tuple(device_types)) if len(set(device_types)) > 1 else ""


@dataclass(frozen=True)
class Stale:
    """The ids of groups that new meshes must not get. Members may differ in what they know."""

    failed: set[str] = field(default_factory=set)
    destroyed: set[str] = field(default_factory=set)
    retimed: set[str] = field(default_factory=set)
    #: Those whose timeout a live mesh has changed. The others can have their first timeout back.
    held: set[str] = field(default_factory=set)
    #: Whether any group may have to be connected.
    opens: bool = False

    @staticmethod
    def union(proposals: list[Proposal["Stale"]]) -> "Stale":
        offers = [proposal.offer for proposal in proposals]
        return Stale(
            {group_id for offer in offers for group_id in offer.failed},
            {group_id for offer in offers for group_id in offer.destroyed},
            {group_id for offer in offers for group_id in offer.retimed},
            {group_id for offer in offers for group_id in offer.held},
            any(offer.opens for offer in offers),
        )


class GroupCache:
    def __init__(self, diagnoser: Diagnoser, *, simulated: bool, checked: bool) -> None:
        self.checked = checked
        self.one_host = True
        self._diagnoser = diagnoser
        self._simulated = simulated
        self._all: list[Group] = []
        self._shared: dict[_Key, Group] = {}
        self._retimed: list[Group] = []
        self._held: set[str] = set()
        self._chosen: dict[tuple[tuple[int, ...], str, bool], Backend] = {}
        self._times_made: Counter[_Key] = Counter()
        self._private_store = stores.private_store()

    def all(self) -> list[Group]:
        """In an order that all ranks share."""
        return sorted(self._all, key=lambda group: group.id)

    def add(self, connection: Connection, group_id: str, label: str, key: Any = None) -> Group:
        group = Group(connection, group_id, label, self._diagnoser, key=key, checked=self.checked)
        self._all.append(group)
        start_monitoring(group)
        return group

    def remove(self, groups: Iterable[Group]) -> list[Group]:
        """The caller must close them."""
        if gone := list(groups):
            stop_monitoring(gone)
            self._all = [group for group in self._all if group not in gone]
            self._shared = {key: g for key, g in self._shared.items() if g not in gone}
        return gone

    def stop_monitoring(self) -> None:
        stop_monitoring(self._all)

    def stale(self, members: Sequence[int], *, opens: bool) -> Stale:
        """Only groups inside `members` count, since a group's members must all drop it together."""

        def inside(groups: Iterable[Group]) -> set[str]:
            return {group.id for group in groups if set(group.ranks).issubset(members)}

        return Stale(
            inside(group for group in self._all if group.failed),
            inside(group for group in self._all if group.stopped),
            inside(
                g
                for g in self._shared.values()
                if g.connection.timeout != g.connection.spec.timeout
            ),
            inside(group for group in self._all if group.retimed_by),
            opens,
        )

    def retire(self, stale: Stale) -> list[Group]:
        """Stop handing out the groups that are `stale` on any member. Returns the ended ones."""
        ended, self._held = stale.failed | stale.destroyed, stale.held
        retimed = [group for group in self._shared.values() if group.id in stale.retimed]
        self._retimed = [group for group in self._retimed + retimed if group.id not in ended]
        ids = ended | stale.retimed
        self._shared = {key: group for key, group in self._shared.items() if group.id not in ids}
        for group in self._all:
            if group.id in stale.failed:
                cause = f"The group of {group.label} has failed. Use a mesh that was made since."
                group.mark_failed(CommError(cause))
        return [g for g in self._all if g.id in stale.failed or (g.id in ended and g.stopped)]

    def candidates(self, choice: Choice, device_type: str) -> list[Backend]:
        """The backends that may serve `choice`, best first."""
        if self._simulated:
            return [catalog.get_backend("fake")]
        if choice.real:
            return [UnusedBackend(device_type)]
        return catalog.candidates(choice.name, device_type)

    def claims(self, choice: Choice, device_type: str, of: str) -> dict[str, str]:
        """What ranks must agree on before they use `choice`."""
        try:
            names = format_list(backend.name for backend in self.candidates(choice, device_type))
            backend = names if choice.name else f"automatic, from {names}"
            if not self._simulated and catalog.cpu_side(choice.name, device_type):
                backend += ", with gloo for the CPU"
        except BackendUnavailableError:
            backend = catalog.why_no_candidates(choice.name, device_type)
        return {f"backend of {of}": backend, f"options of {of}": describe_options(choice.options)}

    def find(self, request: Request) -> Group | None:
        """An open group that serves `request`. This does not communicate."""
        if group := self._serving(request):
            group.add_label(request.label)
        return group

    def has(self, request: Request) -> bool:
        """Whether `find` would succeed. An unusable backend is left for the agreement to report."""
        with contextlib.suppress(BackendUnavailableError):
            return self._serving(request) is not None
        return False

    def spanning(self, backend: Backend, size: int) -> Group | None:
        """A healthy group of `backend` over all `size` ranks in order. Each finds the same one."""
        everyone = tuple(range(size))
        found = (g for g in self._shared.values() if g.backend is backend and not g.error)
        return next((group for group in found if group.ranks == everyone), None)

    def open(
        self, agreement: Agreement, step: str, request: Request, split_from: Any = None
    ) -> Group:
        """Find or connect a group. All its members call this in the same step of `agreement`."""
        if group := self.find(request):
            return group
        candidates = self.candidates(request.choice, request.device_type)
        if request.prefer_native:
            candidates.sort(key=lambda backend: not isinstance(backend, NativeBackend))
        one_host = self.one_host or agreement.round(
            f"{step}/hosts", True, _on_one_host, among=request.members
        )
        group_id = f"{agreement.key}/{step}/{digest(request.members)}"
        objections = []
        for backend in candidates:
            spec = self._spec(request, backend, f"{group_id}/{backend.name}", one_host, split_from)
            if objection := self._objection(agreement, f"{step}/{backend.name}", backend, spec):
                objections.append(f"  {backend.name!r} does not suit it: {objection}.")
                continue
            if request.choice.name is None:
                self._chosen[self._choice_key(request)] = backend
            return self.find(request) or self._connect(agreement, request, backend, spec, group_id)
        if request.choice.name is None:
            raise catalog.none_usable(request.device_type, request.label, objections)
        lines = [f"The backend cannot serve {request.label}.", *objections, "Choose another."]
        raise BackendUnavailableError("\n".join(lines))

    def _serving(self, request: Request) -> Group | None:
        if request.choice.name is None and not self._simulated:
            backend = self._chosen.get(self._choice_key(request))
        else:
            backend = self.candidates(request.choice, request.device_type)[0]
        group = backend and self._shared.get(self._key(request, backend))
        return group if group and not group.error else None

    def _objection(self, agreement: Agreement, step: str, backend: Backend, spec: GroupSpec) -> str:
        """Return any member's objection to `backend`. Raises if members share a device."""
        if not self._simulated:
            devices.check_no_sharing(agreement, f"{step}/devices", backend, spec)
        if type(backend).unsuitable_reason is Backend.unsuitable_reason:
            return ""
        what = f"asking {backend.name!r} about {spec.description}"
        own = agreement.perform(what, spec.ranks, lambda: backend.unsuitable_reason(spec), id)
        return agreement.round(f"{step}/suits", str(own or ""), _first_objection, among=spec.ranks)

    def _connect(
        self,
        agreement: Agreement,
        request: Request,
        backend: Backend,
        spec: GroupSpec,
        group_id: str,
    ) -> Group:
        key = self._key(request, backend)
        # A split needs every rank of the world, so no rank may reuse a group in its place.
        for group in self._retimed if spec.split_from is None else ():
            if group.key == key and group.id not in self._held:
                group.set_timeout(spec.timeout)
                self._retimed.remove(group)
                self._shared[key] = group
                group.add_label(request.label)
                return group
        start_backend(backend, request.choice, request.device.type)
        connection = agreement.perform(
            f"connecting {request.label} ({format_ranks(spec.ranks)}) on {backend.name!r}",
            request.members,
            lambda: connect(backend, spec, key.cpu_side),
            lambda unwanted: Group(unwanted, group_id, request.label).close(),
        )
        group = self.add(connection, group_id, request.label, key)
        self._times_made[key] += 1
        if request.choice.options.share:
            self._shared[key] = group
        agreement.rollback.callback(self._times_made.subtract, [key])
        agreement.rollback.callback(self.remove, [group])
        return group

    @staticmethod
    def _choice_key(request: Request) -> tuple[tuple[int, ...], str, bool]:
        return request.members, request.mixture or request.device.type, request.prefer_native

    def _key(self, request: Request, backend: Backend) -> _Key:
        # A simulated world keeps the name asked for, so that it counts groups as a real one would.
        name = request.choice.name if self._simulated else backend.name
        kind, options = request.device.type, request.choice.options_for(backend)
        cpu_side = None if self._simulated else catalog.cpu_side(request.choice.name, kind)
        return _Key(request.members, request.mixture or kind, name, options, cpu_side)

    def _spec(
        self, request: Request, backend: Backend, prefix: str, one_host: bool, split_from: Any
    ) -> GroupSpec:
        key, client = self._key(request, backend), self._diagnoser.client
        # The name must be the same in every run, since torch's compile cache stores it.
        name = digest((*key[:3], describe_options(key.options), self._times_made[key]))
        if key.cpu_side:
            name += "_cpu"
        return GroupSpec(
            ranks=request.members,
            rank=request.members.index(self._diagnoser.process.rank),
            device=torch.device(request.device.type) if self._simulated else request.device,
            options=key.options,
            timeout=request.choice.timeout,
            store=stores.prefixed(
                prefix, client.for_waiting().native if client else self._private_store
            ),
            name=request.name or f"meshcore_{name}",
            description=request.description,
            one_host=one_host,
            split_from=split_from,
            host=self._diagnoser.process.host_id,
            automatic=request.choice.name is None and not request.mixture,
            master_addr=client.address[0] if client and client.address else None,
        )


def _on_one_host(proposals: list[Proposal[bool]]) -> bool:
    return len({proposal.process.host_id for proposal in proposals}) == 1


def _first_objection(proposals: list[Proposal[str]]) -> str:
    objectors = [proposal.process for proposal in proposals if proposal.offer]
    reason = next((proposal.offer for proposal in proposals if proposal.offer), "").rstrip(".")
    return (
        reason
        if len(objectors) in (0, len(proposals))
        else f"on {format_ranks_with_hosts(objectors)}, {reason}"
    )
