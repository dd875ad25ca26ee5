"""What meshcore itself counts in this process, which torch's flight recorder may not see."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._diagnosis.status import Call, CallCounts
from meshcore._util.wording import name_error
from meshcore.errors import MeshcoreError


class OwnGroup(CallCounts, Protocol):
    call: Call | None
    collectives: int
    refusal: MeshcoreError | None

    @property
    def history(self) -> Sequence[tuple[Call, int, int]]: ...
    @property
    def stopped(self) -> bool: ...
    @property
    def failed(self) -> bool: ...
    @property
    def is_native(self) -> bool: ...
    @property
    def on_stream(self) -> bool: ...
    @property
    def seconds(self) -> float: ...
    def messages(self) -> int: ...
    def queued_collective(self) -> Call | None: ...
    def mark_failed(self, error: MeshcoreError) -> None: ...
    def wake_peers(self) -> None: ...


#: By their names in torch's tables.
groups: weakref.WeakValueDictionary[str, OwnGroup] = weakref.WeakValueDictionary()
#: The default world's, which knows when this rank waits in an agreement.
diagnoser: Diagnoser | None = None


@dataclass(frozen=True)
class Shrunk:
    #: Sets its keys apart from those of the ranks that were left out.
    scope: str
    #: The address of the store that the job began on, if its launcher keeps that up.
    launchers_store: tuple[str, int] | None


#: Set if the default world came of a shrink, from before torch has its default group.
shrunk: Shrunk | None = None


def find(name: str) -> OwnGroup | None:
    """A group that has ended may have left its name to one of torch's."""
    group = groups.get(name)
    return None if group is None or group.stopped else group


def failure_behind(error: BaseException) -> BaseException | None:
    """DDP passes a transport's error on only as text."""
    refusals = (group.refusal for group in list(groups.values()) if group.failed)
    return next((found for found in refusals if found and name_error(found) in str(error)), None)
