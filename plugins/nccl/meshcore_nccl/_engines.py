"""torch's two implementations of NCCL groups: the old engine, and from 2.14 the new one."""

import os
from typing import Any


def native_class() -> Any:
    """`ProcessGroupNCCL`, or None if this torch lacks it."""
    import torch.distributed as dist

    return getattr(dist, "ProcessGroupNCCL", None)


def uses_new_engine() -> bool:
    """The new engine is optional in torch 2.14, the default in 2.15, and alone in 2.16's wheels."""
    new = _c10d_class("ProcessGroupNCCL2")
    if new is None or new is native_class():
        return new is not None
    choice = os.environ.get("TORCH_DIST_USE_NCCL2")
    return choice != "0" if _release() >= (2, 15) else choice == "1"


def engine(*, lazy: bool = False) -> Any:
    """The backend class that torch would use."""
    if not uses_new_engine():
        return native_class()
    return _c10d_class("ProcessGroupNCCLLazy" if lazy else "ProcessGroupNCCL2")


def takes_device() -> bool:
    """Whether the engine's constructor takes a device."""
    return uses_new_engine() and _release() >= (2, 15)


def _c10d_class(name: str) -> Any:
    import torch

    return getattr(torch._C._distributed_c10d, name, None)


def _release() -> tuple[int, ...]:
    import torch

    return tuple(int(part) for part in torch.__version__.split(".")[:2])
