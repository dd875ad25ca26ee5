"""Plugins' names in `torch.distributed`, for `init_process_group` and `new_group`."""

from functools import partial
from typing import Any

from meshcore._plugins import catalog
from meshcore._torch import tables
from meshcore.backend import Backend, CompositeBackend, NativeBackend

_registered: set[str] = set()


def register_with_torch() -> None:
    """Make every plugin's name valid in `dist.init_process_group` and `dist.new_group`.

    A name of torch's own is never taken: a transport called "mpi" becomes "meshcore_mpi".
    Repeating the call is harmless, and it does not communicate.
    """
    for backend in catalog.installed_backends():
        name_in_torch(backend)


def name_in_torch(backend: Backend) -> str:
    """A name under which torch can make more groups of this backend."""
    name = backend.name
    if name not in _registered and tables.knows_backend(name):
        if isinstance(backend, NativeBackend):
            return name
        name = f"meshcore_{name}"
    if name not in _registered:
        if isinstance(backend, CompositeBackend):  # torch gives a device type to the first name.
            for device_type in backend.named_only_device_types:
                for driver in catalog.automatic_backends(device_type):
                    name_in_torch(driver)
        tables.add_backend(name, backend.device_types, partial(_create, backend.name))
        _registered.add(name)
    return name


def _create(name: str, request: Any, options: object) -> Any:
    from meshcore._world.torch_created import create_backend

    return create_backend(name, request, options)
