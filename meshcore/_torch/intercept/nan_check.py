"""Intercepts torch's own check for NaN, which runs only if the user has switched it on."""

import contextlib
import sys
from typing import Any

import torch

from meshcore._torch.compat import holds_values, uses_private_names
from meshcore._torch.intercept import recording
from meshcore._torch.intercept.patches import hide_from_compiler


@uses_private_names
def install(cleanup: contextlib.ExitStack) -> None:
    if not hasattr(torch.ops.c10d, "check_for_nan"):
        return
    redispatch = torch.ops.c10d.check_for_nan.default._handle.redispatch_boxed
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys: Any, tensor: torch.Tensor) -> None:
        recorder = recording.recorder if holds_values(tensor) else None
        if recorder and not tensor.is_cpu:  # A device's check fails later, and takes the device.
            recorder.check_for_nan(tensor, sys._getframe())
        try:
            redispatch(keys & below, tensor)
        except RuntimeError:
            if recorder and tensor.is_cpu:
                recorder.check_for_nan(tensor, sys._getframe())
            raise

    hide_from_compiler(kernel, with_callees=True)
    library = torch.library.Library("c10d", "IMPL")
    library.impl("check_for_nan", kernel, "BackendSelect", with_keyset=True)
    cleanup.callback(library._destroy)
