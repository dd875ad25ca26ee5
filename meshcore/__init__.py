"""Device meshes for PyTorch, and the communicators under them.

Names are imported on first use, so that `import meshcore` loads neither torch nor a plugin.
"""

import importlib
from typing import TYPE_CHECKING

from meshcore.errors import (
    BackendUnavailableError,
    ClosedError,
    CommError,
    CommTimeoutError,
    DeviceError,
    LaunchError,
    MeshcoreError,
    MeshError,
    MismatchError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from meshcore._comm.channel import Work
    from meshcore._comm.communicator import Communicator
    from meshcore._launch.detect import detect_launch
    from meshcore._launch.launcher import Launch, Launcher
    from meshcore._layout import Layout
    from meshcore._mesh.mesh import DeviceMesh, init_device_mesh
    from meshcore._plugins.catalog import BackendInfo, get_backend, list_backends
    from meshcore._plugins.hooks import hookimpl
    from meshcore._plugins.registry import register_plugin
    from meshcore._world.default import init, shutdown
    from meshcore._world.torch_names import register_with_torch
    from meshcore._world.world import World
    from meshcore.backend import (
        CONTRACT_VERSION,
        Backend,
        GroupSpec,
        NativeBackend,
        Options,
        Transport,
    )

__version__ = "0.1.0+src"

_HOMES = {
    "_comm.channel": ("Work",),
    "_comm.communicator": ("Communicator",),
    "_launch.detect": ("detect_launch",),
    "_launch.launcher": ("Launch", "Launcher"),
    "_layout": ("Layout",),
    "_mesh.mesh": ("DeviceMesh", "init_device_mesh"),
    "_plugins.catalog": ("BackendInfo", "get_backend", "list_backends"),
    "_plugins.hooks": ("hookimpl",),
    "_plugins.registry": ("register_plugin",),
    "_world.default": ("init", "shutdown"),
    "_world.torch_names": ("register_with_torch",),
    "_world.world": ("World",),
    "backend": (
        "CONTRACT_VERSION",
        "Backend",
        "GroupSpec",
        "NativeBackend",
        "Options",
        "Transport",
    ),
}

__all__ = [
    "CONTRACT_VERSION",
    "Backend",
    "BackendInfo",
    "BackendUnavailableError",
    "ClosedError",
    "CommError",
    "CommTimeoutError",
    "Communicator",
    "DeviceError",
    "DeviceMesh",
    "GroupSpec",
    "Launch",
    "LaunchError",
    "Launcher",
    "Layout",
    "MeshError",
    "MeshcoreError",
    "MismatchError",
    "NativeBackend",
    "Options",
    "Transport",
    "UnsupportedError",
    "Work",
    "World",
    "detect_launch",
    "get_backend",
    "hookimpl",
    "init",
    "init_device_mesh",
    "list_backends",
    "register_plugin",
    "register_with_torch",
    "shutdown",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "testing":
            return importlib.import_module("meshcore.testing")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"meshcore.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'meshcore' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
