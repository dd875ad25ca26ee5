"""meshcore's NCCL backend: torch's own `ProcessGroupNCCL`, on CUDA or ROCm."""

import meshcore
from meshcore_nccl._backend import NcclBackend
from meshcore_nccl._options import NcclOptions

__all__ = ["NcclBackend", "NcclOptions"]


@meshcore.hookimpl
def meshcore_backends() -> list[meshcore.Backend]:
    return [NcclBackend()]
