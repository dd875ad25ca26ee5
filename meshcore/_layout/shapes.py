"""Checks of the shapes, names and rank grids that users pass."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from math import prod
from typing import Any

from meshcore._util.formatting import format_quoted, format_ranks
from meshcore.errors import MeshError

MAX_RANKS = 2**24
MAX_DIMENSIONS = 32


def as_integer(value: Any, what: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise MeshError(f"{what} must be an integer, got {value!r}.")


def _is_ordered_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Set | Mapping)


def as_shape(sizes: Any, *, may_infer: bool = False) -> tuple[int, ...]:
    """Validate a shape. With `may_infer`, one size may be -1."""
    if not _is_ordered_collection(sizes):
        raise MeshError(f"A shape must be a tuple of sizes, such as (2, 4) or (8,), got {sizes!r}.")
    shape = tuple(as_integer(size, "Each size of a shape") for size in sizes)
    if not 1 <= len(shape) <= MAX_DIMENSIONS:
        raise MeshError(f"A mesh must have 1 to {MAX_DIMENSIONS} dimensions, got {len(shape)}.")
    not_positive = [size for size in shape if size < 1]
    if not_positive and not (may_infer and not_positive == [-1]):
        exception = ", except that one may be -1" if may_infer else ""
        raise MeshError(f"Sizes must be 1 or more{exception}, got {shape}.")
    if abs(prod(shape)) > MAX_RANKS:
        raise MeshError(
            f"A mesh may hold at most 2^24 = {MAX_RANKS} ranks, "
            f"and the shape {shape} has {abs(prod(shape))}."
        )
    return shape


def fit_shape(shape: tuple[int, ...], total: int, whole: str) -> tuple[int, ...]:
    """Fill in a -1, and check that the shape holds the `total` ranks that `whole` has."""
    known = abs(prod(shape))
    if -1 in shape:
        if total % known:
            raise MeshError(
                f"The shape {shape} needs a multiple of {known} ranks, but {whole} has {total}. "
                "Change the sizes or the number of ranks."
            )
        return tuple(total // known if size == -1 else size for size in shape)
    if known != total:
        raise MeshError(
            f"The shape {shape} holds {known} ranks, but {whole} has {total}. "
            f"Make the sizes multiply to {total}, or give one of them as -1."
        )
    return shape


def as_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise MeshError(f"A dimension's name must be a string that is not blank, got {name!r}.")
    return name


def as_names(names: Any, ndim: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not _is_ordered_collection(names):
        raise MeshError(f"Dimension names must be a tuple, such as ('dp',), got {names!r}.")
    checked = tuple(map(as_name, names))
    if len(checked) != ndim:
        raise MeshError(f"Give one name for each of the {ndim} dimensions, got {checked}.")
    if repeated := [name for name, count in Counter(checked).items() if count > 1]:
        raise MeshError(
            f"Dimension names must differ, but {checked} repeats {format_quoted(repeated)}."
        )
    return checked


class _NoDimensionError(MeshError, KeyError):
    """Also a `KeyError`, which frameworks catch to test whether a mesh has a dimension."""

    __str__ = MeshError.__str__


def dimension_index(dim: object, names: Sequence[str] | None, ndim: int) -> int:
    """The index of a dimension given by name or by index, which may count from the end."""
    if isinstance(dim, str):
        if names and dim in names:
            return names.index(dim)
    else:
        index = as_integer(dim, "A dimension that is not a name")
        if -ndim <= index < ndim:
            return index % ndim
    raise no_dimension_error(dim, names, ndim)


def no_dimension_error(dim: object, names: Sequence[str] | None, ndim: int) -> MeshError:
    by_name = f"one of {format_quoted(names)}" if names else "mesh_dim_names to name them"
    return _NoDimensionError(
        f"There is no dimension {dim!r}. Use {by_name}, or an index below {ndim}."
    )


def read_grid(grid: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and the row-major ranks of nested sequences, an array or a tensor."""
    if hasattr(grid, "tolist"):
        as_shape(tuple(grid.shape))
        grid = grid.tolist()
    shape: list[int] = []
    level = [grid]
    while level and isinstance(level[0], list | tuple | range):
        shape.append(len(level[0]))
        as_shape(shape)
        if any(not isinstance(row, list | tuple | range) or len(row) != shape[-1] for row in level):
            raise MeshError(
                f"A grid of ranks must be rectangular, but its rows at depth {len(shape)} "
                f"do not all have {shape[-1]} entries."
            )
        level = [entry for row in level for entry in row]
    if not shape:
        raise MeshError(f"A grid must be a list of ranks, such as [[0, 1], [2, 3]], got {grid!r}.")
    ranks = tuple(as_integer(rank, "Each rank of a grid") for rank in level)
    if min(ranks) < 0:
        raise MeshError(f"Ranks must be 0 or more, got {min(ranks)}.")
    if len(set(ranks)) < len(ranks):
        repeated = [rank for rank, count in Counter(ranks).items() if count > 1]
        raise MeshError(f"A grid may hold each rank once, but it repeats {format_ranks(repeated)}.")
    return tuple(shape), ranks
