"""`Trial`, which gives a check its world, its meshes and its tally; and the checks' assertions."""

import ctypes
import math
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import meshcore
from meshcore._plugins.catalog import driver_of

_memcmp = ctypes.CDLL(None).memcmp


class BrokenContractError(AssertionError):
    """The backend did something that the contract forbids."""


@dataclass
class Trial:
    backend: str
    world: meshcore.World
    #: A folder that all ranks share.
    folder: Path
    #: How many cases were "native", "derived" or "unsupported", or simply "passed".
    tally: Counter[str] = field(default_factory=Counter)

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def size(self) -> int:
        return self.world.size

    @property
    def device(self) -> torch.device:
        return self.world.device

    def supports_dtype(self, dtype: torch.dtype) -> bool:
        dtypes = driver_of(meshcore.get_backend(self.backend), self.device.type).dtypes
        return dtypes is None or dtype in dtypes

    def declares(self, capability: str) -> bool:
        """Whether a `NativeBackend` has the capability. meshcore provides it for transports."""
        backend = meshcore.get_backend(self.backend)
        declared = not isinstance(backend, meshcore.NativeBackend) or getattr(backend, capability)
        if not declared:
            self.tally["unsupported"] += 1
        return bool(declared)

    def values(self, *values: float) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def signal(self, name: str) -> None:
        (self.folder / name).touch()

    def await_signals(self, *names: str, seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        while not all((self.folder / name).exists() for name in names):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def mesh(self, grid: Any = None, names: Any = None, **options: Any) -> meshcore.DeviceMesh:
        """A mesh on the backend under test, by default over all ranks in order."""
        return meshcore.DeviceMesh(
            self.device.type,
            list(range(self.size)) if grid is None else grid,
            mesh_dim_names=names,
            backend=(self.backend, meshcore.Options(**options)),
        )


def require(condition: object, message: str) -> None:
    if not condition:
        raise BrokenContractError(message)


def raw_bytes(t: Tensor) -> Tensor:
    if not (t.is_cpu and t.dim() and t.stride(-1) == 1 and t.is_contiguous()):
        t = torch.empty(t.shape, dtype=t.dtype).copy_(t)
    return t.reshape(-1).view(torch.uint8)


def has_same_bits(found: Tensor, expected: Tensor) -> bool:
    """This is several times faster than `torch.equal`."""
    first, second = raw_bytes(found), raw_bytes(expected)
    addresses = (ctypes.c_void_p(t.data_ptr()) for t in (first, second))
    return len(first) == len(second) and not _memcmp(*addresses, ctypes.c_size_t(len(first)))


def require_same_bits(found: Tensor, expected: Tensor, case: str) -> None:
    if not found.numel() or has_same_bits(found, expected):
        return
    wrong = (raw_bytes(found) != raw_bytes(expected)).view(-1, found.itemsize).any(1).nonzero()
    raise wrong_elements(found, expected, wrong, case)


def wrong_elements(found: Tensor, expected: Tensor, wrong: Tensor, case: str) -> Exception:
    first = int(wrong[0])
    got, wanted = (t.cpu().reshape(-1)[first].item() for t in (found, expected))
    return BrokenContractError(
        f"{case}: {len(wrong)} of {found.numel()} elements are wrong, from index {first} to "
        f"{int(wrong[-1])}. The first is {got}, and should be {wanted}."
    )


def require_close(found: Tensor, expected: Tensor, case: str) -> None:
    error = float((found.detach().cpu() - expected.detach().cpu()).abs().max())
    require(error <= 1e-5, f"{case}: the result is {error:.3g} away from that of one process.")
