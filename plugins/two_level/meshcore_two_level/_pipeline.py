"""Overlaps the traffic between islands with the work inside them."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor


class Chunk(Protocol):
    """The three stages of a collective on one chunk. Only a member on a lane has a share."""

    def collect(self) -> Tensor | None:
        """Inside the island. Returns this member's share of the chunk, on the CPU."""

    def cross(self, share: Tensor) -> Tensor:
        """On this member's lane. It may run on another thread, and so uses no device."""

    def spread(self, share: Tensor | None) -> None:
        """Inside the island again."""


#: How many chunks may be between `collect` and `spread`. This bounds the memory.
_IN_FLIGHT = 3


def run(chunk_at: Callable[[int], Chunk], starts: Sequence[int]) -> None:
    """All members of an island call `collect` and `spread` in the same order."""
    if len(starts) == 1:
        chunk = chunk_at(starts[0])
        share = chunk.collect()
        chunk.spread(None if share is None else chunk.cross(share))
        return
    lane, in_flight = _LaneThread(), deque[Chunk]()
    try:
        for start in starts:
            chunk = chunk_at(start)
            lane.submit(chunk, chunk.collect())
            in_flight.append(chunk)
            if len(in_flight) == _IN_FLIGHT:
                in_flight.popleft().spread(lane.next_result())
        for chunk in in_flight:
            chunk.spread(lane.next_result())
    finally:
        lane.stop()


class _LaneThread:
    """It is a daemon, unlike an executor's thread, so that it also works in an exit hook."""

    def __init__(self) -> None:
        self._jobs = queue.SimpleQueue[tuple[Chunk, Tensor | None] | None]()
        self._results = queue.SimpleQueue[Tensor | Exception | None]()
        self._inference = torch.is_inference_mode_enabled()
        self._stopped = False
        threading.Thread(target=self._serve, name="two_level-lane", daemon=True).start()

    def submit(self, chunk: Chunk, share: Tensor | None) -> None:
        self._jobs.put((chunk, share))

    def next_result(self) -> Tensor | None:
        result = self._results.get()
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        """After a failure, the thread stays in its call until meshcore aborts the lane."""
        self._stopped = True
        self._jobs.put(None)

    def _serve(self) -> None:
        with torch.inference_mode(self._inference), torch.no_grad():
            while (job := self._jobs.get()) and not self._stopped:
                chunk, share = job
                try:
                    self._results.put(None if share is None else chunk.cross(share))
                except Exception as error:
                    self._results.put(error)
                    return
