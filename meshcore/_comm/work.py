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
        self._calls = calls
        self._awaited = False

    def wait(self) -> None:
        """Make the result usable. Leave the call's tensors alone until then.

        On a backend that runs on a device's stream, it makes the current stream wait, and not
        the host. Calling it again is harmless.
        """
        group = self._group
        if self._awaited and (group.refusal or not group.connection.waits_repeat):
            return
        for call, pending in self._calls:
            if pending is not None:
                group.wait(call, pending)
        self._awaited = True
        if not group.connection.waits_repeat:
            self._calls = ()
        group.unawaited.discard(self)


def pending_of(work: Work) -> list[Any]:
    """What the connection gave for the calls that have not been awaited."""
    return [pending for _, pending in work._calls if pending is not None]
