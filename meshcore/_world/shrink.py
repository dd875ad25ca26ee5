"""`World.shrink`: checks the arguments, and turns them into this rank's vote."""

import copy
from collections.abc import Iterable

from meshcore._layout.shapes import as_integer
from meshcore._shrink.messages import Vote
from meshcore._store.identity import RankSet
from meshcore._util.formatting import format_ranks
from meshcore._util.settings import Timeout, as_timeout
from meshcore._world.state import WorldState
from meshcore._world.succession import check_can_shrink, replace_world
from meshcore.errors import MeshError


def shrink(
    old: WorldState, exclude: object, min_size: object, timeout: Timeout | None
) -> WorldState:
    if old.shrink_error:  # A loop that shrinks after every CommError comes here again.
        raise copy.copy(old.shrink_error)
    old.require_open()
    seconds = (old.choice.timeout if timeout is None else as_timeout(timeout)).total_seconds()
    excluded, least = _as_ranks(exclude, old.size), _as_min_size(min_size, old.size)
    check_can_shrink(old)
    vote = Vote(old.rank, excluded, least, seconds, waits_for_live_ranks=timeout is None)
    return replace_world(old, vote)


def _as_ranks(exclude: object, size: int) -> RankSet:
    given = exclude.tolist() if hasattr(exclude, "tolist") else exclude  # NumPy's and torch's.
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    ranks = {as_integer(rank, "A rank in exclude") for rank in listed}
    outside = [rank for rank in ranks if not 0 <= rank < size]
    if outside:
        raise MeshError(
            f"exclude holds {format_ranks(outside)}, but this world has ranks 0 to {size - 1}. "
            "After a shrink, give the new numbers."
        )
    if len(ranks) == size:
        raise MeshError("exclude holds every rank. To end the world, call close().")
    return RankSet.of(ranks)


def _as_min_size(min_size: object, size: int) -> int | None:
    if min_size is None:
        return None
    least = as_integer(min_size, "min_size")
    if not 1 <= least <= size:
        raise MeshError(f"min_size must be from 1 to this world's size, {size}, got {least}.")
    return least
