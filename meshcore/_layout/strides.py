"""Size and stride arithmetic, as pure functions.

A *position* is an index into a root mesh's ranks, in row-major order. A *mode* is a pair
`(size, stride)`, which reaches `size` positions `stride` apart. An *axis* is one mesh dimension: a
tuple of modes, outermost first. It usually has one mode, but none if its size is 1, and
several after dimensions that are not adjacent were flattened.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import gcd, prod

Mode = tuple[int, int]
Axis = tuple[Mode, ...]


def row_major(shape: Sequence[int]) -> tuple[Axis, ...]:
    """
    >>> row_major((2, 1, 4))
    (((2, 4),), (), ((4, 1),))
    """
    return tuple(
        ((size, prod(shape[index + 1 :])),) if size > 1 else () for index, size in enumerate(shape)
    )


def extent(axis: Axis) -> int:
    """
    >>> extent(((2, 8), (4, 1)))
    8
    """
    return prod([size for size, _ in axis])


def concatenate(axes: Iterable[Axis]) -> Axis:
    """One axis that walks all of `axes`, with modes that continue each other merged.

    >>> concatenate([((2, 4),), ((4, 1),)])
    ((8, 1),)
    >>> concatenate([((4, 1),), ((2, 4),)])
    ((4, 1), (2, 4))
    """
    modes: list[Mode] = []
    for axis in axes:
        for size, stride in axis:
            if modes and modes[-1][1] == size * stride:
                modes[-1] = (modes[-1][0] * size, stride)
            else:
                modes.append((size, stride))
    return tuple(modes)


def divide(axis: Axis, sizes: Sequence[int]) -> tuple[Axis, ...] | None:
    """Cut an axis into axes of `sizes`, or None if the pieces have no form as sizes and strides.

    >>> divide(((8, 1),), (2, 4))
    (((2, 4),), ((4, 1),))
    >>> divide(((2, 6), (3, 1)), (3, 2)) is None
    True
    """
    remaining = list(axis)
    pieces: list[Axis] = []
    for wanted in reversed(sizes):
        piece: list[Mode] = []
        while wanted > 1:
            size, stride = remaining.pop()
            taken = gcd(size, wanted)
            if taken not in (size, wanted):
                return None
            piece.insert(0, (taken, stride))
            if taken < size:
                remaining.append((size // taken, stride * taken))
            wanted //= taken
        pieces.insert(0, tuple(piece))
    return tuple(pieces)


def offsets(axis: Axis, start: int = 0) -> list[int]:
    """Every position along an axis, in order.

    >>> offsets(((2, 4), (2, 1)), start=2)
    [2, 3, 6, 7]
    """
    positions = [start]
    for size, stride in axis:
        positions = [p for base in positions for p in range(base, base + size * stride, stride)]
    return positions


def index_along(axis: Axis, position: int) -> int:
    """
    >>> index_along(((2, 4), (2, 1)), 7)
    3
    """
    index = 0
    for size, stride in axis:
        index = index * size + position // stride % size
    return index


def origin(axes: Iterable[Axis], position: int) -> int:
    """Where `position` lands when its index along each of `axes` is set to 0.

    >>> origin([((2, 4), (2, 1))], 7)
    2
    """
    start = position
    for axis in axes:
        for size, stride in axis:
            start -= position // stride % size * stride
    return start


def origins(axis: Axis, size: int) -> list[int]:
    """The first position of each group along `axis`, in a root mesh of `size` ranks.

    >>> origins(((2, 2),), 8)
    [0, 1, 4, 5]
    """
    return sorted({origin([axis], position) for position in range(size)})


def _outermost_first(axes: Iterable[Axis]) -> Axis:
    return tuple(sorted([mode for axis in axes for mode in axis], key=lambda mode: -mode[1]))


def independent(axes: Iterable[Axis]) -> bool:
    """Whether the axes span a grid: each mode fits a whole number of times in the next one out.

    >>> independent([((2, 4), (2, 1)), ((2, 2),)])
    True
    >>> independent([((2, 4), (2, 1)), ((2, 4),)])
    False
    """
    return all(
        outer % (size * stride) == 0
        for (_, outer), (size, stride) in pairwise(_outermost_first(axes))
    )


def spans(axes: Iterable[Axis], axis: Axis) -> bool:
    """Whether walking along `axis` stays inside the grid of `axes`.

    >>> spans([((2, 4),), ((2, 2),)], ((4, 2),))
    True
    >>> spans([((2, 4),)], ((4, 2),))
    False
    """
    grid = concatenate([_outermost_first(axes)])
    return all(
        any(stride % step == 0 and count * step % (size * stride) == 0 for count, step in grid)
        for size, stride in axis
    )


def in_root_order(axes: Iterable[Axis]) -> bool:
    """Whether positions ascend when the axes are walked in row-major order.

    >>> in_root_order([((2, 1),), ((2, 2),)])
    False
    """
    modes = tuple(mode for axis in axes for mode in axis)
    return modes == _outermost_first([modes])
