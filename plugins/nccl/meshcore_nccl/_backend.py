"""Connecting `ProcessGroupNCCL`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from meshcore import GroupSpec, NativeBackend, Options
from meshcore_nccl._options import NcclOptions, engine, from_native, native_class, to_native

if TYPE_CHECKING:
    import torch

_INTEGERS = ("torch.uint8", "torch.int8", "torch.int32", "torch.int64")
_FLOATS = ("torch.float16", "torch.bfloat16", "torch.float32", "torch.float64")


class NcclBackend(NativeBackend):
    name = "nccl"
    device_types = ("cuda",)
    priority = 50
    variables = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "NCCL_HOSTID")
    options_class = NcclOptions
    stream_ordered = True
    takes_premul_sum = True

    @property
    def has_watchdog(self) -> bool:  # type: ignore[override]
        """The user may have told it only to abort, or to do nothing."""
        return os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3").strip() in ("1", "3")

    def unavailable_reason(self) -> str | None:
        import torch

        if native_class() is None:
            return (
                f"torch {torch.__version__} was built without NCCL. "
                "Install a CUDA or ROCm build of torch"
            )
        if torch.cuda.device_count() == 0:  # Unlike is_available(), this leaves fork() usable.
            return (
                "no cuda device is visible. Check the driver (nvidia-smi or rocm-smi), "
                "CUDA_VISIBLE_DEVICES, and that the job or container was given a device"
            )
        return None

    def device_ids(self, device_type: str) -> Sequence[str]:
        """NCCL refuses two ranks on one GPU only if it takes them to be on one host."""
        host = os.environ.get("NCCL_HOSTID")
        return [f"{host}/{uuid}" if host else uuid for uuid in super().device_ids(device_type)]

    def device_sharing_variables(self, rank: int) -> Mapping[str, str]:
        return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

    def options_from_native(self, native: object) -> Options | None:
        is_ours = native_class() is not None and isinstance(native, native_class().Options)
        return from_native(native) if is_ours else None

    def splits(self, options: Options) -> bool:
        return isinstance(options, NcclOptions) and options.split

    def binds_default_group(self, spec: GroupSpec) -> bool:
        """Unbound, the new engine's `new_group` goes by the local rank, and not by our choice."""
        import torch

        place = int(os.environ.get("LOCAL_RANK", spec.ranks[spec.rank]))
        misled = _is_new(engine()) and place % torch.cuda.device_count() != spec.device.index
        return misled or self.splits(spec.options)

    def connect(self, spec: GroupSpec) -> Any:
        assert isinstance(spec.options, NcclOptions)
        nccl = engine(lazy=spec.options.lazy)
        options = to_native(spec.options)
        options._timeout = spec.timeout
        options.global_ranks_in_group = list(spec.ranks)
        options.group_name = spec.name
        arguments = [spec.store, spec.rank, spec.size, options]
        if hasattr(options, "group_desc"):  # From torch 2.16.
            options.group_desc = spec.description
            arguments.append(spec.device)
        if spec.split_from is not None:
            if _is_new(nccl):
                return spec.split_from.split(spec.store, list(spec.ranks), options)
            options.split_from = spec.split_from
            options.split_color = min(spec.ranks)  # The groups of one split are disjoint.
        return nccl(*arguments)

    def prepare_group(self, group: Any, native: Any, spec: GroupSpec) -> None:
        """Connect now, so that a failure is the mesh's, and names its rank."""
        import torch

        assert isinstance(spec.options, NcclOptions)
        if not spec.options.lazy:
            native.eager_connect_single_device(spec.device)
        # Otherwise the first collective connects, and the old engine keeps each pair apart.
        if spec.options.lazy or spec.options.blocking is False:
            group.allreduce([torch.zeros(1, device=spec.device)]).wait()
            torch.cuda.current_stream(spec.device).synchronize()

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        if op == "avg":
            return str(dtype) in _FLOATS
        return str(dtype) in _INTEGERS + _FLOATS and op in (None, "sum", "prod", "min", "max")


def _is_new(nccl: type) -> bool:
    return nccl.__name__ != "ProcessGroupNCCL"
