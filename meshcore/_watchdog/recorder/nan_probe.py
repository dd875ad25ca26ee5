"""`NanProbe`: notes in the call log which of the inputs that torch checks held NaN.

On CUDA, torch's check ends in an assertion on the device, and NCCL's watchdog then aborts the
process. So the device itself copies each input's result into the log, ahead of that check.
"""

import itertools
import mmap
from time import monotonic_ns

import torch

from meshcore._diagnosis import call_log

_CHECKED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PORTABLE = 1  # cudaHostRegisterPortable.
#: Pinned memory must stay mapped, and unpinning it would wait for the device.
_pinned: list[torch.Tensor] = []


class NanProbe:
    def __init__(self, memory: mmap.mmap) -> None:
        self._memory, self._serials = memory, itertools.count(1)
        self._flags: torch.Tensor | None = None

    def check(self, tensor: torch.Tensor, step: int, where: bytes) -> None:
        if tensor.dtype not in _CHECKED or tensor.is_sparse or not tensor.numel():
            return
        if tensor.is_cpu:
            if _holds_nan(tensor):
                call_log.write_check(self._memory, 0, monotonic_ns(), step, where)
                self._memory[call_log.NAN_FLAGS] = True
        elif tensor.is_cuda and not torch.cuda.is_current_stream_capturing():
            slot = next(self._serials) % (call_log.NAN_SLOTS - 1) + 1
            call_log.write_check(self._memory, slot, monotonic_ns(), step, where)
            flag = self._pinned_flags()[slot]
            flag.copy_(_holds_nan(tensor), non_blocking=True)

    def _pinned_flags(self) -> torch.Tensor:
        if self._flags is None:
            count, offset = call_log.NAN_SLOTS, call_log.NAN_FLAGS
            with torch.inference_mode(False):
                flags = torch.frombuffer(self._memory, dtype=torch.bool, count=count, offset=offset)
            torch.cuda.cudart().cudaHostRegister(flags.data_ptr(), count, _PORTABLE)
            _pinned.append(flags)
            self._flags = flags
        return self._flags


def _holds_nan(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().max().isnan()  # No temporary is as large as the tensor.
