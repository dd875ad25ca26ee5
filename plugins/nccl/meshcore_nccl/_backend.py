"""`NcclBackend`. The code that only a chosen backend needs is imported on use."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from meshcore import GroupSpec, NativeBackend, Options
from meshcore_nccl._engines import engine, native_class, uses_new_engine
from meshcore_nccl._options import NcclOptions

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
        """False if the user has told torch's watchdog only to abort, or to do nothing."""
        from meshcore_nccl._error_handling import ends_process

        return ends_process()

    def prepare_to_survive(self, timeout: timedelta) -> None:
        from meshcore_nccl._error_handling import prepare_to_survive

        prepare_to_survive(timeout)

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
        """NCCL rejects two ranks on one GPU only if their host ids are the same."""
        host = os.environ.get("NCCL_HOSTID")
        return [f"{host}/{uuid}" if host else uuid for uuid in super().device_ids(device_type)]

    def device_sharing_variables(self, rank: int) -> Mapping[str, str]:
        return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

    def options_from_native(self, native: object) -> Options | None:
        if native_class() is None or not isinstance(native, native_class().Options):
            return None
        from meshcore_nccl._native_options import from_native

        return from_native(native)

    def splits(self, options: Options) -> bool:
        return isinstance(options, NcclOptions) and options.split

    def closes_at_exit(self) -> bool:
        """NCCL's destroy and abort both wait until every graph that captured a call is freed."""
        from meshcore_nccl._graphs import graphs_may_be_alive

        return not graphs_may_be_alive()

    def connects_lazily(self, options: Options | None) -> bool:
        return options is None or (isinstance(options, NcclOptions) and options.lazy)

    def binds_default_group(self, spec: GroupSpec) -> bool:
        """In an unbound group, the new engine's `new_group` guesses the device by local rank."""
        import torch

        local_rank = int(os.environ.get("LOCAL_RANK", spec.ranks[spec.rank]))
        guesses_wrong = (
            uses_new_engine() and local_rank % torch.cuda.device_count() != spec.device.index
        )
        return guesses_wrong or self.splits(spec.options)

    def connect(self, spec: GroupSpec) -> Any:
        from meshcore_nccl._connect import connect

        return connect(spec)

    def prepare_group(self, group: Any, native: Any, spec: GroupSpec) -> None:
        """Connect now, so that the mesh's constructor raises any failure and names its rank."""
        import torch

        assert isinstance(spec.options, NcclOptions)
        if not spec.options.lazy:
            native.eager_connect_single_device(spec.device)
        # A lazy or nonblocking group connects in its first collective. In a lazy one, the old
        # engine then gives each pair its own communicator.
        if spec.options.lazy or spec.options.blocking is False:
            group.allreduce([torch.zeros(1, device=spec.device)]).wait()
            torch.cuda.current_stream(spec.device).synchronize()

    def abort(self, native: Any) -> None:
        """Leave the abort to the new engine if that has found the failure itself.

        `abort` and the script's next call would both join the watchdog's thread while it aborts,
        and one of them could wait for ever. A lazy group's other communicators need the abort.
        """
        from meshcore_nccl._error_handling import aborts_only

        is_eager = uses_new_engine() and type(getattr(native, "wrapped_pg", native)) is engine()
        if not (is_eager and aborts_only() and self.failure(native)):
            native.abort()

    def failure(self, native: Any) -> Exception | None:
        """torch records the error before it aborts. After the abort the stream has wrong values."""
        error = getattr(native, "wrapped_pg", native).get_error().name  # Debug mode wraps it.
        if error == "SUCCESS":
            return None
        if error == "TIMEOUT":
            return TimeoutError("NCCL's watchdog saw a call time out")
        return ConnectionError("NCCL reported an error, such as a lost connection")

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        if op == "avg":
            return str(dtype) in _FLOATS
        return str(dtype) in _INTEGERS + _FLOATS and op in (None, "sum", "prod", "min", "max")
