"""Which backends are usable here, and why the others are not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from meshcore._plugins.registry import CORE_DISTRIBUTION, Offer, registry
from meshcore._util.formatting import format_error, format_quoted
from meshcore._util.signals import reraise_from_signal_handler
from meshcore.backend import Backend, CompositeBackend, NativeBackend
from meshcore.errors import BackendUnavailableError, MeshError

# Install hints: our own plugins, and the device type that each is the usual choice for.
_OUR_PLUGINS = {"gloo": "cpu", "nccl": "cuda", "xccl": "xpu"}
_OUR_PLUGINS |= dict.fromkeys(("mpi", "shm", "two_level"), "")
#: Stands for the device type of a group whose members differ in theirs.
MIXED = "mixed devices"


@dataclass(frozen=True)
class BackendInfo:
    name: str
    available: bool
    #: Why the backend is unavailable, and how to fix that. None if it is available.
    reason: str | None
    distribution: str


def _unavailable_reason(offer: Offer) -> str | None:
    if offer.backend is None:
        return offer.problem
    try:
        return offer.backend.unavailable_reason() or None
    except Exception as error:
        reraise_from_signal_handler(error)
        return f"its availability check failed ({format_error(error)})"


def list_backends() -> list[BackendInfo]:
    """Every installed backend, sorted by name. This imports the plugins, and connects nothing."""
    infos = []
    for offer in registry().offers:
        reason = _unavailable_reason(offer)
        infos.append(BackendInfo(offer.name, reason is None, reason, offer.distribution))
    return sorted(infos, key=lambda info: (info.name, not info.available, info.distribution))


def missing_backends() -> list[BackendInfo]:
    """Our own plugins that are not installed."""
    present = {offer.name for offer in registry().offers}
    return [
        BackendInfo(name, False, _not_installed(name), _distribution_of(name))
        for name in sorted(_OUR_PLUGINS.keys() - present)
    ]


def _distribution_of(name: str) -> str:
    return f"{CORE_DISTRIBUTION}-{name}".replace("_", "-")


def _not_installed(name: str) -> str:
    extra = name.replace("_", "-")
    return (
        f"its plugin is not installed. Install {_distribution_of(name)}; "
        f'in a clone of meshcore, run: pip install ".[{extra}]"'
    )


def installed_backends() -> list[Backend]:
    """The backends that loaded, usable or not, highest priority first."""
    backends = [offer.backend for offer in registry().offers if offer.backend]
    return sorted(backends, key=lambda backend: (-backend.priority, backend.name))


def usable_backends(device_type: str) -> list[Backend]:
    """The backends that can run here on `device_type`, highest priority first."""
    return [
        backend
        for backend in installed_backends()
        if _drives(backend, device_type)
        and not _unavailable_reason(Offer(backend.name, "", backend))
    ]


def _drives(backend: Backend, device_type: str) -> bool:
    """A composite backend reaches an accelerator only through another backend."""
    if isinstance(backend, CompositeBackend):
        return device_type in ("cpu", MIXED)
    return device_type in backend.device_types


def driver_of(backend: Backend, device_type: str) -> Backend:
    """The backend that lists and binds the devices of `backend`'s groups."""
    if device_type != "cpu" and isinstance(backend, CompositeBackend):
        return candidates(None, device_type)[0]
    return backend


def is_composite(name: str | None) -> bool:
    return any(b.name == name and isinstance(b, CompositeBackend) for b in installed_backends())


def as_backend_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise MeshError(f"A backend's name must be a string such as 'gloo', got {name!r}.")
    return name.strip().lower()


def names_by_device(name: str) -> dict[str, str]:
    """Parse torch's form "cpu:gloo,cuda:nccl". A plain name gives an empty dict."""
    if ":" not in name:
        return {}
    pairs = [[word.strip() for word in pair.split(":")] for pair in name.split(",")]
    names = {pair[0]: pair[-1] for pair in pairs}
    if len(names) < len(pairs) or not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise MeshError(
            f"Name one backend for each device type, as in 'cpu:gloo,cuda:nccl', got {name!r}."
        )
    if len(names) > 1 and names.get("cpu", "gloo") != "gloo":
        raise MeshError(
            f"Beside an accelerator's backend, the CPU's must be 'gloo', got {name!r}. For "
            "another, make a mesh with the device type 'cpu'."
        )
    return names


def name_on(name: str | None, device_type: str) -> str | None:
    """The backend that `name` gives for this device type, or else `name` unchanged."""
    return name and names_by_device(name).get(device_type, name)


def cpu_side(name: str | None, device_type: str) -> NativeBackend | None:
    """The separate backend for CPU tensors in an accelerator's group, if `name` gives one."""
    names = names_by_device(name or "")
    if "cpu" not in names or names.get(device_type) == names["cpu"]:
        return None
    return cast(NativeBackend, get_backend(names["cpu"]))


def get_backend(name: str) -> Backend:
    """Return the backend called `name`. Raise `BackendUnavailableError` if it is not usable."""
    name = as_backend_name(name)
    for offer in registry().offers:
        if offer.name == name and offer.backend and not _unavailable_reason(offer):
            return offer.backend
    raise BackendUnavailableError(f"The backend {_explain_unavailable(name)}\n{_describe_usable()}")


def startable_backend(name: str) -> Backend:
    """Like `get_backend`, but also accepts a backend that works only under its own launcher."""
    for backend in installed_backends():
        if backend.name == as_backend_name(name) and backend.launcher_command(1):
            return backend
    return get_backend(name)


def _explain_unavailable(name: str) -> str:
    offers = sorted((o for o in registry().offers if o.name == name), key=lambda o: not o.backend)
    if offers:
        reason = str(_unavailable_reason(offers[0])).rstrip(".")
        return f"{name!r} is unavailable: {reason}."
    if name in _OUR_PLUGINS:
        return f"{name!r} is unavailable: {_not_installed(name)}"
    return f"{name!r} is unknown: no installed plugin has that name."


def _describe_usable() -> str:
    usable = (info.name for info in list_backends() if info.available and info.name != "fake")
    return f"Usable here: {format_quoted(usable)}."


def candidates(name: str | None, device_type: str) -> list[Backend]:
    """The backends that may serve a group, best first. `name` is the user's choice, if any."""
    name = name_on(name, device_type)
    if name is None:
        if found := automatic_backends(device_type):
            return found
        raise none_usable(device_type, "this mesh")
    if ":" in name:
        raise BackendUnavailableError(
            f"{name!r} names no backend for {device_type!r}. Add one, or change the device type."
        )
    backend = get_backend(name)
    if "meta" in backend.device_types:
        raise BackendUnavailableError(
            f"The backend {backend.name!r} moves no data, and so serves only World.simulated, and "
            "dimensions that are never used, through backend_override."
        )
    if device_type == MIXED and not isinstance(backend, CompositeBackend):
        raise BackendUnavailableError(
            f"The backend {backend.name!r} cannot serve a group whose members differ in their "
            "device type. Name 'two_level' for that dimension, or reorder the ranks."
        )
    if device_type not in (*backend.device_types, MIXED):
        raise BackendUnavailableError(
            f"The backend {backend.name!r} serves {format_quoted(backend.device_types)}, "
            f"not {device_type!r}. Change the device type, or leave the backend out."
        )
    return [backend]


def why_no_candidates(name: str | None, device_type: str) -> str:
    """Why `candidates` fails, in one line, for an error that lists each rank's backends."""
    name = name_on(name, device_type)
    if name is None:
        return " ".join(["none is usable.", *_reasons_by_backend(device_type)])
    usable = any(info.available for info in list_backends() if info.name == name)
    return f"{name!r}, which cannot serve {device_type!r}" if usable else _explain_unavailable(name)


def none_usable(
    device_type: str, purpose: str, objections: Sequence[str] = ()
) -> BackendUnavailableError:
    """The error for when nothing serves `device_type`, with each candidate's reason."""
    headline = f"No usable backend serves {purpose} on {device_type!r}."
    reasons = [f"  {reason}" for reason in _reasons_by_backend(device_type)]
    return BackendUnavailableError("\n".join([headline, *objections, *reasons, _describe_usable()]))


def _reasons_by_backend(device_type: str) -> Iterator[str]:
    usable = {backend.name: backend for backend in usable_backends(device_type)}
    names = {name for name, usual_type in _OUR_PLUGINS.items() if usual_type == device_type}
    names |= {
        offer.name
        for offer in registry().offers
        if offer.distribution != CORE_DISTRIBUTION
        and (offer.backend is None or _drives(offer.backend, device_type))
    }
    for name in sorted(names):
        if name not in usable:
            yield _explain_unavailable(name)
        elif device_type in usable[name].named_only_device_types:
            yield f"{name!r} serves {device_type!r} only when named: backend={name!r}."


def automatic_types(backend: Backend) -> list[str]:
    """The device types for which `backend` may be chosen automatically."""
    return [kind for kind in backend.device_types if kind not in backend.named_only_device_types]


def automatic_backends(device_type: str) -> list[Backend]:
    """The usable backends that may be chosen automatically for `device_type`, best first."""
    usable = usable_backends(device_type)
    return [backend for backend in usable if device_type not in backend.named_only_device_types]


def known_device_types() -> list[str]:
    """The device types that have an automatic backend, among installed plugins and our own."""
    types = {device_type for device_type in _OUR_PLUGINS.values() if device_type}
    for backend in installed_backends():
        types.update(automatic_types(backend))
    return sorted(types)
