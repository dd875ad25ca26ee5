"""Which device a rank uses."""

from dataclasses import dataclass
from functools import partial

import torch

from meshcore._plugins import catalog
from meshcore._store.agreement import Agreement
from meshcore._store.proposals import Proposal
from meshcore._util.formatting import format_error, format_quoted, format_ranks
from meshcore.backend import Backend, GroupSpec
from meshcore.errors import DeviceError, MeshError

CPU = torch.device("cpu")


def as_device(device: object, name: str = "device") -> torch.device | None:
    """Read a device or a device type. "auto" gives None."""
    text = str(device).strip().lower() if isinstance(device, str | torch.device) else ""
    if text == "auto":
        return None
    try:
        found = torch.device(text)
    except RuntimeError:
        catalog.installed_backends()  # A plugin may bring its own device type.
        try:
            found = torch.device(text)
        except RuntimeError:
            raise MeshError(f"{name} must be one of {_choices()}, got {device!r}.") from None
    return CPU if found.type == "cpu" else found


def as_device_type(device_type: object) -> str | None:
    device = as_device(device_type, "device_type")
    if ":" in str(device_type):
        raise MeshError(
            f"device_type must be one of {_choices()}, with no index, got {device_type!r}. "
            f"To choose this rank's device, call meshcore.init(device={str(device_type)!r}) first."
        )
    return None if device is None else device.type


def _choices() -> str:
    return format_quoted(["auto", *catalog.known_device_types()])


def automatic_type() -> str:
    """The type of the accelerator, if it can have collectives, even when its plugin is missing."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and accelerator.type != "mps":
        return accelerator.type
    for backend in catalog.installed_backends():
        for device_type in catalog.automatic_types(backend):
            if device_type != "cpu" and has_devices(backend, device_type):
                return device_type
    return "cpu"


def has_devices(backend: Backend, device_type: str) -> bool:
    """A vendor's plugin may be installed on a host that has none."""
    try:
        usable = backend in catalog.usable_backends(device_type)
        return usable and bool(backend.device_ids(device_type))
    except (RuntimeError, AssertionError):  # torch asserts that it has the device.
        return False


def _device_backend(device_type: str, rank: int) -> tuple[Backend, int]:
    """The backend that lists and binds devices of this type, and how many it sees."""
    for backend in catalog.usable_backends(device_type):
        try:
            if "meta" not in backend.device_types and (ids := backend.device_ids(device_type)):
                return backend, len(ids)
        except (RuntimeError, AssertionError) as error:  # torch asserts that it has the device.
            if device_type in catalog.automatic_types(backend):
                raise DeviceError(
                    f"rank {rank} cannot list its {device_type} devices ({format_error(error)}). "
                    "Check the driver.",
                    ranks=[rank],
                ) from error
    raise catalog.none_usable(device_type, "this world")


def choose_and_bind(wanted: torch.device, rank: int, local_rank: int) -> torch.device:
    """Use the device that the user chose. Otherwise a host's devices go to its ranks in order."""
    backend, count = _device_backend(wanted.type, rank)
    index = wanted.index
    if index is None:
        # Device 0 may not be the user's choice: any import that starts the runtime selects it.
        # With too few devices, ranks share them, and `check_no_sharing` may then name them.
        index = backend.current_device(wanted.type) or local_rank % count
    device = torch.device(wanted.type, index)
    if index >= count:
        raise DeviceError(
            f"rank {rank} asked for {device}, but it sees {count} {wanted.type} device(s). "
            f"Pass an index below {count}, or only the type.",
            ranks=[rank],
        )
    try:
        backend.bind_device(device)
    except RuntimeError as error:
        raise DeviceError(
            f"rank {rank} cannot use {device} ({format_error(error)}).", ranks=[rank]
        ) from error
    return device


@dataclass(frozen=True)
class _DeviceInUse:
    id: str
    name: str


def check_no_sharing(agreement: Agreement, step: str, backend: Backend, spec: GroupSpec) -> None:
    """Collective over the group, unless its backend lets ranks share a device."""
    device = spec.device
    if device.index is not None and not backend.shares_devices:
        own = _DeviceInUse(str(backend.device_ids(device.type)[device.index]), str(device))
        agreement.round(
            step, own, partial(_find_sharing, backend.name, device.type), among=spec.ranks
        )


def _find_sharing(backend: str, kind: str, proposals: list[Proposal[_DeviceInUse]]) -> _DeviceInUse:
    users: dict[tuple[str, str], list[Proposal[_DeviceInUse]]] = {}
    for proposal in proposals:  # A vendor's ids need only differ within a host.
        users.setdefault((proposal.process.host, proposal.offer.id), []).append(proposal)
    if not (shared := [found for found in users.values() if len(found) > 1]):
        return proposals[0].offer
    lines = [f"The backend {backend!r} needs one {kind} device for each rank."]
    for found in shared[:8]:
        who, first = format_ranks(user.process.rank for user in found), found[0]
        lines.append(
            f"  {who} on {first.process.host} use {first.offer.name} (id {first.offer.id})"
        )
    lines.append(
        f"Start at most as many ranks on a host as it has {kind} devices, and either let meshcore "
        "choose the devices or give each rank its own."
    )
    raise DeviceError("\n".join(lines), ranks=[u.process.rank for found in shared for u in found])
