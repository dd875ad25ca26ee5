"""What a rank tells the others when they ask what it is doing."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from meshcore._control.identity import Process, RankSet
from meshcore._diagnosis.verdict import Departure, Verdict

#: An operation; its number among the group's collectives, or 0 if it is between two ranks; and
#: the ranks that it sends to and receives from in that case.
Call = tuple[str, int, int | None, int | None]


def is_from_any(call: Call) -> bool:
    return call[0] == "recv" and call[3] is None


class Health(StrEnum):
    SOUND = "sound"
    TIMED_OUT = "timed out"
    #: This rank broke the call off by itself, as on Ctrl-C.
    INTERRUPTED = "interrupted"
    BROKEN = "broken"


@dataclass(frozen=True)
class GroupStatus:
    """One group's progress on one rank. All ranks here are global."""

    label: str
    members: RankSet
    collectives: int = 0
    sent: dict[int, int] = field(default_factory=dict)
    received: dict[int, int] = field(default_factory=dict)
    #: The backend's own count, which includes the calls that torch made directly.
    issued: int | None = None
    #: The call that the rank is in, or failed in.
    call: Call | None = None
    health: Health = Health.SOUND
    #: The last few collectives by number, each as its operation and its size.
    recent: dict[int, tuple[str, str]] = field(default_factory=dict)
    timeout: float | None = None

    def calls(self) -> int:
        return self.collectives + sum(
            [*self.sent.values(), *self.received.values(), self.issued or 0]
        )


class CallCounts(Protocol):
    """A group, as far as diagnosis knows it."""

    #: The same on all members, and never reused.
    id: str

    def status(self) -> GroupStatus: ...


@dataclass(frozen=True)
class AgreementStatus:
    purpose: str
    members: RankSet
    #: None if all have come to the round, or a backend connects. Only the dead then hold it up.
    absent: RankSet | None = None


@dataclass(frozen=True)
class Status:
    process: Process
    #: The last survey that this answers.
    survey: int = -1
    #: Set by the rank that asked, if no answer came.
    silent: bool = False
    groups: dict[str, GroupStatus] = field(default_factory=dict)
    #: What it waits in, if anything: an agreement, or else the `call` of the group with this id.
    agreement: AgreementStatus | None = None
    waits_in: str | None = None
    #: Whom it blames for a failure that it has not gone on from.
    verdict: Verdict | None = None
    departure: Departure | None = None
    #: The innermost frame of the user's code, and whether torch's code is running below it.
    where: str | None = None
    in_torch: bool = False
    #: The call, such as `Work.wait`, in which it waits for peers that it cannot name.
    hidden_wait: str | None = None
    #: Seconds since any call of this rank began or ended.
    waited: float = 0
    #: Its last collective: the group's id, and the number there.
    last_call: tuple[str, int] | None = None
    #: Whether it has had SIGTERM.
    terminated: bool = False
    #: The ranks on its host whose processes are gone, with their ids. After SIGTERM, as of then.
    gone: dict[int, int] = field(default_factory=dict)
    #: Set by the rank that asked, if the silent rank's process is gone.
    dead: bool = False

    @property
    def rank(self) -> int:
        return self.process.rank

    @property
    def group(self) -> GroupStatus | None:
        return None if self.waits_in is None else self.groups[self.waits_in]

    @property
    def is_waiting(self) -> bool:
        return bool(self.agreement or self.waits_in or self.hidden_wait)

    @property
    def has_failed(self) -> bool:
        return bool(self.verdict or (self.group and self.group.health != Health.SOUND))

    @property
    def has_ended(self) -> bool:
        return self.silent or self.departure is not None
