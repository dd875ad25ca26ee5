"""`Work`: the handle of an asynchronous call."""

from typing import TYPE_CHECKING, Any

from meshcore._diagnosis.status import Call

if TYPE_CHECKING:
    from meshcore._comm.group import Group


class Work:
    """An operation that was started with `async_op=True`."""

    __module__ = "meshcore"

    def __init__(self, group: "Group", *calls: tuple[Call, Any]) -> None:
        self._group = group
        self._calls = [call for call in calls if call[1] is not None]

    def wait(self) -> None:
        """Make the result usable. Leave the call's tensors alone until then.

        On a backend that runs on a device's stream, it makes the current stream wait, and not
        the host. Calling it again is harmless.
        """
        for call in self._calls[:]:
            self._group.wait(*call)
        if not self._group.on_stream:  # There, each stream that uses it must wait.
            self._calls.clear()
        self._group.unawaited.discard(self)


def pending_of(work: Work) -> list[Any]:
    """What the connection gave for the calls that have not been awaited."""
    return [pending for _, pending in work._calls]
