"""What a check gets: its rank's world, a way to make meshes, and a tally."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import meshcore


class BrokenContractError(AssertionError):
    """The backend did something that the contract forbids."""


@dataclass
class Trial:
    backend: str
    world: meshcore.World
    #: A folder that all ranks share.
    folder: Path
    #: Whether this is the run with the most ranks, which goes through every dtype.
    thorough: bool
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

    def mesh(self, grid: Any = None, names: Any = None, **options: Any) -> meshcore.DeviceMesh:
        """A mesh on the backend under test, by default over all ranks in order."""
        return meshcore.DeviceMesh(
            self.device.type,
            list(range(self.size)) if grid is None else grid,
            mesh_dim_names=names,
            backend=(self.backend, meshcore.Options(**options)),
        )


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise BrokenContractError(complaint)


def raw_bytes(t: Tensor) -> Tensor:
    return torch.empty(t.shape, dtype=t.dtype).copy_(t).reshape(-1).view(torch.uint8)


def require_same_bits(found: Tensor, expected: Tensor, case: str) -> None:
    if not found.numel() or torch.equal(raw_bytes(found), raw_bytes(expected)):
        return
    wrong = (raw_bytes(found) != raw_bytes(expected)).view(-1, found.itemsize).any(1).nonzero()
    first = int(wrong[0])
    got, wanted = (t.reshape(-1)[first].item() for t in (found, expected))
    raise BrokenContractError(
        f"{case}: {len(wrong)} of {found.numel()} elements are wrong, from index {first} to "
        f"{int(wrong[-1])}. The first is {got}, and should be {wanted}."
    )


def require_close(found: Tensor, expected: Tensor, case: str) -> None:
    error = float((found.detach().cpu() - expected.detach().cpu()).abs().max())
    require(error <= 1e-5, f"{case}: the result is {error:.3g} away from that of one process.")
