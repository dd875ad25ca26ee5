"""`Meeting`: one collective call, whose members compare notes and then succeed or fail together."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from types import TracebackType
from typing import Any, TypeVar

from meshcore._threads import finishes, run_aside
from meshcore._wording import name_error, name_ranks
from meshcore._world import blame, verdicts
from meshcore._world.activity import pack
from meshcore._world.identity import digest
from meshcore._world.line import as_line, read_lines
from meshcore._world.presence import Presence
from meshcore._world.verdicts import Entry
from meshcore._world.vigil import Vigil
from meshcore.errors import CommError, CommTimeoutError, MeshcoreError

T = TypeVar("T")

#: Sums up all members' entries as JSON, or raises a meshcore error for all. One member runs it.
Judge = Callable[[list[Entry]], Any]

_LAST_STEP = "done"
# The store's own timer must not fire while a timeout of ours is being explained.
_STORE_MARGIN = 60.0
_MOST_REPORTERS = 8


class Meeting:
    """In each step every member makes four store calls, however many members there are.

    With no `presence` there is nobody to meet, as in a simulated world or a world of one.
    """

    def __init__(
        self,
        presence: Presence | None,
        key: str,
        introduction: Entry,
        members: Sequence[int],
        purpose: str,
        timeout: timedelta,
    ) -> None:
        self.key = key
        self.purpose = purpose
        #: Undo steps, which run if the meeting fails.
        self.rollback = contextlib.ExitStack()
        self._presence = presence if len(members) > 1 else None
        self._introduction = introduction
        self._members = members
        self._seconds = timeout.total_seconds()
        self._waiting: tuple[str, Sequence[int], str | None] | None = None
        self._ticket = 0
        #: Whom this rank blames, once the meeting has failed through another's fault.
        self.finding: blame.Finding | None = None

    def agree(
        self,
        step: str,
        same: dict[str, str] | None = None,
        *,
        among: Sequence[int] | None = None,
        offer: object = None,
        judge: Judge = lambda entries: None,
    ) -> Any:
        """Wait for the members, or those `among` them; check `same`; return what `judge` says."""
        entry = {**self._introduction, "same": same or {}, "offer": offer}
        members = self._members if among is None else among
        if self._presence is None or len(members) == 1:
            return judge([entry])
        key = self._step_key(step, among)
        line = self._presence.line
        outcome = line.start(lambda store: self._exchange(store, key, entry, len(members), judge))
        self._waiting = (self.purpose, members, key)
        try:
            self._keep_watch(outcome, self.purpose)
            verdict = line.result(outcome)
        except BaseException as error:
            # This also ends the exchange. A verdict that came just in time stands.
            standing = self._propose(key, error)
            if not isinstance(error, MeshcoreError) or standing is None:
                raise
            verdict = standing
        value = verdicts.value_of(verdict)
        self._waiting = None
        return value

    def perform(
        self, what: str, among: Sequence[int], job: Callable[[], T], undo: Callable[[T], object]
    ) -> T:
        """Run a backend's blocking `job`, and stop waiting for it if another member fails."""
        self._waiting = (what, among, None)
        try:
            if self._presence is None:
                result = job()
            else:
                outcome = run_aside("connect", job)
                try:
                    self._keep_watch(outcome, what)
                except BaseException:
                    self._presence.line.abandon_wait()
                    outcome.add_done_callback(lambda late: late.exception() or undo(late.result()))
                    raise
                result = outcome.result()
        except MeshcoreError:
            raise
        except (RuntimeError, OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise self._explain_own_failure(what, error) from error
        self._waiting = None
        self.rollback.callback(undo, result)
        return result

    def conclude(self, offer: object = None, judge: Judge = lambda entries: None) -> Any:
        """The last step, after which every member knows that all have succeeded."""
        return self.agree(_LAST_STEP, offer=offer, judge=judge)

    def describe_wait(self, store: Any) -> list[dict[str, Any]]:
        """This rank's wait, for `blame`."""
        waiting = self._waiting
        if self.finding:
            return [{"what": self.purpose, "members": [], "absent": None, "over": True}]
        if waiting is None:
            return []
        what, members, key = waiting
        absent = None if key is None else self._absent(store, key, members)
        # With nobody absent, any member's death can be the cause: the one that was to give the
        # verdict, or one that holds up a partner in an earlier step.
        packed = pack(absent) if absent else None
        return [{"what": what, "members": pack(self._members), "absent": packed}]

    def __enter__(self) -> "Meeting":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, CommError) and self._introduction["rank"] not in error.ranks:
            self.finding = blame.from_error(error) if error.ranks else None
        self._waiting = None
        if error is not None:
            with self.rollback:
                self._propose(self._step_key(_LAST_STEP), error)
        self.rollback.pop_all()

    def _step_key(self, step: str, among: Sequence[int] | None = None) -> str:
        return f"{self.key}/{step}" if among is None else f"{self.key}/{step}/{digest(among)}"

    def _exchange(self, store: Any, key: str, entry: Entry, count: int, judge: Judge) -> bytes:
        store.append(f"{key}/roll", as_line(entry))
        self._ticket = store.add(f"{key}/count", 1)
        if self._ticket < count:
            store.wait([f"{key}/verdict"], timedelta(seconds=self._seconds + _STORE_MARGIN))
            return _read(store, f"{key}/verdict")
        entries = sorted(read_lines(_read(store, f"{key}/roll")), key=lambda found: found["rank"])
        try:
            if mismatch := verdicts.disagreement(entries, f", in {self.purpose}"):
                raise mismatch
            verdict = verdicts.success(judge(entries))
        except MeshcoreError as error:
            verdict = verdicts.failure(error)
        return bytes(store.compare_set(f"{key}/verdict", "", verdict))

    @staticmethod
    def _absent(store: Any, key: str, members: Sequence[int]) -> list[int]:
        roll = read_lines(store.get(f"{key}/roll")) if store.check([f"{key}/roll"]) else []
        return sorted(set(members) - {entry["rank"] for entry in roll})

    def _keep_watch(self, outcome: "Future[Any]", what: str) -> None:
        vigil = Vigil(self._seconds)
        while not vigil.sees_end_of(outcome):
            self._raise_if_abandoned(what, vigil.left, outcome)
            if not vigil.left and not outcome.done():
                headline = f"{what} timed out after {vigil.seconds:g} s."
                raise self._inquire(headline, timed_out=True)
            if self._ticket <= _MOST_REPORTERS:
                vigil.report(self._name_awaited)

    def _name_awaited(self) -> str:
        assert self._presence
        assert self._waiting
        what, members, key = self._waiting
        if key is None:
            return f"in {what}"
        absent = self._presence.line.ask(lambda store: self._absent(store, key, members))
        return f"for {name_ranks(absent)} in {what}"

    def _raise_if_abandoned(self, what: str, patience: float, outcome: "Future[Any]") -> None:
        assert self._presence
        left, verdict = self._presence.line.ask(
            lambda store: (store.get("left"), self._last_verdict(store)), patience
        )
        if verdict:
            verdicts.value_of(verdict)
            return
        departed = set(read_lines(left)).intersection(self._members)
        if departed and not finishes(outcome, 0.1):  # They may have left because all is done.
            self._waiting = (what, sorted(departed), None)
            raise self._inquire(f"{what} cannot finish.", timed_out=False)

    def _find_fault(self) -> blame.Finding:
        assert self._presence
        own = self._presence.line.ask(self._presence.own_state)
        return blame.find_fault(own, self._presence.survey)

    def _inquire(self, headline: str, *, timed_out: bool) -> MeshcoreError:
        assert self._presence
        assert self._waiting
        _, members, key = self._waiting
        if key is not None:
            finding = self._presence.inquire_once(key, self._find_fault)
        else:
            finding = self._find_fault()
            if earlier := self._earlier_failure():
                return earlier
            if not finding["ranks"]:
                return CommTimeoutError(
                    f"{headline}\n  {name_ranks(members)} are alive, but did not all connect.\n"
                    "Check that they can reach each other: firewalls, and the network interface."
                )
        self._presence.finding = self._presence.finding or finding
        return blame.as_error(headline, finding, timed_out=timed_out)

    def _explain_own_failure(self, what: str, cause: Exception) -> MeshcoreError:
        """A backend's error here may only be the echo of another member's."""
        headline = f"{what} failed on {self._who()} ({name_error(cause)})."
        if self._presence is not None:
            finding = self._find_fault()
            if earlier := self._earlier_failure():
                return earlier
            if finding["ranks"]:
                self._presence.finding = self._presence.finding or finding
                return blame.as_error(headline, finding, timed_out=False)
        return CommError(headline, ranks=[self._introduction["rank"]])

    def _earlier_failure(self) -> MeshcoreError | None:
        assert self._presence
        verdict = self._presence.line.ask(self._last_verdict)
        return verdicts.error_in(verdict) if verdict else None

    def _last_verdict(self, store: Any) -> bytes | None:
        key = f"{self._step_key(_LAST_STEP)}/verdict"
        return store.get(key) if store.check([key]) else None

    def _who(self) -> str:
        return verdicts.name_with_hosts([self._introduction])

    def _propose(self, key: str, cause: BaseException) -> bytes | None:
        """Offer a failure as a step's verdict. Returns the one that stands, if the store is up."""
        if self._presence is None:
            return None
        if isinstance(cause, MeshcoreError) and hasattr(cause, "ranks"):
            error = cause
        else:
            error = CommError(
                f"{self._who()} gave up on {self.purpose}: {type(cause).__name__}: {cause}",
                ranks=[self._introduction["rank"]],
            )
        failure = verdicts.failure(error)
        try:
            return bytes(
                self._presence.line.ask(lambda s: s.compare_set(f"{key}/verdict", "", failure))
            )
        except CommError:
            return None


def _read(store: Any, key: str) -> bytes:
    """The value of a key that exists, in one round trip. `get` waits first, and so takes two."""
    return bytes(store.compare_set(key, "never the value", ""))
