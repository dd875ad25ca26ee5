"""`GlooBackend` and its options."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from numbers import Integral
from typing import TYPE_CHECKING, Any

from meshcore import GroupSpec, MeshError, NativeBackend, Options
from meshcore_gloo._network import choose_endpoints

if TYPE_CHECKING:
    import torch

_INTEGERS = ("torch.uint8", "torch.int8", "torch.int32", "torch.int64")
_FLOATS = ("torch.float16", "torch.bfloat16", "torch.float32", "torch.float64")
_THREADS_PER_INTERFACE = 2  # As in torch.
_ABORT_TAG = 0x6D657368


@dataclass(frozen=True, kw_only=True)
class GlooOptions(Options):
    #: Network interfaces, in the syntax of NCCL_SOCKET_IFNAME: "eth0", "ib,eth", "=eth1" or
    #: "^lo,docker". The default is GLOO_SOCKET_IFNAME, or the interface that reaches the master.
    interface: str | None = None
    #: How many of the group's collectives can run at once. The default is two for each interface.
    threads: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.interface is not None and not (
            isinstance(self.interface, str) and self.interface.strip(" ^=,")
        ):
            raise MeshError(f"interface must be a name such as 'eth0', got {self.interface!r}.")
        whole = isinstance(self.threads, Integral) and not isinstance(self.threads, bool)
        if self.threads is not None and not (whole and self.threads >= 1):
            raise MeshError(f"threads must be a whole number, 1 or more, got {self.threads!r}.")


def _gloo() -> Any:
    import torch.distributed as dist

    return getattr(dist, "ProcessGroupGloo", None)


class GlooBackend(NativeBackend):
    name = "gloo"
    device_types = ("cpu", "cuda")
    named_only_device_types = ("cuda",)
    priority = 10
    options_class = GlooOptions
    shares_devices = True
    variables = ("GLOO_SOCKET_IFNAME",)
    # Not sends and receives: when a wait for one times out, Gloo closes all the connections.
    pollable_operations = frozenset(
        (
            *("barrier", "broadcast", "all_reduce", "reduce", "all_gather", "reduce_scatter"),
            *("all_to_all", "gather", "scatter"),
        )
    )
    cpu_only_operations = frozenset(("send", "recv", "sendrecv"))

    def unavailable_reason(self) -> str | None:
        if _gloo() is None:
            return "this torch was built without Gloo. Install a build that has it, such as a wheel"
        return None

    def options_from_native(self, native: Any) -> Options | None:
        if _gloo() is None or not isinstance(native, _gloo()._Options):
            return None
        if native._devices:
            raise MeshError(
                "Gloo's devices cannot be compared across ranks. "
                "Pass GlooOptions(interface=...) in place of torch's options."
            )
        return GlooOptions(timeout=native._timeout, threads=native._threads)

    def connect(self, spec: GroupSpec) -> Any:
        assert isinstance(spec.options, GlooOptions)
        gloo = _gloo()
        options = gloo._Options()
        endpoints = choose_endpoints(spec, spec.options.interface)
        options._devices = [gloo.create_device(**endpoint) for endpoint in endpoints]
        options._threads = spec.options.threads or _THREADS_PER_INTERFACE * len(endpoints)
        options._timeout = spec.timeout
        options.global_ranks_in_group = list(spec.ranks)
        options.group_name = spec.name
        return gloo(spec.store, spec.rank, spec.size, options)

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        # Gloo's reduce_scatter is an all_reduce too, but its wait cannot be interrupted.
        if operation == "reduce_scatter" or op == "avg":
            return False
        return str(dtype) in _INTEGERS + _FLOATS

    def abort(self, native: Any) -> None:
        """Gloo's own abort does nothing, but a receive that times out closes all connections."""
        import torch

        peers = [peer for peer in range(native.size()) if peer != native.rank()]
        for interface in range(len(native.options._devices)):  # Tags pick interfaces in turn.
            for peer in peers:
                try:
                    token = torch.empty(1, device="cpu")
                    receive = native.recv([token], peer, _ABORT_TAG + interface)
                    receive.wait(timedelta(milliseconds=1))
                except RuntimeError as error:
                    if "Timed out" in str(error):  # Any other error concerns only this peer.
                        break
