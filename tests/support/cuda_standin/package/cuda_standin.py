"""`import torch` calls this, through the entry point group `torch.backends`."""

import ctypes
import warnings
from pathlib import Path

_libraries = []  # A registration lasts as long as its library.


def replace_kernels():
    import torch

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    ctypes.PyDLL(Path(__file__).with_name("liboperators.so")).standin_replace_kernels()
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is overridden.
        library.impl("_fused_rms_norm_backward", _rms_norm_backward, "CUDA")


def _rms_norm_backward(*arguments):
    """It has no CPU kernel, so torch's decomposition stands in."""
    from torch._decomp.decompositions import _fused_rms_norm_backward

    return _fused_rms_norm_backward(*arguments)
