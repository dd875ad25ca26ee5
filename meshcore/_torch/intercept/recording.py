"""The interface through which calls are recorded. Errors inside the recorder never escape it."""

import contextlib
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, Protocol


class RecordedCall(Protocol):
    def returned(self, work: Any) -> None:
        """The backend has returned this `Work`, or None if there is nothing to wait for."""

    def failed(self, error: BaseException) -> None: ...


class Recorder(Protocol):
    def enter(
        self, group: int, operation: str, tensor: Any, peer: int, caller: FrameType | None
    ) -> RecordedCall | None:
        """A call on the `ProcessGroup` with this `id`. `peer` is a rank in it, or -1 for any."""

    def returned(self, work: Any) -> None:
        """Like `RecordedCall.returned`, for the call that this thread entered last."""

    def enter_transport(
        self, name: str, call: tuple[str, int, int | None, int | None], tensor: Any, seconds: float
    ) -> RecordedCall | None:
        """A call on one of meshcore's transports. Its `Work` has `done()`."""

    def enter_rendezvous(
        self, operation: str, members: Sequence[int], seconds: float, name: str = ""
    ) -> RecordedCall | None:
        """A call on no group that all `members` must make, such as one that makes a group."""

    def enter_store(self, operation: str, keys: object) -> RecordedCall | None: ...

    def begin_wait(self, work: Any) -> Any:
        """Returns what to pass to `end_wait`, or None if the `Work` is not known."""

    def end_wait(self, call: Any, error: BaseException | None) -> None: ...

    def assume_wait(self, work: Any) -> None:
        """The caller has taken the `Work`'s future, and waits for a future cannot be seen."""

    def begin_batch(self, group: int) -> None: ...

    def end_batch(self, group: int) -> RecordedCall | None:
        """Returns the group's calls since `begin_batch`, joined into one."""

    def begin_backward(self, caller: FrameType) -> Any:
        """Returns what to pass to `end_backward`."""

    def end_backward(self, token: Any) -> None: ...

    def begin_step(self) -> None: ...

    def end_step(self, optimizer: int) -> None:
        """The optimizer with this `id` has stepped."""

    def note_activity(self) -> None:
        """The rank does work whose calls cannot be seen."""

    def check_for_nan(self, tensor: Any, caller: FrameType) -> None:
        """torch's check has refused this CPU tensor, or is about to check this device's."""


#: None unless this process is a watched rank.
recorder: Recorder | None = None


@contextlib.contextmanager
def blocking(call: RecordedCall | None) -> Iterator[None]:
    """Record that the call ends, or fails, when the `with` block does."""
    try:
        yield
    except BaseException as error:
        if call:
            call.failed(error)
        raise
    if call:
        call.returned(None)
