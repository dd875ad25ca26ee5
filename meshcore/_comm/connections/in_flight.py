"""`InFlight`: the calls that have returned, and that a device may not have finished."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshcore._diagnosis.status import Call
from meshcore._util.deadline import REAL_CLOCK, Clock

#: The longest sleep of a host that waits for the device, in seconds.
_LONGEST_PAUSE = 0.01


@dataclass(slots=True)
class Mark:
    """Calls that the device runs together. `calls` is empty for local work on their results."""

    calls: Sequence[Call]
    issued: float
    finished: Callable[[], bool]
    #: False while the device is busy with earlier work.
    begun: Callable[[], bool] = lambda: True
    #: Objects that must stay alive until the device has finished.
    kept: object = None


class InFlight:
    def __init__(self, bind_device: Callable[[], None], clock: Clock = REAL_CLOCK) -> None:
        """Querying or freeing an event creates a context on the thread's device, so bind first."""
        self._clock = clock
        self._bind_device = bind_device
        self._marks: deque[Mark] = deque()
        self._pruning = threading.Lock()
        self.add = self._marks.append

    def __len__(self) -> int:
        return len(self._marks)

    def oldest(self, older_than: float = 0) -> Mark | None:
        """The oldest unfinished mark that is at least this many seconds old.

        Younger marks are not queried, because a query can break a graph capture on another thread.
        """
        cutoff, marks = self._clock.now() - older_than, self._marks
        with self._pruning:
            if marks and marks[0].issued <= cutoff:
                self._bind_device()
            while marks and marks[0].issued <= cutoff:
                if not marks[0].finished():
                    return marks[0]
                marks.popleft()
        return None

    def first(self) -> Mark | None:
        """The oldest mark that is not known to have finished. This does not query the device."""
        with self._pruning:
            return self._marks[0] if self._marks else None

    def after(self, mark: Mark) -> list[Call]:
        """The calls that are queued behind this mark."""
        marks = self._marks.copy()
        return [call for other in marks if other.issued > mark.issued for call in other.calls]

    def clear(self) -> None:
        with self._pruning:
            self._marks.clear()


def block_until(condition: Callable[[], bool], clock: Clock = REAL_CLOCK) -> None:
    """Poll. Unlike an event's own wait, Ctrl-C or an error from `condition` interrupts this."""
    began = clock.now()
    while not condition():
        clock.sleep(min((clock.now() - began) / 8, _LONGEST_PAUSE))
