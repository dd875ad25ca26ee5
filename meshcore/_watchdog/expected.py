"""`expected_wait`: the blocks in which this rank may wait, or be waited for, for long."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from meshcore._util.settings import Timeout
from meshcore._watchdog.settings import as_seconds
from meshcore.errors import MeshError


@dataclass(frozen=True, eq=False)
class Block:
    reason: str
    #: As `time.monotonic()`.
    until: float


_open: list[Block] = []
#: Set while this process is a watched rank. It is called after each change.
on_change: Callable[[], None] | None = None


def expected_wait(
    reason: str, timeout: Timeout | None = None
) -> "contextlib._GeneratorContextManager[None]":
    """A `with` block, or a decorator, for an evaluation, a checkpoint or an idle server.

    Inside it, the watchdog neither reports nor aborts a wait for this rank, or by it. A death is
    still reported. Waits count again from the block's end, or after `timeout` seconds. Blocks may
    nest, and hold for all of the rank's threads. In an unwatched job they do nothing.
    """
    if not isinstance(reason, str):
        raise MeshError(
            f'expected_wait takes a reason first, as in expected_wait("evaluation", timeout=600), '
            f"got {reason!r}."
        )
    return _block(reason, math.inf if timeout is None else as_seconds(timeout, "timeout"))


def longest_block() -> Block | None:
    """The open block that lasts longest. Of equals, the innermost."""
    return max(reversed(_open.copy()), key=lambda block: block.until, default=None)


@contextlib.contextmanager
def _block(reason: str, seconds: float) -> Iterator[None]:
    block = Block(reason, time.monotonic() + seconds)
    _open.append(block)
    try:
        _announce()
        yield
    finally:
        _open.remove(block)
        _announce()


def _announce() -> None:
    if listener := on_change:
        listener()
