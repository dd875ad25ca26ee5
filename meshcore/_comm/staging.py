"""Turns users' tensors into the flat, contiguous ones that backends get."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshcore._torch.compat import holds_values, wraps_another

Step = tuple[Any, ...]


def _flat(t: Tensor) -> Tensor:
    if t.requires_grad:
        t = t.detach()
    # view(-1) would keep the stride of a single element, which view(dtype) then rejects.
    return t if t.stride() == (1,) else t.as_strided((t.numel(),), (1,))


def _copy(t: Tensor) -> Tensor:
    return _empty(t, t.shape).copy_(t.detach())


def _empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    if wraps_another(like):
        return torch.empty(shape, dtype=like.dtype, device=like.device)
    return like.new_empty(shape)


def apart_from(out: Tensor, t: Tensor) -> Tensor:
    """The values of `t`, in memory that writing to `out` does not change."""
    if not (out.is_contiguous() and t.is_contiguous()):
        return _copy(t)
    if type(t) is not Tensor and not holds_values(t):
        return t
    first, second = out.data_ptr(), t.data_ptr()
    return _copy(t) if first < second + t.nbytes and second < first + out.nbytes else t


def scaled(t: Tensor, factor: Any) -> Tensor:
    return t if factor is None else _copy(t).mul_(factor)


def as_bytes(t: Tensor) -> Tensor:
    return t if t.dtype is torch.uint8 else t.view(torch.uint8)


def _keep_for_current_stream(t: Tensor) -> None:
    """Keep the allocator from reusing the memory while the current stream still needs it."""
    if t.is_cpu or not holds_values(t) or not torch.accelerator.is_available():
        return
    stream = torch.accelerator.current_stream(t.device)
    try:
        t.record_stream(stream)
    except NotImplementedError:  # A vendor's allocator may lack record_stream.
        stream.synchronize()


class Staging(list[tuple[Tensor, Callable[[Tensor], object]]]):
    """One call that is ready to start: its `step`, and a list of temporary buffers.

    Each buffer comes with a function that copies its result to the user's tensor. Staging runs on
    the caller's thread before anything is sent, and does not write to the user's tensors.
    """

    #: An operation with the arguments of `Transport`'s method, or nothing for empty tensors.
    step: Step = ()
    #: Whether the call uses inference tensors, which torch writes to only in inference mode.
    inference = False
    #: The tag of a message that torch sends or receives.
    tag: int | None = None

    def read(self, t: Tensor) -> Tensor:
        """A buffer with the values of `t`, which must not be written to."""
        return _flat(t if self._is_dense(t) else _copy(t))

    def dense(self, t: Tensor) -> Tensor:
        """A flat view of a tensor that is known to need no buffer."""
        if t.is_inference() or torch.is_inference_mode_enabled():
            self.inference = True
        return _flat(t)

    def pair(self, out: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Buffers to write `out` and to read `t` that do not overlap."""
        target = self.write(out)
        return target, self.read(apart_from(target, t))

    def write(self, t: Tensor) -> Tensor:
        """A buffer whose contents end up in `t`."""
        return _flat(t) if self._is_dense(t) else self._delivered_to(t, _empty(t, [t.numel()]))

    def update(self, t: Tensor, factor: Any = None) -> Tensor:
        """A buffer with the values of `t`, times `factor`, whose contents end up in `t`."""
        if self._is_dense(t) and factor is None:
            return _flat(t)
        return self._delivered_to(t, _flat(_copy(t) if factor is None else scaled(t, factor)))

    def later(self, buffer: Tensor, deliver: Callable[[Tensor], object]) -> Tensor:
        """Have `finish` call `deliver(buffer)`. Returns the buffer."""
        self.append((buffer, deliver))
        return buffer

    def run(self, issue: Callable[..., Any]) -> Any:
        if self.inference and not torch.is_inference_mode_enabled():
            with torch.inference_mode():
                return self.run(issue)
        return issue(*self.step) if self.step else None

    def finish(self) -> None:
        """Copy the results out. Later buffers feed earlier ones, so they are copied first."""
        if self.inference and not torch.is_inference_mode_enabled():
            with torch.inference_mode():
                return self.finish()
        while self:
            buffer, deliver = self.pop()
            deliver(buffer)
            _keep_for_current_stream(buffer)
        return None

    def keep_step_for_current_stream(self) -> None:
        """Call this after making the current stream wait for the stream that runs the step."""
        for t in self.step:
            if isinstance(t, Tensor):
                _keep_for_current_stream(t)

    def _is_dense(self, t: Tensor) -> bool:
        if t.is_inference() or torch.is_inference_mode_enabled():
            self.inference = True
        wraps = type(t) is not Tensor and wraps_another(t)
        return t.is_contiguous() and not (t.is_conj() or t.is_neg() or wraps)

    def _delivered_to(self, t: Tensor, buffer: Tensor) -> Tensor:
        return self.later(buffer, lambda done: t.detach().copy_(done.view(t.shape)))
