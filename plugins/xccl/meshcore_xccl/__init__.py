"""meshcore's XCCL backend: torch's own `ProcessGroupXCCL`, on Intel XPUs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import meshcore

if TYPE_CHECKING:
    import torch

__all__ = ["XcclBackend", "XcclOptions"]


@dataclass(frozen=True, kw_only=True)
class XcclOptions(meshcore.Options):
    high_priority_stream: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.high_priority_stream, bool):
            raise meshcore.MeshError(
                f"high_priority_stream must be True or False, got {self.high_priority_stream!r}."
            )


def _xccl() -> Any:
    import torch.distributed as dist

    return getattr(dist, "ProcessGroupXCCL", None)


class XcclBackend(meshcore.NativeBackend):
    name = "xccl"
    device_types = ("xpu",)
    priority = 50
    options_class = XcclOptions
    stream_ordered = True
    can_abort = False

    def unavailable_reason(self) -> str | None:
        import torch

        if _xccl() is None:
            return (
                f"torch {torch.__version__} was built without XCCL. Install an XPU build of torch"
            )
        if torch.xpu.device_count() == 0:
            return (
                "no xpu device is visible. Check the driver (xpu-smi), ZE_AFFINITY_MASK, "
                "and that the job or container was given a device"
            )
        return None

    def options_from_native(self, native: Any) -> meshcore.Options | None:
        if _xccl() is None or not isinstance(native, _xccl().Options):
            return None
        # torch's object always has a timeout. If that is torch's default, the mesh's is used.
        chosen = native._timeout != _xccl().Options()._timeout
        return XcclOptions(
            timeout=native._timeout if chosen else None,
            high_priority_stream=native.is_high_priority_stream,
        )

    def connect(self, spec: meshcore.GroupSpec) -> Any:
        assert isinstance(spec.options, XcclOptions)
        options = _xccl().Options()
        options.is_high_priority_stream = spec.options.high_priority_stream
        options._timeout = spec.timeout
        options.global_ranks_in_group = list(spec.ranks)
        options.group_name = spec.name
        return _xccl()(spec.store, spec.rank, spec.size, options)

    def prepare_group(self, group: Any, native: Any, spec: meshcore.GroupSpec) -> None:
        """XCCL connects in its first collective."""
        import torch

        group.allreduce([torch.zeros(1, device=spec.device)]).wait()
        torch.accelerator.current_stream(spec.device).synchronize()

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        halves = ("torch.float16", "torch.bfloat16")
        in_half = str(dtype) in halves and op in (None, "sum", "prod", "min", "max")
        return in_half or super().supports(operation, dtype, op)


@meshcore.hookimpl
def meshcore_backends() -> list[meshcore.Backend]:
    return [XcclBackend()]
