"""`Verdict`: the ranks at fault, as data. `wording.py` turns it into text, which no code parses."""

from dataclasses import dataclass
from enum import StrEnum

from meshcore._store.identity import Process, RankSet
from meshcore._store.liveness import Liveness
from meshcore.errors import CommError, MismatchError


class Kind(StrEnum):
    """The manual's page on the watchdog explains each."""

    ABSENT = "absent"
    UNRESPONSIVE = "unresponsive"
    DIED = "died"
    ENDED = "ended"
    MISMATCH = "mismatch"
    DEADLOCK = "deadlock"
    ALL_PRESENT = "all present"
    BACKEND = "backend"
    NAN = "nan"
    UNDECIDED = "undecided"


#: With these kinds, the ranks at fault may still arrive.
LATE = (Kind.ABSENT, Kind.UNRESPONSIVE)


class Cause(StrEnum):
    """Why a rank left."""

    CLOSED = "closed"
    ABORTED = "aborted"
    EXCEPTION = "exception"
    EXIT_CODE = "exit code"
    #: It was asked to end, by SIGTERM or Ctrl-C.
    TERMINATED = "terminated"
    DIED = "died"


@dataclass(frozen=True)
class Departure:
    cause: Cause
    #: The exception, the exit code or the signal. A death's signal is not always known.
    detail: str | None = None
    out_of_memory: bool = False
    #: By its host's clock. Only a monitor notes it.
    time: float = 0


@dataclass(frozen=True)
class Activity:
    """What a rank is doing, as far as a verdict shows it. The fields are those of `Status`."""

    silence: Liveness | None = None
    departure: Departure | None = None
    #: The call that it is in or has abandoned. In a mismatch or after a death, an earlier one.
    call: str | None = None
    abandoned: bool = False
    where: str | None = None
    unreadable: str | None = None
    worker: str | None = None
    handling: str | None = None
    waits_for: RankSet | None = None
    expected: str | None = None
    #: If its input held NaN: how many steps it had finished.
    nan_step: int | None = None


@dataclass(frozen=True)
class Evidence:
    """Ranks that are doing the same thing."""

    ranks: RankSet
    first: Process
    hosts: str
    activity: Activity


@dataclass(frozen=True)
class Wait:
    """The call that waits directly for the ranks at fault."""

    ranks: RankSet
    call: str
    where: str | None
    seconds: float
    timeout: float | None
    failed: bool


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    #: The ranks at fault, sorted.
    ranks: tuple[int, ...] = ()
    #: The ranks at fault come first. It is empty if a backend or another rank named them.
    evidence: tuple[Evidence, ...] = ()
    only_waiting: tuple[int, ...] = ()
    wait: Wait | None = None
    timed_out: bool = False

    @classmethod
    def reported_in(cls, error: CommError | MismatchError) -> "Verdict":
        return cls(Kind.ABSENT, error.ranks, timed_out=isinstance(error, TimeoutError))
