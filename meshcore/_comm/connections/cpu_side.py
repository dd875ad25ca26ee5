"""`CpuSide`: the Gloo backend of a group that was asked for as "cpu:gloo,cuda:nccl"."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from meshcore._torch import native_group, stores
from meshcore.backend import GroupSpec, NativeBackend


@dataclass(frozen=True)
class CpuSide:
    """torch's calls on CPU tensors go to this backend. `comm()` does not use it."""

    backend: NativeBackend
    native: Any
    part: native_group.Part

    @staticmethod
    def connect(backend: NativeBackend, group: GroupSpec) -> "CpuSide":
        spec = dataclasses.replace(
            group,
            device=torch.device("cpu"),
            options=backend.options_class(timeout=group.timeout),
            store=stores.prefixed("cpu", group.store),
            split_from=None,
        )
        native = backend.connect(spec)
        checked = native_group.with_debug_checks(native, spec)
        return CpuSide(backend, native, native_group.Part(backend.name, ["cpu"], checked))
