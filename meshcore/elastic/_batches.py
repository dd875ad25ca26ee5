"""`Batches`: which samples a rank takes in each step, at any size of the world."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch.distributed.device_mesh import DeviceMesh

from meshcore._layout.shapes import as_integer
from meshcore._store.identity import digest
from meshcore.elastic._settings import as_positive
from meshcore.errors import MeshError


class Batches:
    """Deals out `length` samples, `batch_size` in each step, among the ranks of `mesh`.

    A step's batch depends only on the step, so no sample is repeated or skipped when the mesh
    changes, and there is nothing to track. Epochs follow one another without a gap, so every batch
    is full. `mesh` has the ranks that take different samples, such as `mesh["dp"]`.
    """

    __module__ = "meshcore.elastic"

    def __init__(
        self, length: int, batch_size: int, mesh: DeviceMesh, *, seed: int = 0, shuffle: bool = True
    ) -> None:
        self._length = as_positive(length, "length")
        self._batch_size = as_positive(batch_size, "batch_size")
        self._seed, self._shuffle = as_integer(seed, "seed"), shuffle
        if not isinstance(mesh, DeviceMesh) or (coordinate := mesh.get_coordinate()) is None:
            raise MeshError(f"mesh must be a DeviceMesh that has this rank, got {mesh!r}.")
        rank, size = 0, mesh.size()
        for index, extent in zip(coordinate, mesh.shape, strict=True):
            rank = rank * extent + index
        if self._batch_size < size:
            raise MeshError(
                f"batch_size is the batch of all ranks together, so it must be at least the mesh's "
                f"size, {size}, got {self._batch_size}."
            )
        self._share = range(rank * self._batch_size // size, (rank + 1) * self._batch_size // size)
        #: Multiply this rank's mean loss by it. The ranks' average is then the batch's mean.
        self.weight = len(self._share) * size / self._batch_size
        self._orders: dict[int, torch.Tensor] = {}

    def __getitem__(self, step: int) -> list[int]:
        """This rank's samples."""
        places = (divmod(step * self._batch_size + place, self._length) for place in self._share)
        if not self._shuffle:
            return [index for _, index in places]
        return [int(self._order(epoch)[index]) for epoch, index in places]

    def __iter__(self) -> Iterator[list[int]]:
        raise MeshError("That would start at step 0 after every fault. Use since(state.step).")

    def since(self, step: int) -> Iterable[list[int]]:
        """This rank's samples for each step from `step` on, as a DataLoader's `batch_sampler`."""
        return _OnePass(map(self.__getitem__, itertools.count(step)))

    def _order(self, epoch: int) -> torch.Tensor:
        if epoch not in self._orders:
            generator = torch.Generator().manual_seed(int(digest((self._seed, epoch)), 16))
            self._orders = {epoch: torch.randperm(self._length, generator=generator, device="cpu")}
        return self._orders[epoch]


class _OnePass:
    def __init__(self, batches: Iterator[list[int]]) -> None:
        self._batches, self._has_begun = batches, False

    def __iter__(self) -> Iterator[list[int]]:
        if self._has_begun:
            raise MeshError(
                "A second pass over these batches would skip those that the first has prefetched. "
                "Call iter(loader) once, and keep the result."
            )
        self._has_begun = True
        yield from self._batches
