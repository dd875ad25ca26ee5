"""What a rank is doing. A rank reports it after an error, and a monitor reads it from the log."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from meshcore._diagnosis.verdict import Departure, Verdict
from meshcore._store.identity import Process, RankSet
from meshcore._store.liveness import Liveness

#: An operation; its number among the group's collectives, or 0 if it is between two ranks; and
#: the ranks that it sends to and receives from in that case.
Call = tuple[str, int, int | None, int | None]
#: Used when a call has failed, and it is not known which.
UNKNOWN_CALL: Call = ("a call", 0, None, None)


def is_from_any(call: Call) -> bool:
    """Whether any rank could end the call: a receive with no source, or a wait for a key."""
    return call[0].startswith(("recv", "Store.")) and call[3] is None


class Health(StrEnum):
    HEALTHY = "healthy"
    TIMED_OUT = "timed out"
    #: This rank abandoned the call by itself, as on Ctrl-C.
    INTERRUPTED = "interrupted"
    BROKEN = "broken"


@dataclass(frozen=True)
class Collective:
    """A collective call that a rank has made."""

    operation: str
    #: As it is shown, such as "544 x float32".
    size: str = ""
    #: What must be equal on all members besides the operation, such as the size in bytes.
    signature: int = 0
    where: str | None = None
    #: The exception that was being handled when it was made.
    handling: str | None = None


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
    health: Health = Health.HEALTHY
    #: The number of the first collective that its device has not finished.
    on_device: int | None = None
    #: How many receives from any rank it has made. `received` leaves those out.
    from_any: int = 0
    #: Further messages that end together with `call`.
    batch: tuple[Call, ...] = ()
    #: The last few collectives, by number.
    recent: dict[int, Collective] = field(default_factory=dict)
    timeout: float | None = None
    #: Whether the backend may not tell when `call` ends. Only a peer that is behind proves a wait.
    may_have_ended: bool = False

    def calls(self) -> int:
        return self.collectives + sum(
            [*self.sent.values(), *self.received.values(), self.issued or 0]
        )

    def collective(self, number: int) -> Collective | None:
        if number not in self.recent and self.call and self.call[1] == number:
            return Collective(self.call[0])
        return self.recent.get(number)


class CallCounts(Protocol):
    """What diagnosis needs from a group."""

    #: The same on all members, and never reused.
    id: str

    def status(self) -> GroupStatus: ...


@dataclass(frozen=True)
class AgreementStatus:
    purpose: str
    members: RankSet
    #: None if all have arrived, or while a backend connects. Only dead ranks can then hold it up.
    absent: RankSet | None = None


@dataclass(frozen=True)
class Status:
    process: Process
    #: The last survey that this answers.
    survey: int = -1
    #: None if the rank has answered.
    silence: Liveness | None = None
    groups: dict[str, GroupStatus] = field(default_factory=dict)
    #: What it waits in, if anything: an agreement, or else the `call` of the group with this id.
    agreement: AgreementStatus | None = None
    waits_in: str | None = None
    #: Its verdict on a failure, if it has made no call since.
    verdict: Verdict | None = None
    departure: Departure | None = None
    #: The innermost frame of the user's code, and whether torch's code is running below it.
    where: str | None = None
    in_torch: bool = False
    # Only a monitor knows the rest.
    #: Why `where` is not known.
    unreadable: str | None = None
    #: Where the data loader's worker is that it waits for.
    worker: str | None = None
    #: The exception that it is handling.
    handling: str | None = None
    #: Seconds since any of its calls began or ended, and since one failed.
    waited: float = 0
    since_failure: float | None = None
    #: Its last collective: the group's id, and the number there.
    last_call: tuple[str, int] | None = None
    #: Slurm's name for its host, and the steps that it has finished.
    node: str = ""
    steps: int | None = None
    #: Seconds for which it has made no call, and its stack has not changed.
    still: float = 0
    #: The reason for its open `expected_wait`, and the seconds since it was last in one.
    expected: str | None = None
    since_expected: float | None = None
    #: Whether waits for it, and by it, are expected. The judge fills this in.
    excused: bool = False
    #: The steps finished and the line, if its input held NaN and no call has succeeded since.
    nan: tuple[int, str] | None = None
    #: Whether a signal has asked its host's processes to end.
    signalled: bool = False
    #: If it has left or failed after a long time without progress: its status during that time.
    earlier: "Status | None" = None

    @property
    def rank(self) -> int:
        return self.process.rank

    @property
    def group(self) -> GroupStatus | None:
        return None if self.waits_in is None else self.groups[self.waits_in]

    @property
    def call(self) -> Call | None:
        return None if self.waits_in is None else self.groups[self.waits_in].call

    @property
    def is_waiting(self) -> bool:
        return bool(self.agreement or self.waits_in)

    @property
    def has_failed(self) -> bool:
        return bool(self.verdict or (self.group and self.group.health != Health.HEALTHY))

    @property
    def has_ended(self) -> bool:
        return self.silence is not None or self.departure is not None

    @property
    def is_unknown(self) -> bool:
        """Whether not even its counts of calls are known."""
        return self.silence not in (None, Liveness.STOPPED, Liveness.GIL)


Statuses = dict[int, Status]
