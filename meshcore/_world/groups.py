"""`Groups`: chooses each group's backend, connects it, and hands equal requests the same one."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from meshcore._comm.connection import Connection
from meshcore._comm.ledger import Ledger
from meshcore._comm.native import StreamConnection
from meshcore._plugins import catalog
from meshcore._plugins.choice import Choice, describe_options
from meshcore._wording import listed
from meshcore._world import devices
from meshcore._world.group import Group, connect
from meshcore._world.identity import digest
from meshcore._world.meeting import Meeting
from meshcore._world.peers import Peers
from meshcore._world.verdicts import Entry, name_with_hosts
from meshcore.backend import Backend, GroupSpec, NativeBackend
from meshcore.errors import BackendUnavailableError

_Key = tuple[tuple[int, ...], str, str | None, Any]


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


class Groups:
    def __init__(self, peers: Peers, *, simulated: bool, checked: bool) -> None:
        self._peers = peers
        self._simulated = simulated
        self._checked = checked
        self._all: list[Group] = []
        self._shared: dict[_Key, Group] = {}
        self._chosen: dict[tuple[tuple[int, ...], str, bool], Backend] = {}
        self._times_made: Counter[_Key] = Counter()

    def all(self) -> list[Group]:
        """Every group so far, in an order that all ranks share."""
        return sorted(self._all, key=lambda group: group.channel.ledger.id)

    def add(self, connection: Connection, ledger: Ledger, key: _Key | None = None) -> Group:
        group = Group(connection, ledger, self._peers, key=key, checked=self._checked)
        self._all.append(group)
        if isinstance(connection, StreamConnection):
            self._peers.watch_streams()
        return group

    def ended(self) -> list[str]:
        """The ids of shared groups that are of no more use here, which others may not know."""
        return [group.channel.ledger.id for group in self._shared.values() if group.channel.ending]

    def forget(self, ids: Iterable[str]) -> None:
        if ids := set(ids):
            self._shared = {k: g for k, g in self._shared.items() if g.channel.ledger.id not in ids}

    def candidates(self, choice: Choice, device_type: str) -> list[Backend]:
        """The backends that may serve `choice`, best first."""
        if self._simulated:
            return [catalog.get_backend("fake")]
        if choice.name is None:
            if found := catalog.automatic_backends(device_type):
                return found
            raise catalog.none_usable(device_type, "this mesh")
        backend = catalog.get_backend(choice.name)
        if "meta" in backend.device_types:
            raise BackendUnavailableError(
                f"The backend {backend.name!r} moves no data, and so serves only World.simulated."
            )
        if device_type not in backend.device_types:
            raise BackendUnavailableError(
                f"The backend {backend.name!r} serves {listed(map(repr, backend.device_types))}, "
                f"not {device_type!r}. Change the device type, or leave the backend out."
            )
        return [backend]

    def claims(self, choice: Choice, device_type: str, of: str) -> dict[str, str]:
        """What ranks must agree on before they use `choice`."""
        try:
            names = listed(backend.name for backend in self.candidates(choice, device_type))
            backend = names if choice.name else f"automatic, from {names}"
        except BackendUnavailableError as error:
            backend = " ".join(str(error).partition("Usable here")[0].split())
        return {f"backend of {of}": backend, f"options of {of}": describe_options(choice.options)}

    def find(self, request: Request) -> Group | None:
        """An open group that serves `request`. This does not communicate."""
        if group := self._serving(request):
            group.channel.ledger.add_label(request.label)
        return group

    def has(self, request: Request) -> bool:
        """Whether `find` would. A backend that is unusable here is for the meeting to report."""
        with contextlib.suppress(BackendUnavailableError):
            return self._serving(request) is not None
        return False

    def _serving(self, request: Request) -> Group | None:
        if request.choice.name is None and not self._simulated:
            backend = self._chosen.get(self._question(request))
        else:
            backend = self.candidates(request.choice, request.device.type)[0]
        group = backend and self._shared.get(self._key(request, backend))
        return group if group and not group.channel.ending else None

    def spanning(self, backend: Backend, size: int) -> Group | None:
        """A sound group of `backend` over all `size` ranks in order, the same one on each."""
        everyone = tuple(range(size))
        found = (g for g in self._shared.values() if g.backend is backend and not g.channel.ending)
        return next((group for group in found if group.spec.ranks == everyone), None)

    def open(self, meeting: Meeting, step: str, request: Request, split_from: Any = None) -> Group:
        """Find or connect a group. All its members call this in the same step of `meeting`."""
        if group := self.find(request):
            return group
        candidates = self.candidates(request.choice, request.device.type)
        if request.prefer_native:
            candidates.sort(key=lambda backend: not isinstance(backend, NativeBackend))
        one_host = self._peers.one_host or meeting.agree(
            f"{step}/hosts",
            among=request.members,
            judge=lambda entries: len({entry["host_id"] for entry in entries}) == 1,
        )
        group_id = f"{meeting.key}/{step}/{digest(request.members)}"
        objections = []
        for backend in candidates:
            spec = self._spec(request, backend, f"{group_id}/{backend.name}", one_host)
            spec = dataclasses.replace(spec, split_from=split_from)
            if objection := self._vet(meeting, f"{step}/{backend.name}", backend, spec):
                objections.append(f"  {backend.name!r} does not suit it: {objection}.")
                continue
            if request.choice.name is None:
                self._chosen[self._question(request)] = backend
            return self.find(request) or self._connect(meeting, request, backend, spec, group_id)
        if request.choice.name is None:
            headline, *rest = str(catalog.none_usable(request.device.type, request.label)).split(
                "\n"
            )
        else:
            headline, rest = f"The backend cannot serve {request.label}.", ["Choose another."]
        raise BackendUnavailableError("\n".join([headline, *objections, *rest]))

    def _vet(self, meeting: Meeting, step: str, backend: Backend, spec: GroupSpec) -> str | None:
        """Any member's objection to `backend`. Members on one device are an error."""
        device = None if self._simulated else devices.identify(backend, spec.device)
        if device is not None:
            meeting.agree(
                f"{step}/devices",
                among=spec.ranks,
                offer=device,
                judge=lambda entries: devices.refuse_sharing(entries, backend.name),
            )
        if type(backend).unsuitable_reason is Backend.unsuitable_reason:
            return None
        what = f"asking {backend.name!r} about {spec.description}"
        own = meeting.perform(what, spec.ranks, lambda: backend.unsuitable_reason(spec), id)
        objection: str | None = meeting.agree(
            f"{step}/suits", among=spec.ranks, offer=own, judge=_first_objection
        )
        return objection

    def _connect(
        self, meeting: Meeting, request: Request, backend: Backend, spec: GroupSpec, group_id: str
    ) -> Group:
        backend.start()
        ledger = Ledger(group_id, request.members, request.label)
        connection = meeting.perform(
            f"connecting {ledger.describe()} on {backend.name!r}",
            request.members,
            lambda: connect(backend, spec),
            lambda unwanted: Group(unwanted, ledger, None).discard(),
        )
        key = self._key(request, backend)
        group = self.add(connection, ledger, key)
        self._times_made[key] += 1
        if request.choice.options.share:
            self._shared[key] = group
        meeting.rollback.callback(self._drop, group, key)
        return group

    def _drop(self, group: Group, key: _Key) -> None:
        self._all.remove(group)
        self._times_made[key] -= 1
        self.forget([group.channel.ledger.id])

    @staticmethod
    def _question(request: Request) -> tuple[tuple[int, ...], str, bool]:
        return request.members, request.device.type, request.prefer_native

    def _key(self, request: Request, backend: Backend) -> _Key:
        # A simulated world keeps the name asked for, so that it counts groups as a real one would.
        name = request.choice.name if self._simulated else backend.name
        return request.members, request.device.type, name, request.choice.options_for(backend)

    def _spec(self, request: Request, backend: Backend, prefix: str, one_host: bool) -> GroupSpec:
        key = self._key(request, backend)
        # The name has no trace of the world's lifetime: torch's compile cache keeps it across runs.
        name = digest((*key[:3], describe_options(key[3]), self._times_made[key]))
        return GroupSpec(
            ranks=request.members,
            rank=request.members.index(self._peers.rank),
            device=torch.device(request.device.type) if self._simulated else request.device,
            options=key[3],
            timeout=request.choice.timeout,
            store=self._peers.store(prefix),
            name=f"meshcore_{name}",
            description=request.description,
            one_host=one_host,
            master_addr=self._peers.master_addr,
        )


def _first_objection(entries: list[Entry]) -> str | None:
    objectors = [entry for entry in entries if entry["offer"]]
    if not objectors:
        return None
    reason = str(objectors[0]["offer"]).rstrip(".")
    return (
        reason if len(objectors) == len(entries) else f"on {name_with_hosts(objectors)}, {reason}"
    )
