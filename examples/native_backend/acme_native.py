"""A meshcore plugin around a c10d backend. Gloo on loopback plays the vendor's backend."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import meshcore


class AcmeBackend(meshcore.NativeBackend):
    name = "acme"
    device_types = ("cpu",)

    def unsuitable_reason(self, spec: meshcore.GroupSpec) -> str | None:
        return None if spec.one_host else "it does not reach other hosts"

    def connect(self, spec: meshcore.GroupSpec) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = spec.timeout
        return gloo(spec.store, spec.rank, spec.size, options)

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        """Declare what the library gets right. meshcore derives the rest."""
        return dtype in (torch.uint8, torch.float32) and op in (None, "sum", "min", "max")

    def abort(self, native: Any) -> None:
        """Make the pending calls fail. In Gloo, a receive that times out does that."""
        for peer in set(range(native.size())) - {native.rank()}:
            with contextlib.suppress(RuntimeError):
                native.recv([torch.empty(1)], peer, 999).wait(timedelta(milliseconds=1))


@meshcore.hookimpl
def meshcore_backends() -> list[meshcore.Backend]:
    return [AcmeBackend()]
