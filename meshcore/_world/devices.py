"""Which device a rank uses."""

import torch

from meshcore._plugins import catalog
from meshcore._wording import name_error, name_ranks, quoted
from meshcore._world.verdicts import Entry
from meshcore.backend import Backend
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
    return quoted(["auto", *catalog.known_device_types()])


def automatic_type() -> str:
    """The accelerator, if there is one that has collectives, even when its plugin is missing."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and accelerator.type != "mps":
        return accelerator.type
    for backend in catalog.installed_backends():
        for device_type in catalog.automatic_types(backend):
            if device_type != "cpu" and backend in catalog.usable_backends(device_type):
                return device_type
    return "cpu"


def device_keeper(device_type: str, rank: int) -> tuple[Backend, int]:
    """The backend that lists and binds devices of this type, and how many it sees."""
    for backend in catalog.usable_backends(device_type):
        named_only = device_type in backend.named_only_device_types
        try:
            if "meta" not in backend.device_types and (ids := backend.device_ids(device_type)):
                return backend, len(ids)
        except (RuntimeError, AssertionError) as error:  # torch asserts that it has the device.
            if not named_only:
                raise DeviceError(
                    f"rank {rank} cannot list its {device_type} devices ({name_error(error)}). "
                    "Check the driver.",
                    ranks=[rank],
                ) from error
    raise catalog.none_usable(device_type, "this world")


def choose_and_bind(wanted: torch.device, rank: int, local_rank: int) -> torch.device:
    """The user's choice stands. Otherwise a host's devices go to its ranks in order."""
    keeper, count = device_keeper(wanted.type, rank)
    index = wanted.index
    if index is None:
        # Device 0 is no sign of a choice: an import that starts the runtime makes it current.
        # With too few devices, ranks double up, and a backend that cannot share says who did.
        index = keeper.current_device(wanted.type) or local_rank % count
    device = torch.device(wanted.type, index)
    if index >= count:
        raise DeviceError(
            f"rank {rank} asked for {device}, but it sees {count} {wanted.type} device(s). "
            f"Pass an index below {count}, or only the type.",
            ranks=[rank],
        )
    try:
        keeper.bind_device(device)
    except RuntimeError as error:
        raise DeviceError(
            f"rank {rank} cannot use {device} ({name_error(error)}).", ranks=[rank]
        ) from error
    return device


def identify(backend: Backend, device: torch.device) -> list[str] | None:
    """What `refuse_sharing` compares, or None if the backend does not mind."""
    if device.index is None or backend.shares_devices:
        return None
    return [backend.device_ids(device.type)[device.index], str(device)]


def refuse_sharing(entries: list[Entry], backend_name: str) -> None:
    users: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        if entry["offer"] is not None:
            # A vendor's ids need only differ within a host.
            users.setdefault((entry["host"], entry["offer"][0]), []).append(entry)
    shared = {key: found for key, found in users.items() if len(found) > 1}
    if not shared:
        return
    rows = [
        f"  {name_ranks(entry['rank'] for entry in found)} on {host} use "
        f"{found[0]['offer'][1]} (id {device_id})"
        for (host, device_id), found in list(shared.items())[:8]
    ]
    device_type = entries[0]["offer"][1].partition(":")[0]
    raise DeviceError(
        "\n".join(
            [
                f"The backend {backend_name!r} needs one {device_type} device for each rank.",
                *rows,
                f"Start at most as many ranks on a host as it has {device_type} devices, and "
                "either let meshcore choose the devices or give each rank its own.",
            ]
        ),
        ranks=[entry["rank"] for found in shared.values() for entry in found],
    )
