"""Lists of tensors as the one flat tensor that a collective takes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor


def joined(parts: Sequence[Tensor], width: int | None = None) -> Tensor:
    """With a `width`, each part is padded to that many elements."""
    flat = [part.detach().reshape(-1) for part in parts]
    if width is not None:
        flat = [t if len(t) == width else torch.cat([t, t.new_zeros(width - len(t))]) for t in flat]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def widest(parts: Sequence[Tensor]) -> int:
    return max(part.numel() for part in parts)


def deal(whole: Tensor, parts: Sequence[Tensor], width: int | None = None) -> None:
    """The reverse of `joined`."""
    with _writing(parts):
        start = 0
        for part in parts:
            part.copy_(whole[start : start + part.numel()].view(part.shape))
            start += part.numel() if width is None else width


def copy_to_all(t: Tensor, tensors: Sequence[Tensor]) -> None:
    with _writing(tensors):
        for other in tensors:
            other.copy_(t)


def _writing(tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
    """This thread need not be in the mode of the one that made the call."""
    return torch.inference_mode() if any(map(Tensor.is_inference, tensors)) else torch.no_grad()
