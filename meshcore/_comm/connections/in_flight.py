"""`InFlight`: the calls that have returned, and that a device may not have finished."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshcore._diagnosis.status import Call

#: The longest sleep of a host that waits for the device, in seconds.
_LONGEST_PAUSE = 0.01


@dataclass(slots=True)
class Mark:
    """Calls that the device runs as one. Local work on their results has none."""

    calls: Sequence[Call]
    issued: float
    finished: Callable[[], bool]
    #: False while the device is busy with earlier work.
    begun: Callable[[], bool] = lambda: True
    #: What must stay alive until it has finished.
    kept: object = None


class InFlight:
    def __init__(self, bind_device: Callable[[], None]) -> None:
        """To query or free an event makes a context on whichever device is the thread's."""
        self._bind_device = bind_device
        self._marks: deque[Mark] = deque()
        self._pruning = threading.Lock()
        self.add = self._marks.append

    def __len__(self) -> int:
        return len(self._marks)

    def oldest(self, older_than: float = 0) -> Mark | None:
        """Younger marks are not queried, which could break a graph capture on another thread."""
        cutoff, marks = time.monotonic() - older_than, self._marks
        with self._pruning:
            if marks and marks[0].issued <= cutoff:
                self._bind_device()
            while marks and marks[0].issued <= cutoff:
                if not marks[0].finished():
                    return marks[0]
                marks.popleft()
        return None

    def after(self, mark: Mark) -> list[Call]:
        """The calls that are queued behind one."""
        marks = self._marks.copy()
        return [call for other in marks if other.issued > mark.issued for call in other.calls]

    def clear(self) -> None:
        with self._pruning:
            self._marks.clear()


def block_until(condition: Callable[[], bool]) -> None:
    """Unlike an event's own wait, this sees Ctrl-C, and whatever `condition` raises."""
    began = time.monotonic()
    while not condition():
        time.sleep(min((time.monotonic() - began) / 8, _LONGEST_PAUSE))
