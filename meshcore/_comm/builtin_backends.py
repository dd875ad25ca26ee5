"""The built-in backends, which are registered in the same way as a plugin's."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from meshcore._plugins.hooks import hookimpl
from meshcore.backend import Backend, GroupSpec, NativeBackend, Transport

if TYPE_CHECKING:
    import torch


class _NoPeers(Transport):
    """In a group of one, the derived collectives are copies, and nothing is ever sent."""

    def send(self, t: torch.Tensor, dst: int, timeout: float) -> None:
        raise ConnectionError(f"a group of one has no member {dst}")

    def recv(self, t: torch.Tensor, src: int, timeout: float) -> None:
        raise ConnectionError(f"a group of one has no member {src}")

    def close(self) -> None:
        pass


class LocalBackend(Backend):
    """Serves a group of one rank when no plugin can."""

    name = "local"
    device_types = ("cpu",)
    priority = -1000

    def unsuitable_reason(self, spec: GroupSpec) -> str | None:
        return None if spec.size == 1 else "it serves groups of one rank only"

    def connect(self, spec: GroupSpec) -> Transport:
        return _NoPeers()


class FakeBackend(NativeBackend):
    """For simulated worlds. Nothing is sent, so only the shapes of results are right."""

    name = "fake"
    device_types: tuple[str, ...] = ("cpu", "cuda", "xpu", "meta")
    named_only_device_types = device_types
    priority = -2000
    shares_devices = True
    pollable_operations = frozenset(name for name in vars(Transport) if not name.startswith("_"))

    def unavailable_reason(self) -> str | None:
        from meshcore._torch.compat import has_distributed

        return None if has_distributed() else "this torch was built without torch.distributed"

    def connect(self, spec: GroupSpec) -> Any:
        from meshcore._torch.native_group import fake_backend

        return fake_backend(spec.rank, spec.size)

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        return True

    def set_timeout(self, native: Any, timeout: timedelta) -> None:
        pass


class UnusedBackend(Backend):
    """For a "fake" dimension of a real world. A call there raises, since it cannot be right."""

    name = "fake"
    shares_devices = True

    def __init__(self, device_type: str) -> None:
        self.device_types = (device_type,)

    def connect(self, spec: GroupSpec) -> Transport:
        return _NoPeers()


@hookimpl
def meshcore_backends() -> list[Backend]:
    return [LocalBackend(), FakeBackend()]
