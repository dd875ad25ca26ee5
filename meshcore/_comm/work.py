"""`Work`: the handle of an asynchronous call."""

from typing import Any

from meshcore._comm.state import GroupState
from meshcore._diagnosis.status import Call


class Work:
    """An operation that was started with `async_op=True`."""

    __module__ = "meshcore"

    def __init__(self, group: GroupState, *calls: tuple[Call, Any]) -> None:
        self._group = group
        self._calls = calls
        self._awaited = False

    def wait(self) -> None:
        """Make the result usable. Do not use the call's tensors until then.

        On a backend that runs on a device's stream, the current stream waits, and the host does
        not. Calling this again is harmless.
        """
        group = self._group
        if self._awaited and (group.error or not group.connection.waits_repeat):
            return
        for call, pending in self._calls:
            if pending is not None:
                group.wait(call, pending)
        self._awaited = True
        if not group.connection.waits_repeat:
            self._calls = ()
        group.unawaited.discard(self)


def pending_of(work: Work) -> list[Any]:
    """The connection's handles for those of the work's calls that have not been awaited."""
    return [pending for _, pending in work._calls if pending is not None]
