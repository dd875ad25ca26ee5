"""`Layout`: a mesh's geometry, with no devices and no communication."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any

from meshcore._layout import shapes, strides
from meshcore._layout.strides import Axis
from meshcore.errors import MeshError

Dim = str | int

_PICKLE_FORMAT = 1


class RankTable:
    """The rank at each position of a root mesh. `listed` is None if rank equals position."""

    def __init__(self, ranks: tuple[int, ...] | None = None) -> None:
        self.listed = None if ranks is None or ranks == tuple(range(len(ranks))) else ranks

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.listed or ())}

    def position(self, rank: int) -> int | None:
        return rank if self.listed is None else self._positions.get(rank)

    def ranks(self, positions: Sequence[int]) -> tuple[int, ...]:
        if self.listed is None:
            return tuple(positions)
        return tuple(map(self.listed.__getitem__, positions))


class Layout:
    """Ranks arranged in a grid. Immutable, hashable and picklable.

    `ranks` fills the grid in row-major order, flat or nested; the default counts from 0.
    A dimension is given by name or by index everywhere.
    """

    __module__ = "meshcore"  # Pickles must not depend on the name of this private module.
    __slots__ = ("_axes", "_names", "_start", "_table")

    _axes: tuple[Axis, ...]
    _names: tuple[str, ...] | None
    _start: int
    _table: RankTable

    def __init__(
        self, shape: Sequence[int], names: Sequence[str] | None = None, ranks: Any = None
    ) -> None:
        sizes = shapes.as_shape(shape)
        self._axes = strides.row_major(sizes)
        self._names = shapes.as_names(names, len(sizes))
        self._start = 0
        flat = None
        if ranks is not None:
            given, flat = shapes.read_grid(ranks)
            if given not in (sizes, (prod(sizes),)):
                raise MeshError(
                    f"The shape {sizes} needs {prod(sizes)} ranks, flat or nested in that shape, "
                    f"but the ranks given have the shape {given}."
                )
        self._table = RankTable(flat)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(strides.extent, self._axes))

    @property
    def names(self) -> tuple[str, ...] | None:
        return self._names

    @property
    def ndim(self) -> int:
        return len(self._axes)

    @property
    def ranks(self) -> tuple[int, ...]:
        """All ranks, in row-major order."""
        return self._along(strides.concatenate(self._axes), self._start)

    def size(self, dim: Dim | None = None) -> int:
        """The number of ranks along `dim`, or in all."""
        return prod(self.shape) if dim is None else strides.extent(self._axes[self._index(dim)])

    def coordinate(self, rank: int) -> tuple[int, ...] | None:
        """The coordinate of `rank`, or None if it is not in the layout."""
        position = self._position(rank)
        if position is None:
            return None
        return tuple(strides.index_along(axis, position) for axis in self._axes)

    def group(self, rank: int, *dims: Dim) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `dims` (all, if none is given).

        They are in row-major order of `dims` as given. The time is linear in the group's size.
        """
        position = self._position(rank)
        if position is None:
            raise MeshError(f"rank {rank} is not in {self!r}.")
        axis = strides.concatenate(self._axes[index] for index in self._indices(dims))
        return self._along(axis, strides.origin([axis], position))

    def groups(self, *dims: Dim) -> list[tuple[int, ...]]:
        """Every group along `dims`, in row-major order of the other dimensions."""
        indices = self._indices(dims)
        along = strides.concatenate(self._axes[index] for index in indices)
        across = strides.concatenate(a for i, a in enumerate(self._axes) if i not in indices)
        return [self._along(along, start) for start in strides.offsets(across, self._start)]

    def _index(self, dim: Dim) -> int:
        return shapes.dimension_index(dim, self._names, len(self._axes))

    def _indices(self, dims: Sequence[Dim]) -> list[int]:
        indices = [self._index(dim) for dim in dims or range(self.ndim)]
        if len(set(indices)) < len(indices):
            raise MeshError(f"Give each dimension of {self._describe()} once, got {tuple(dims)}.")
        return indices

    def _along(self, axis: Axis, start: int) -> tuple[int, ...]:
        return self._table.ranks(strides.offsets(axis, start))

    def _position(self, rank: int) -> int | None:
        position = self._table.position(shapes.as_integer(rank, "A rank"))
        if position is None or strides.origin(self._axes, position) != self._start:
            return None
        return position

    def _view(self, axes: tuple[Axis, ...], names: tuple[str, ...] | None, rank: int) -> "Layout":
        """The sub-grid along `axes` that holds `rank`, or the first one if none holds it."""
        position = self._position(rank)
        view = object.__new__(Layout)
        view._axes, view._names, view._table = axes, names, self._table
        view._start = self._start if position is None else strides.origin(axes, position)
        return view

    def _describe(self) -> str:
        if self._names is None:
            return str(self.shape)
        sizes = ", ".join(f"{n}={size}" for n, size in zip(self._names, self.shape, strict=True))
        return f"({sizes})"

    def __repr__(self) -> str:
        return f"Layout({self._describe()})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        if (self.shape, self._names) != (other.shape, other._names):
            return False
        return self.__getstate__() == other.__getstate__() or self.ranks == other.ranks

    def __hash__(self) -> int:
        return hash((self.shape, self._names, self._table.ranks([self._start])))

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": _PICKLE_FORMAT,
            "axes": self._axes,
            "names": self._names,
            "start": self._start,
            "ranks": self._table.listed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _PICKLE_FORMAT:
            raise MeshError(
                f"This layout was pickled in format {state['format']}, and this meshcore reads "
                f"format {_PICKLE_FORMAT}. Upgrade torch-meshcore."
            )
        self._axes, self._names, self._start = state["axes"], state["names"], state["start"]
        self._table = RankTable(state["ranks"])
