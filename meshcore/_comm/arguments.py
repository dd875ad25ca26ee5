"""Checks of a collective's arguments, made before anything is sent."""

from collections.abc import Collection, Sequence
from math import prod
from operator import mul

import torch
from torch import Tensor

from meshcore._layout.shapes import as_integer
from meshcore._torch.compat import holds_values, wraps_another
from meshcore._util.formatting import format_list
from meshcore.errors import MeshError

_UNEVEN_HINT = (
    " If out is sized for every rank's t, then their lengths differ, and they must not. Pad t to "
    "one length, or use all_gather_object, or torch.distributed.all_gather with a list."
)


def check_tensor(t: object, name: str, devices: Collection[torch.device] | None) -> None:
    """`devices` are those that the tensor may be on, or None to allow any."""
    if type(t) is not Tensor:
        if not isinstance(t, Tensor):
            raise MeshError(f"{name} must be a tensor, got {type(t).__name__}.")
        if hasattr(t, "to_local"):
            raise MeshError(f"{name} must be a plain tensor. Pass the DTensor's to_local().")
    if t.layout is not torch.strided or t.is_nested or t.is_quantized:
        raise MeshError(
            f"{name} must be a dense tensor, not sparse, nested or quantized. Convert it, or for "
            "sparse gradients give torch a group with backend='gloo'."
        )
    if devices is not None and t.device not in devices:
        cure = "Move it there, or use get_cpu_group()." if t.is_cpu else "Move it there."
        raise MeshError(
            f"{name} is on {t.device}, but this communicator carries tensors on "
            f"{format_list(sorted(map(str, devices)))}. {cure}"
        )
    if devices is not None and t.numel() and not _has_memory(t):
        raise MeshError(
            f"{name} holds no values: it is fake, or its storage was freed. "
            "For a dry run, use World.simulated."
        )


def _has_memory(t: Tensor) -> bool:
    """FSDP frees a tensor by resizing its storage, which leaves its views' shapes as they were."""
    if type(t) is not Tensor and (not holds_values(t) or wraps_another(t)):
        return holds_values(t)
    if t.is_contiguous():
        span = t.numel()
    else:
        strides = t.stride()
        span = 1 + sum(map(mul, t.shape, strides)) - sum(strides)
    fits = t.untyped_storage().nbytes() >= (t.storage_offset() + span) * t.itemsize
    # Under torch.func.functionalize, a storage has a size but no memory.
    return fits and t.data_ptr() not in (0, t.storage_offset() * t.itemsize)


def check_writable(t: Tensor, name: str) -> None:
    if (
        not t.is_contiguous()
        and 0 in t.stride()
        and any(stride == 0 and size > 1 for size, stride in zip(t.shape, t.stride(), strict=True))
    ):
        raise MeshError(
            f"{name} is written to, but it is expanded: its elements share memory. Pass a clone()."
        )


def check_alike(out: Tensor, t: Tensor) -> None:
    if out.dtype is not t.dtype:
        raise MeshError(f"out and t must have one dtype, got {out.dtype} and {t.dtype}.")
    if not (out.is_cpu and t.is_cpu) and out.device != t.device:
        raise MeshError(f"out and t must be on one device, got {out.device} and {t.device}.")


def check_whole(whole: Tensor, whole_name: str, part: Tensor, part_name: str, size: int) -> None:
    """Require that `whole` holds `size` parts: stacked, concatenated in dimension 0, or flat."""
    found, shape = whole.shape, part.shape
    if whole.numel() == size * part.numel() and (
        len(found) == 1 or len(shape) == 0 or found[1:] in (shape, shape[1:]) or not whole.numel()
    ):
        return
    shapes, hint = [(size, *shape)], ""
    if shape:
        shapes.append((size * shape[0], *shape[1:]))
        # A rank cannot see its peers' lengths, but an `out` that fits their sum looks like this.
        if whole_name == "out" and (len(found) == 1 or found[1:] == shape[1:]):
            hint = _UNEVEN_HINT
    raise MeshError(
        f"With {size} ranks and {part_name} of shape {tuple(shape)}, {whole_name} must have the "
        f"shape {' or '.join(map(str, shapes))}, got {tuple(found)}.{hint}"
    )


def as_member(rank: object, name: str, ranks: Sequence[int]) -> int:
    index = rank if type(rank) is int else as_integer(rank, name)
    if not 0 <= index < len(ranks):
        hint = f" Global rank {index} is {name}={ranks.index(index)}." if index in ranks else ""
        raise MeshError(
            f"{name} must be a rank in the group, from 0 to {len(ranks) - 1}, got {index}.{hint}"
        )
    return index


def element_counts(t: Tensor, name: str, splits: Sequence[int] | None, size: int) -> list[int]:
    """How many elements of `t` belong to each member, given splits of its first dimension."""
    splits_name = "out_splits" if name == "out" else "in_splits"
    if t.dim() == 0:
        raise MeshError(f"{name} must have a first dimension to split, but it is a scalar.")
    rows = t.shape[0]
    if splits is None:
        if rows % size:
            raise MeshError(
                f"{name} has {rows} rows, which {size} ranks cannot share evenly. "
                f"Pad it, or pass {splits_name}."
            )
        return [t.numel() // size] * size
    if isinstance(splits, Tensor):
        splits = splits.tolist()
    if not hasattr(splits, "__iter__"):
        raise MeshError(f"{splits_name} must be a list of {size} row counts, got {splits!r}.")
    counts = [as_integer(count, f"Each of {splits_name}") for count in splits]
    if len(counts) != size or min(counts) < 0 or sum(counts) != rows:
        raise MeshError(
            f"{splits_name} must be {size} counts, none negative, that add up to the {rows} rows "
            f"of {name}, got {counts}."
        )
    width = prod(t.shape[1:])
    return [count * width for count in counts]
