"""Connections of a `CompositeBackend`, and how the backends of its parts are chosen."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from meshcore._comm.aborting import abort_together
from meshcore._comm.connections.base import Connection
from meshcore._plugins import catalog
from meshcore._plugins.choice import Choice
from meshcore._torch import stores
from meshcore._transports.blocking import TransportConnection
from meshcore._transports.parts import Part, make_part, own_timeout
from meshcore._util.formatting import format_list, format_ranks
from meshcore.backend import Backend, CompositeBackend, GroupSpec, Options, Transport
from meshcore.errors import BackendUnavailableError, DeviceError

_Connect = Callable[[Backend, GroupSpec], Connection]


class CompositeConnection(TransportConnection):
    def __init__(
        self, backend: Backend, spec: GroupSpec, transport: Transport, parts: list[Part]
    ) -> None:
        super().__init__(backend, spec, transport)
        self._parts = parts

    def backends(self) -> list[Backend]:
        return [self.backend, *(part.group.backend for part in self._parts)]

    def shutdown(self) -> None:
        super().shutdown()
        for part in self._parts:
            part.close()

    def abort(self) -> None:
        super().abort()
        abort_together([part.abort for part in self._parts])

    def close(self) -> None:
        super().close()
        for part in self._parts:
            part.release()


def connect_composite(backend: CompositeBackend, spec: GroupSpec, connect: _Connect) -> Connection:
    parts: list[Part] = []
    with contextlib.ExitStack() as on_failure:

        def connect_part(
            name: str, members: Sequence[int], device: torch.device, backend: Any = None
        ) -> Transport:
            choice = Choice(None, Options(timeout=spec.timeout)).overridden(backend)
            part = make_part(connect(*_choose(_part_spec(spec, name, members, device), choice)))
            on_failure.callback(part.release)
            parts.append(part)
            return part

        connection = CompositeConnection(backend, spec, backend.compose(spec, connect_part), parts)
        on_failure.pop_all()
    return connection


def _part_spec(
    whole: GroupSpec, name: str, members: Sequence[int], device: torch.device
) -> GroupSpec:
    spec = replace(
        whole,
        ranks=tuple(whole.ranks[member] for member in members),
        rank=list(members).index(whole.rank),
        device=device,
        store=stores.prefixed(f"parts/{name}", whole.store),
        name=f"{whole.name}_{name}",
        description=f"{whole.description}_{name}",
    )
    one_host = whole.one_host or spec.agree("hosts", spec.host, lambda hosts: len(set(hosts)) == 1)
    return replace(spec, one_host=one_host)


def _choose(part: GroupSpec, choice: Choice) -> tuple[Backend, GroupSpec]:
    """The best backend that all members have, and to which none objects."""
    try:
        found, problem = catalog.candidates(choice.name, part.device.type), ""
    except BackendUnavailableError as error:
        found, problem = [], f"On rank {part.ranks[part.rank]}: {error}"
    own = {backend.name: backend for backend in found if not isinstance(backend, CompositeBackend)}
    names, problem = part.agree("backends", [list(own), problem], _common_backends)
    reasons = [problem] if problem else []
    for name in names:
        backend, timeout = own[name], own_timeout(own[name], part.timeout)
        spec = replace(
            part,
            options=choice.timed(timeout).options_for(backend),
            timeout=timeout,
            store=stores.prefixed(name, part.store),
            automatic=choice.name is None,
        )
        _check_no_sharing(backend, spec)
        objection = spec.agree("objection", backend.unsuitable_reason(spec) or "", max)
        if not objection:
            return backend, spec
        reasons.append(f"  {name!r} does not suit it: {objection.rstrip('.')}.")
    headline = (
        f"No backend serves {part.description} ({format_ranks(part.ranks)}) "
        f"on {part.device.type!r}. Its members all have: {format_list(names) or 'none'}."
    )
    raise BackendUnavailableError("\n".join([headline, *reasons]))


def _common_backends(offers: list[Any]) -> tuple[list[str], str]:
    common = [name for name in offers[0][0] if all(name in names for names, _ in offers)]
    return common, next((problem for _, problem in offers if problem), "")


def _check_no_sharing(backend: Backend, spec: GroupSpec) -> None:
    device = spec.device
    if device.index is None or backend.shares_devices:
        return
    own = f"{spec.host}/{backend.device_ids(device.type)[device.index]}"
    if sharing := spec.agree("devices", own, partial(_ranks_that_share, spec.ranks)):
        raise DeviceError(
            f"The backend {backend.name!r} needs one {device.type} device for each rank, but "
            f"{format_ranks(sharing)} share theirs. Start at most as many ranks on a host as it "
            "has devices, and either let meshcore choose the devices or give each rank its own.",
            ranks=sharing,
        )


def _ranks_that_share(ranks: Sequence[int], devices: list[str]) -> list[int]:
    users = Counter(devices)
    return [rank for rank, device in zip(ranks, devices, strict=True) if users[device] > 1]
