"""`Verdict`: who is at fault, as data. Its English is made last, and never read back."""

from dataclasses import dataclass, field
from enum import StrEnum

from meshcore._control.identity import Process
from meshcore._util.wording import name_ranks
from meshcore.errors import CommError, CommTimeoutError, MismatchError


class Kind(StrEnum):
    #: Some ranks wait for nobody, and hold up the rest.
    ABSENT = "absent"
    DEADLOCK = "deadlock"
    #: All have made the call, with different operations.
    MISMATCH = "mismatch"
    #: All have made the same call.
    ALL_PRESENT = "all present"
    #: A connection broke, although no rank died or timed out.
    BACKEND = "backend"
    #: The watchdog tells these three from `ABSENT`.
    UNRESPONSIVE = "unresponsive"
    DIED = "died"
    ENDED = "ended"


class Cause(StrEnum):
    """Why a rank left."""

    FINISHED = "finished"
    EXCEPTION = "exception"
    EXIT_CODE = "exit code"
    SIGNAL = "signal"
    #: These two are as a rule another rank's fault.
    BROKEN_CONNECTION = "broken connection"
    TIMEOUT = "timeout"


@dataclass(frozen=True)
class Departure:
    aborted: bool
    #: The exception that the rank ended with.
    error: str | None = None
    #: Only the watchdog asks.
    cause: Cause | None = None

    def __str__(self) -> str:
        if self.error is not None:
            return f"ended with {self.error}"
        if self.cause == Cause.FINISHED:
            return "has ended, or destroyed its default group"
        return "aborted its world" if self.aborted else "closed its world, or ended"


@dataclass(frozen=True)
class Evidence:
    """What a rank at fault was doing."""

    process: Process
    silent: bool = False
    departure: Departure | None = None
    #: The call that it is in, or that it broke off.
    call: str | None = None
    broke_off: bool = False
    where: str | None = None

    def __str__(self) -> str:
        if self.silent:
            return f"{self.process} does not answer: it has died, is frozen, or is cut off."
        if self.departure:
            return f"{self.process} {self.departure}."
        if self.call:
            return f"{self.process} {'broke off' if self.broke_off else 'is in'} {self.call}."
        return f"{self.process} has not made the call" + (
            f": it is at {self.where}." if self.where else "."
        )


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    #: Those at fault, sorted.
    ranks: tuple[int, ...] = ()
    #: For the first few of them. There is none if a backend or another rank named them.
    evidence: tuple[Evidence, ...] = ()
    only_waiting: tuple[int, ...] = ()
    #: For a mismatch, the ranks that called each operation.
    calls: dict[str, list[int]] = field(default_factory=dict)
    timed_out: bool = False

    @classmethod
    def reported_in(cls, error: CommError | MismatchError) -> "Verdict":
        return cls(Kind.ABSENT, error.ranks, timed_out=isinstance(error, TimeoutError))

    def lines(self) -> list[str]:
        lines = [f"  {evidence}" for evidence in self.evidence]
        lines += [f"  {name_ranks(ranks)} called {call}." for call, ranks in self.calls.items()]
        if self.kind == Kind.ALL_PRESENT:
            lines.append(
                "  Every rank made the call, so their tensors differ or the network failed."
            )
        if self.only_waiting:
            lines.append(f"  Only waiting: {name_ranks(self.only_waiting)}.")
        return [*lines, _ADVICE[self.kind].format(ranks=name_ranks(self.ranks))]

    def as_error(self, headline: str, *, timed_out: bool = False) -> CommError:
        kind = CommTimeoutError if timed_out or self.timed_out else CommError
        return kind("\n".join([headline, *self.lines()]), ranks=self.ranks)


_COMPARE = "Run with MESHCORE_CHECK=1 to compare the calls across ranks."
_ADVICE = {
    Kind.ABSENT: "The cause lies with {ranks}: look in the log there first.",
    Kind.DEADLOCK: "These ranks wait for each other. Make their calls come in the same order.",
    Kind.MISMATCH: _COMPARE,
    Kind.ALL_PRESENT: _COMPARE,
    Kind.BACKEND: "No rank died or timed out, so the backend failed: compare the ranks' errors.",
}
