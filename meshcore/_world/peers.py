"""`Peers`: a world's dealings with the other ranks, apart from the data that backends carry."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from meshcore._comm.channel import Channel
from meshcore._threads import run_aside
from meshcore._torch import stores
from meshcore._wording import name_error
from meshcore._world import activity, blame
from meshcore._world.identity import digest, introduction
from meshcore._world.join import Seat
from meshcore._world.line import Line
from meshcore._world.meeting import Meeting
from meshcore._world.presence import Presence, State
from meshcore._world.verdicts import Entry
from meshcore.errors import CommError, MismatchError

_log = logging.getLogger("meshcore")

# A stuck stream is explained this long before its timeout, when the watchdog ends the process.
_DIAGNOSIS_LEAD = 20.0


class Peers:
    """Until `connect` there are none: meetings are trivial, and failures go unexplained."""

    def __init__(self, rank: int, channels: Callable[[], list[Channel]]) -> None:
        self.rank = rank
        self._introduction = introduction(rank)
        self.index_on_host = 0
        self.one_host = True
        self._channels = channels
        self._presence: Presence | None = None
        self._private_store: Any = None
        self._meetings_held: Counter[str] = Counter()
        self._meeting: Meeting | None = None
        self._calls_at_failure: int | None = None
        self._thread = threading.get_ident()
        self._crash: BaseException | None = None
        self._leaving = threading.Event()
        self._watching_streams = False

    def connect(self, line: Line, seat: Seat, size: int) -> None:
        self.rank, self.index_on_host, self.one_host = seat.rank, seat.index_on_host, seat.one_host
        self._introduction["rank"] = seat.rank
        self._presence = Presence(line, self._introduction, size, self._describe_activity)

    @property
    def master_addr(self) -> str | None:
        address = self._presence.line.address if self._presence else None
        return address[0] if address else None

    @property
    def met_with_failure(self) -> bool:
        return bool(self._presence and (self._presence.finding or self._presence.line.loss))

    def store(self, prefix: str) -> Any:
        """A part of the store that nothing else in this or any earlier world uses."""
        if self._presence is not None:
            return stores.prefixed(prefix, self._presence.line.for_waiting())
        self._private_store = self._private_store or stores.private_store()
        return stores.prefixed(prefix, self._private_store)

    @contextlib.contextmanager
    def meet(self, members: Sequence[int], purpose: str, timeout: timedelta) -> Iterator[Meeting]:
        """The same members attend the same meetings, so their own count of them names each."""
        party = digest(activity.pack(members if isinstance(members, range) else sorted(members)))
        self._meetings_held[party] += 1
        key = f"meeting/{party}/{self._meetings_held[party]}"
        with self._attend(key, members, purpose, timeout) as meeting:
            yield meeting

    @contextlib.contextmanager
    def _attend(
        self, key: str, members: Sequence[int], purpose: str, timeout: timedelta
    ) -> Iterator[Meeting]:
        self._meeting = meeting = Meeting(
            self._presence, key, self._introduction, members, purpose, timeout
        )
        self._calls_at_failure = None
        try:
            with meeting:
                yield meeting
        finally:
            if meeting.finding:
                self._calls_at_failure = self._calls_made()
            else:
                self._meeting = None

    def _calls_made(self) -> int:
        return sum(
            c.ledger.calls() + (c.connection.operations_issued() or 0) for c in self._channels()
        )

    def _meeting_in_force(self) -> Meeting | None:
        """A failed meeting explains this rank's absence elsewhere, until it makes another call."""
        meeting, calls = self._meeting, self._calls_at_failure
        return meeting if calls is None or calls == self._calls_made() else None

    def _describe_activity(self, store: Any) -> State:
        state = activity.describe_groups(self._channels())
        if meeting := self._meeting_in_force():
            state["waits"][:0] = meeting.describe_wait(store)
            if meeting.finding:
                state["finding"] = meeting.finding
        return {**state, **activity.describe_position(self._thread, self._crash)}

    def explain(self, channel: Channel, error: CommError) -> CommError:
        """Trace a failed call to its cause. Aborting the group wakes the other members."""

        def abort() -> None:
            with contextlib.suppress(RuntimeError, OSError):
                channel.connection.abort()

        if self._presence is None or len(channel.ledger.ranks) == 1:
            abort()
            return error
        try:
            finding = self._presence.inquire_once(
                channel.ledger.id, lambda: self._find_fault(channel), first=abort
            )
        except CommError as loss:
            kind = type(loss if isinstance(loss, TimeoutError) else error)
            return kind(f"{error}\n{loss}", ranks=loss.ranks)
        self._presence.finding = self._presence.finding or finding
        return blame.as_error(str(error), finding, timed_out=isinstance(error, TimeoutError))

    def take_note(self, error: CommError | MismatchError) -> None:
        if self._presence is not None and self._presence.finding is None:
            self._presence.finding = blame.from_error(error, dead=type(error) is CommError)

    def _find_fault(self, channel: Channel) -> blame.Finding:
        assert self._presence
        own = self._presence.line.ask(self._presence.own_state)
        own["waits"] = [wait for wait in own["waits"] if wait.get("group") == channel.ledger.id]
        if not own["waits"]:  # A slow stream has caught up.
            return {"ranks": [], "lines": [], "timed_out": False}
        return blame.find_fault(own, self._presence.survey)

    def compare(self, channel: Channel, claim: dict[str, Any]) -> None:
        """`MESHCORE_CHECK`: compare the next collective call through the store."""
        ledger = channel.ledger
        ledger.checks += 1
        if self._presence is None:
            if ledger.checks == 1:
                _log.warning("MESHCORE_CHECK needs meshcore.init() on all ranks before from_group.")
            return
        key, old = (f"check/{ledger.id}/{n}" for n in (ledger.checks, ledger.checks - 2))
        purpose = f"{claim['same']['operation']} on {ledger.describe()}"
        try:
            with self._attend(key, ledger.ranks, purpose, channel.connection.timeout) as meeting:
                meeting.agree(
                    "done",
                    claim["same"],
                    offer=claim["counts"],
                    judge=lambda entries: _check_counts(entries, ledger.ranks),
                )
        except CommError as error:
            channel.ending = error
            raise
        if ledger.checks > 2 and self.rank == ledger.ranks[0]:
            keys = [f"{old}/done/{name}" for name in ("roll", "count", "verdict")]
            self._presence.line.ask(lambda store: list(map(store.delete_key, keys)))

    def watch_streams(self) -> None:
        """Start logging why a device is stuck. No call of ours is there to raise it."""
        if self._presence is not None and not self._watching_streams:
            self._watching_streams = True
            run_aside("streams", self._log_stuck_streams)

    def _log_stuck_streams(self) -> None:
        reported = set()
        while not self._leaving.wait(0.5):
            for channel in self._channels():
                seconds = channel.connection.timeout.total_seconds()
                age = max(seconds - _DIAGNOSIS_LEAD, seconds / 2)
                call = None if channel.ending else channel.connection.unfinished_call(age)
                if call and (channel.ledger.id, call) not in reported:
                    reported.add((channel.ledger.id, call))
                    self._log_stuck(
                        channel, f"{call[0]} on {channel.ledger.describe()}", call[1], age
                    )

    def _log_stuck(self, channel: Channel, what: str, number: int, age: float) -> None:
        assert self._presence
        subject = f"{channel.ledger.id}/stuck/{number or f'message of {self.rank}'}"
        try:
            lines = self._presence.inquire_once(subject, lambda: self._find_fault(channel))["lines"]
        except CommError as loss:
            lines = [str(loss)]
        seconds = channel.connection.timeout.total_seconds()
        headline = f"{what} is unfinished after {age:g} s. The job will be ended at {seconds:g} s."
        _log.error("\n".join([headline, *lines]))

    def announce_departure(self, crash: BaseException | None, *, abort: bool) -> None:
        """From now on, tell whoever asks that this rank is leaving, and why."""
        self._leaving.set()
        # Aborting a group can count as a call.
        self._meeting, self._calls_at_failure = self._meeting_in_force(), None
        if self._presence is not None:
            self._crash = crash
            reason = "aborted its world" if abort else "closed its world, or ended"
            if crash is not None:
                reason = f"ended with {name_error(crash).rstrip('.')}"
            self._presence.departure = reason

    def leave(self, linger: float | None, on_delay: Callable[[], None]) -> None:
        if self._presence is not None:
            self._presence.leave(linger, on_delay)
        self._crash = None


def _check_counts(entries: list[Entry], ranks: Sequence[int]) -> None:
    """In an all_to_all, what each member sends another must be what that one expects."""
    offers = {entry["rank"]: entry["offer"] for entry in entries}
    if entries[0]["offer"] is None:
        return
    for i, sender in enumerate(ranks):
        for j, receiver in enumerate(ranks):
            sent, expected = offers[sender][1][j], offers[receiver][0][i]
            if sent != expected:
                raise MismatchError(
                    f"ranks disagree on the splits of an all_to_all.\n  rank {sender} sends "
                    f"{sent} elements to rank {receiver}, which expects {expected}.\n"
                    "Each rank's out_splits must hold what the others' in_splits give it.",
                    ranks={sender, receiver},
                )
