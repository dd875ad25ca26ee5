"""The test device "acme": a PrivateUse1 device in host memory, whose streams are threads.

Kernels run late, and reused memory is overwritten, so a missing wait gives wrong numbers. It has no
float64. `ACME_DEVICES` is the number of devices, 4 unless it is set.
"""

import contextlib
import ctypes
import importlib
import sys
import types

import torch

extension = importlib.import_module("_acme")  # It needs torch's classes, and so comes after.
#: The runtime and the collective library, acmeccl.
library = ctypes.CDLL(extension.__file__)

Stream = torch.Stream
Event = torch.Event
current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
device = torch.accelerator.device_index
synchronize = torch.accelerator.synchronize


def device_count():
    return library.acmeDeviceCount()


def is_available():
    return device_count() > 0


def is_initialized():
    return True


def get_device_properties(index):
    return types.SimpleNamespace(uuid=f"acme-{index}")


def stream(chosen):
    return chosen or contextlib.nullcontext()


def manual_seed_all(seed):
    """Random numbers come from the CPU's generator."""


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)


def _lazy_init():
    """Without it torch 2.11 takes the device to be unused, and skips `synchronize`."""


def _is_in_bad_fork():
    return False


def sleep(seconds):
    """Keep the current stream busy."""
    library.acmeSleep(ctypes.c_double(seconds))


def devices_with_context():
    return [index for index in range(device_count()) if library.acmeHasContext(index)]


torch.utils.rename_privateuse1_backend("acme")
torch._register_device_module("acme", sys.modules[__name__])
