"""The messages that ranks send to each other's listeners."""

from dataclasses import dataclass, field

from meshcore._shrink.outcome import Outcome, Reason
from meshcore._shrink.roster import Contact, Roster
from meshcore._store.identity import RankSet
from meshcore._store.proposals import ErrorRecord


@dataclass(frozen=True)
class Vote:
    """One rank's call of `shrink` or `grow`."""

    rank: int
    exclude: RankSet
    #: None if the caller gave none.
    min_size: int | None
    #: The call's timeout, and how much of it has passed.
    seconds: float
    elapsed: float = 0
    #: Whether a rank that answers gets the world's timeout on top of that.
    waits_for_live_ranks: bool = False
    #: None from `shrink`. From `grow`, only rank 0's vote has any.
    newcomers: tuple[Contact, ...] | None = None
    #: Whether a majority goes on even below `min_size`, to wait for newcomers.
    accepts_fewer: bool = False


@dataclass(frozen=True)
class Application:
    """A process asks to join. It repeats this until it is admitted or refused."""

    contact: Contact
    #: What must be as in the job, by topic.
    terms: dict[str, str]
    #: Whether it was a rank of the job, and has left only to make the size fit.
    is_spare: bool = False


@dataclass(frozen=True)
class Admission:
    outcome: Outcome
    rank: int
    #: All ranks' contacts, if the newcomer is a candidate.
    contacts: tuple[Contact, ...]
    has_launchers_store: bool


@dataclass(frozen=True)
class Reception:
    """The answer to an application."""

    #: The latest that the answering rank knows. Its rank 0 takes the applications.
    roster: Roster
    #: The seconds until the newcomer should ask again.
    pause: float
    refusal: str | None = None
    admission: Admission | None = None


@dataclass(frozen=True)
class Notice:
    """A shrink has begun, so the receiver must abort its calls."""

    first_caller: int
    dead: RankSet = field(default_factory=RankSet)


@dataclass(frozen=True)
class Exclusion:
    """The receiver may not go on: an outcome has left it out, or the shrink has failed."""

    reason: Reason
    outcome: Outcome | None = None
    error: ErrorRecord | None = None


@dataclass(frozen=True)
class Question:
    #: The id of the roster that the question is about.
    roster: str
    #: Ballots are numbered, and a later one ends those before it.
    attempt: int = 0
    #: To that attempt's coordinator. A voter repeats it until the answer has a decision.
    vote: Vote | None = None
    notice: Notice | None = None
    exclusion: Exclusion | None = None
    #: To rank 0 of a new roster: the sender confirms it. This is the sender's previous rank.
    confirmation: int | None = None
    application: Application | None = None
    #: Whether a coordinator asks, because it misses this rank's vote.
    is_probe: bool = False


@dataclass(frozen=True)
class Answer:
    #: Whether the question was about the rank's current roster. If not, `attempt` means nothing.
    is_current: bool
    #: Whether the rank is known to be in a call that waits for other ranks.
    is_waiting: bool
    outcome: Outcome | None = None
    attempt: int = 0
    #: For a vote: whether the ballot is still open, or else why the shrink has failed.
    is_counting: bool = False
    error: ErrorRecord | None = None
    #: For a voter that the outcome makes a candidate: the contacts of the new world's ranks.
    contacts: tuple[Contact, ...] = ()
    #: For a confirmation: whether all have come, and the port of the new store once it is up.
    is_confirmed: bool = False
    store_port: int | None = None
    reception: Reception | None = None
    #: Whether the process waits to be admitted.
    is_applicant: bool = False
