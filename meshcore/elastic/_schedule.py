"""`Schedule`: at which steps the ranks meet, and take a snapshot. It needs no clock of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

#: Without `snapshot_every`, snapshots get this share of the time. The manual promises under 5%.
_SHARE = 0.04
#: The ranks meet about this often, to learn whether a newcomer waits or a snapshot is due.
_MEETING_SECONDS = 1.0


@dataclass(frozen=True)
class Pace:
    """What a rank tells the others when they meet. The numbers are seconds."""

    since_meeting: float
    since_snapshot: float
    #: What the last snapshot took, with its copies. It is infinite while they are in flight.
    cost: float
    has_newcomers: bool = False
    is_accumulating: bool = False


class Schedule:
    """Every rank gives it the same arguments, and so gets the same answers."""

    def __init__(self, snapshot_every: int | None) -> None:
        self._every = snapshot_every
        #: None until the first snapshot on this world.
        self._last_snapshot: int | None = None
        self._last_meeting = self._next_meeting = 0

    @property
    def has_begun(self) -> bool:
        return self._last_snapshot is not None

    def is_meeting(self, step: int) -> bool:
        return not self._last_meeting <= step < self._next_meeting

    def note_first_snapshot(self, step: int) -> None:
        self._last_snapshot = self._last_meeting = step
        self._next_meeting = step + 1

    def meet(self, step: int, paces: Sequence[Pace]) -> bool:
        """Returns whether to take a snapshot now."""
        assert self._last_snapshot is not None
        steps = max(step - self._last_meeting, 1)
        step_seconds = max(*(pace.since_meeting / steps for pace in paces), 1e-6)
        if self._every:
            interval, elapsed = float(self._every), float(abs(step - self._last_snapshot))
        else:
            interval = max(pace.cost for pace in paces) / _SHARE / step_seconds
            elapsed = min(pace.since_snapshot for pace in paces) / step_seconds
        is_due = elapsed >= interval or any(pace.has_newcomers for pace in paces)
        if is_due and any(pace.is_accumulating for pace in paces):
            self._last_meeting, self._next_meeting = step, step + 1
            return False
        if is_due:
            self._last_snapshot, elapsed = step, 0
        # The gap only doubles, since a few quick steps say little about the next.
        gap = min(2 * steps, _MEETING_SECONDS / step_seconds, interval - elapsed)
        self._last_meeting, self._next_meeting = step, step + max(math.floor(gap), 1)
        return is_due
