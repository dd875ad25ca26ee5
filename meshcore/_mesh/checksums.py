"""Checksums of tensors' bits, computed on the tensors' own devices."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

#: The elements that are summed at once, which bounds the extra memory to about 24 MB.
_CHUNK = 2**20
_INTEGERS = {1: torch.uint8, 2: torch.int16}


def checksums(tensors: Sequence[Tensor]) -> list[bytes]:
    """Equal for tensors of equal shape, dtype and bits. The host waits once for each device."""
    hashes = [hashlib.blake2b(f"{t.shape}{t.dtype}".encode(), digest_size=8) for t in tensors]
    by_device = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_device[tensor.device].append(index)
    for device, indices in by_device.items():
        weights, owners, sums = _weights(device), [], []
        for index in indices:
            for chunk in _as_integers(tensors[index]).split(_CHUNK):
                owners.append(index)
                sums.append((chunk * weights[: len(chunk)]).sum())
        for index, value in zip(owners, torch.stack(sums).tolist(), strict=True):
            hashes[index].update(value.to_bytes(8, "little", signed=True))
    return [found.digest() for found in hashes]


def _as_integers(tensor: Tensor) -> Tensor:
    """Integers add up to the same sum in any order, so every device gets the same result."""
    dense = tensor.detach().to_dense().resolve_conj().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,))
    return flat.view(_INTEGERS.get(flat.element_size(), torch.int32))


def _weights(device: torch.device) -> Tensor:
    """Each is odd, so one changed element always changes the sum. They differ, so a swap does."""
    mixed = torch.arange(1, _CHUNK + 1, device=device) * 0x2545F4914F6CDD1D
    mixed ^= mixed >> 29
    return mixed.mul_(0x5851F42D4C957F2D).bitwise_or_(1)
