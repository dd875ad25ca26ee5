"""`Bundle`: a part of a snapshot in host memory, which is held and copied as a whole.

A rank's state makes one bundle for each layout of its DTensors, one for all that is replicated, and
one for its own state. Bundles with the same id hold the same data, whichever rank made them.
"""

import contextlib
import mmap
import pickle
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.distributed.tensor import Placement

REPLICATED = "replicated"
_OWN = "own/"
_MADV_WIPEONFORK = 18  # Python has no name for it.


def own_id(slot: int) -> str:
    """A slot is the rank that has this own state when no rank is missing."""
    return f"{_OWN}{slot}"


def is_own(bundle_id: str) -> bool:
    return bundle_id.startswith(_OWN)


@dataclass(frozen=True)
class TensorInfo:
    """A whole tensor. It is the same on all ranks."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_cpu: bool
    #: For a DTensor: a number that stands for its mesh, and its placements.
    mesh: int | None = None
    placements: tuple[Placement, ...] = ()


@dataclass(frozen=True)
class Chunk:
    """A box of a tensor, and the byte at which it starts in its bundle."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype: torch.dtype
    start: int


@dataclass(frozen=True)
class SavedObject:
    #: Its state, with keys in place of these tensors.
    pickled: bytes
    tensors: dict[str, TensorInfo]


@dataclass(frozen=True)
class Manifest:
    chunks: dict[str, Chunk] = field(default_factory=dict)
    #: By name. Bundles of shards have none.
    objects: dict[str, SavedObject] = field(default_factory=dict)


@dataclass(frozen=True)
class Size:
    """In bytes."""

    manifest: int
    data: int


@dataclass(frozen=True, eq=False)
class Bundle:
    #: Both are bytes.
    pickled_manifest: Tensor
    data: Tensor

    @classmethod
    def of(cls, manifest: Manifest, data: Tensor) -> "Bundle":
        return cls(torch.frombuffer(bytearray(pickle.dumps(manifest)), dtype=torch.uint8), data)

    @classmethod
    def empty(cls, size: Size, memory: "Memory") -> "Bundle":
        return cls(
            torch.empty(size.manifest, dtype=torch.uint8, device="cpu"), memory.take(size.data)
        )

    @property
    def size(self) -> Size:
        return Size(len(self.pickled_manifest), len(self.data))

    @property
    def parts(self) -> list[Tensor]:
        """The messages that copy it."""
        return [part for part in (self.pickled_manifest, self.data) if len(part)]

    @cached_property
    def manifest(self) -> Manifest:
        raw = bytearray(len(self.pickled_manifest))
        torch.frombuffer(raw, dtype=torch.uint8).copy_(self.pickled_manifest)
        manifest: Manifest = pickle.loads(raw)
        return manifest

    def box(self, key: str, offsets: Sequence[int], lengths: Sequence[int]) -> Tensor:
        """A view of a part of a chunk. The offsets count from the chunk's corner."""
        box = tuple(slice(at, at + length) for at, length in zip(offsets, lengths, strict=True))
        return view_of(self.data, self.manifest.chunks[key])[box]


def view_of(data: Tensor, chunk: Chunk) -> Tensor:
    nbytes = torch.Size(chunk.sizes).numel() * chunk.dtype.itemsize
    return data[chunk.start : chunk.start + nbytes].view(chunk.dtype).view(chunk.sizes)


class Memory:
    """Hands out the buffers of a dropped snapshot again, since new pages are slow to touch."""

    def __init__(self, unused: Iterable[Tensor] = ()) -> None:
        self._unused = list(unused)

    def take(self, nbytes: int) -> Tensor:
        for index, buffer in enumerate(self._unused):
            if len(buffer) == nbytes:
                return self._unused.pop(index)
        self._unused.clear()  # The sizes have changed, so this must not add to the old ones.
        return _allocate(nbytes)


def _allocate(nbytes: int) -> Tensor:
    if sys.platform != "linux" or nbytes == 0:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    # A forked DataLoader worker would otherwise keep a copy of each page that is written again.
    for advice in (_MADV_WIPEONFORK, mmap.MADV_HUGEPAGE):
        with contextlib.suppress(OSError):
            pages.madvise(advice)
    return torch.frombuffer(pages, dtype=torch.uint8)
