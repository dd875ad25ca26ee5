"""What ranks ask one another directly, since the store may be gone."""

from dataclasses import dataclass, field
from enum import Enum, auto

from meshcore._control.identity import RankSet
from meshcore._control.proposals import ErrorRecord
from meshcore._shrink.roster import Outcome, Reason


@dataclass(frozen=True)
class Notice:
    """A shrink has begun, and the rank is to leave its calls."""

    first_caller: int
    dead: RankSet = field(default_factory=RankSet)


@dataclass(frozen=True)
class Dismissal:
    """The rank may not go on: it was left out of an outcome, or the shrink was refused."""

    reason: Reason
    outcome: Outcome | None = None
    refusal: ErrorRecord | None = None


@dataclass(frozen=True)
class Question:
    #: The id of the roster that it is about.
    roster: str
    #: Ballots are numbered, and a later one ends those before it.
    attempt: int = 0
    opens_ballot: bool = False
    notice: Notice | None = None
    dismissal: Dismissal | None = None


@dataclass(frozen=True)
class Answer:
    #: Whether the roster in question is the rank's present one. If not, the numbers mean nothing.
    current: bool
    #: Whether the rank is in a call that waits for others.
    waiting: bool
    outcome: Outcome | None = None
    attempt: int = 0
    #: The ports of the stores that it hosts: for that attempt, and for the roster's world.
    ballot_port: int | None = None
    world_port: int | None = None


class Absence(Enum):
    #: Its own host says that it no longer listens.
    DEAD = auto()
    SILENT = auto()


Reply = Answer | Absence
