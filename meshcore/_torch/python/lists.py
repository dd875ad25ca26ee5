"""Converts between torch's lists of tensors and the flat tensor that a collective takes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from meshcore.errors import MeshError


def only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise MeshError(f"This call takes a list of one, got {len(tensors)}.")
    return tensors[0]


def check_list(parts: Sequence[Tensor], count: int, t: Tensor, place: int | None = None) -> None:
    """Require `t`'s dtype of all `parts`, and its size of all, or only of the one at `place`."""
    if len(parts) != count:
        raise MeshError(f"The list must have {count} tensors for this group, got {len(parts)}.")
    for index, part in enumerate(parts):
        if part.dtype != t.dtype or (place in (None, index) and part.numel() != t.numel()):
            raise MeshError(
                f"Tensor {index} of the list has {part.numel()} elements of {part.dtype}, where "
                f"this rank's own has {t.numel()} of {t.dtype}. Give them one size and dtype."
            )


def joined(parts: Sequence[Tensor], width: int | None = None) -> Tensor:
    """Concatenate. With a `width`, each part is padded to that many elements."""
    flat = [part.detach().reshape(-1) for part in parts]
    if width is not None:
        flat = [t if len(t) == width else torch.cat([t, t.new_zeros(width - len(t))]) for t in flat]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def widest(parts: Sequence[Tensor]) -> int:
    return max(part.numel() for part in parts)


def split_into(whole: Tensor, parts: Sequence[Tensor], width: int | None = None) -> None:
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
    """This thread may not be in the inference or grad mode of the thread that made the call."""
    return torch.inference_mode() if any(map(Tensor.is_inference, tensors)) else torch.no_grad()
