"""`Bus`: how a job's monitors, and `meshcore status`, talk through the job's store.

Messages go into numbered keys, and each monitor waits on the next. So none has to poll.
A monitor reads only what is written after it has connected, and never an earlier attempt's keys.
"""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import msgspec

from meshcore._diagnosis.status import Status, Statuses
from meshcore._diagnosis.stragglers import Arrivals, ClockOffset
from meshcore._diagnosis.verdict import Kind
from meshcore._store.identity import Process, RankSet
from meshcore._store.liveness import Liveness
from meshcore._store.socket_store import SocketStore
from meshcore._util.sockets import is_loopback
from meshcore._watchdog.messages import StoreAddress
from meshcore._watchdog.report import ReportEntry
from meshcore._watchdog.timeouts import TIMEOUTS

#: A verdict's kind and ranks.
Fault = tuple[Kind, tuple[int, ...]]

#: A change to what the keys hold needs a new number: `meshcore status` may be of another release.
PREFIX = "meshcore/watchdog/2"
_CLOCK_STEP, _CLOCK_READINGS = 0.001, 5


class Request(msgspec.Struct, frozen=True, tag=True):
    """A monitor asks for a verdict."""

    sender: str
    #: Whether a rank has failed. If not, a rank waits, or its wait has ended.
    ending: bool


class Survey(msgspec.Struct, frozen=True, tag=True):
    sender: str
    #: For `meshcore status`, how many of each rank's last calls it wants the times of. Whoever
    #: asks for none is the judge from then on.
    arrivals: int = 0
    #: A message that equals an earlier one would be taken for posted already.
    nonce: int = msgspec.field(default_factory=time.monotonic_ns)


class Timing(msgspec.Struct, frozen=True, tag=True):
    """The judge asks only for the times of each rank's last calls, which disturbs no rank."""

    sender: str
    arrivals: int
    nonce: int = msgspec.field(default_factory=time.monotonic_ns)


class Collect(msgspec.Struct, frozen=True, tag=True):
    """The judge asks for the evidence."""

    sender: str
    #: The ranks whose native stacks are wanted, and whether a failed rank is waiting to exit.
    native: tuple[int, ...]
    ending: bool
    nonce: int = msgspec.field(default_factory=time.monotonic_ns)


class Announcement(msgspec.Struct, frozen=True, tag=True):
    """A line of the report, for the ranks' `on_fault`."""

    sender: str
    entry: ReportEntry
    #: The ranks whose monitors have answered. An abort waits for these.
    answering: RankSet
    nonce: int = msgspec.field(default_factory=time.monotonic_ns)


class Known(msgspec.Struct, frozen=True):
    """What has been announced."""

    #: The last hang, unless it was resolved, and whether ranks still wait in it.
    hang: Fault | None = None
    is_waiting: bool = False
    #: The ranks that were blamed for the job's failure.
    ending: tuple[int, ...] | None = None
    #: Whether a signal has come while the job was hanging.
    terminated: bool = False
    #: Whether the last survey found long waits that were expected.
    has_expected_waits: bool = False


class Outcome(msgspec.Struct, frozen=True, tag=True):
    sender: str
    known: Known
    ending: bool = False
    #: The judge will look again by itself, within this many seconds.
    again_within: float = 0
    abort: bool = False
    nonce: int = msgspec.field(default_factory=time.monotonic_ns)


Message = Request | Survey | Timing | Collect | Announcement | Outcome


@dataclass(frozen=True)
class Answer:
    statuses: list[Status] = field(default_factory=list)
    arrivals: list[Arrivals] = field(default_factory=list)
    #: An encoded `EvidenceFile`.
    evidence: bytes = b""
    #: For `gather`: how many ranks this answers for.
    ranks: int = 0


@dataclass(frozen=True)
class _Move:
    """Where a job's keys are since it shrank. The host is empty if it is the same."""

    host: str
    port: int
    scope: str


class Bus:
    """Its methods raise `OSError` if the store is gone, and `TimeoutError` if it is silent."""

    def __init__(self, host: str, port: int, scope: str = "") -> None:
        prefix = f"{PREFIX}/{scope}" if scope else PREFIX
        connected = socket.create_connection((host, port), TIMEOUTS.store_call)
        self._store = SocketStore.over(connected).with_prefix(prefix)
        self._next = self._first_final_statuses = 0

    @classmethod
    def find(cls, host: str, port: int) -> "Bus":
        """Connect to where the job that had this address is now."""
        with contextlib.closing(cls(host, port)) as bus:
            move = bus._get("move", _Move | None) or _Move("", port, "")
        return cls(move.host or host, move.port, move.scope)

    def close(self) -> None:
        self._store.close()

    def job_size(self) -> int | None:
        size: int | None = self._get("size", int | None)
        return size

    def subscribe(self) -> None:
        self._next = self._get("head", int | None) or 0
        while self._store.contains(f"message/{self._next}"):
            self._next += 1
        self._first_final_statuses = self._get("final statuses", int | None) or 0

    def job_token(self) -> str:
        """A random name that all monitors on this store agree on."""
        return self._store.set_once("token", os.urandom(8).hex()).hex()

    def register_ranks(self, statuses: Iterable[Status]) -> None:
        """Leave the statuses that stand in for these ranks' if their host stops answering."""
        self._store.set_many({f"rank/{s.rank}": msgspec.json.encode(s) for s in statuses})

    def count_saved(self, announcement: Announcement, ranks: int) -> int:
        """Add to the ranks that an abort no longer waits for, and return their number."""
        return self._store.add(f"saved/{announcement.nonce}", ranks)

    def announce_job(self, size: int, address: StoreAddress, *, has_rank_zero: bool) -> None:
        """Let `meshcore status` find the job, also by the address that it had before a shrink."""
        self._set("size", size)
        if not has_rank_zero:
            return
        host = "" if is_loopback(address.host) else address.host
        move = _Move(host, address.port, address.scope) if address.scope else None
        self._set("move", move)
        for place in filter(None, [(address.host, address.port), address.earlier] if move else []):
            with contextlib.suppress(OSError), contextlib.closing(Bus(*place)) as bus:
                bus._set("move", move)
                bus.job_size()  # A write is not acknowledged. This returns once it has landed.

    def receive(
        self, seconds: float, interrupt: socket.socket | None
    ) -> tuple[int, Message] | None:
        """The next message, with its number."""
        key = f"message/{self._next}"
        if not self._store.wait(key, seconds, interrupt):
            return None
        self._next += 1
        try:
            return self._next - 1, msgspec.json.decode(self._store.get(key), type=Message)
        except msgspec.MsgspecError:  # Any client can write there.
            return None

    def post(self, message: Message, *, only_if_next: bool = False) -> int | None:
        """Returns its number. With `only_if_next`, an unread message prevents the post."""
        raw, number = msgspec.json.encode(message), self._next
        while self._store.set_once(f"message/{number}", raw) != raw:
            if only_if_next:
                return None
            number += 1
        self._set("head", number)
        return number

    def answer(self, number: int, answer: Answer) -> None:
        self._append(f"answers/{number}", answer)

    def leave_final_statuses(self, statuses: Iterable[Status]) -> None:
        """Leave these for the surveys that come after this monitor has ended."""
        self._append("final statuses", Answer(list(statuses)))
        self.job_size()

    def withdraw_final_statuses(self, ranks: Iterable[int]) -> None:
        """Ranks that had closed their default group may have made another on the same store."""
        if self._first_final_statuses:
            self.leave_final_statuses(
                Status(Process(rank), silence=Liveness.NO_ANSWER) for rank in ranks
            )

    def collect(
        self,
        number: int,
        size: int,
        own: Statuses,
        grace: float = TIMEOUTS.answers,
        pause: Callable[[float], None] = time.sleep,
    ) -> tuple[Statuses, list[Arrivals]]:
        """A survey's answers. Only the pauses count as time, and not a slow store."""
        statuses, arrivals = dict(own), list[Arrivals]()
        final_statuses: Statuses = {}
        read, final_statuses_read = 0, self._first_final_statuses
        waited, extension = 0.0, grace / 2
        while len(statuses.keys() | final_statuses.keys()) < size and waited < grace:
            pause(step := _next_pause(waited))
            waited += step
            answers, read = self._take(f"answers/{number}", read, delete=True)
            for answer in answers:
                _merge(statuses, answer.statuses, size)
                arrivals += answer.arrivals
            if answers:  # While they still come, the rest may be on their way.
                grace = max(grace, waited + extension)
            if waited > TIMEOUTS.final_statuses:
                answers, final_statuses_read = self._take(
                    "final statuses", final_statuses_read, delete=False
                )
                final_statuses |= {
                    s.rank: s for a in answers for s in a.statuses if 0 <= s.rank < size
                }
                final_statuses = {
                    r: s for r, s in final_statuses.items() if s.silence != Liveness.NO_ANSWER
                }
        found = final_statuses | statuses
        return found | self._registered([r for r in range(size) if r not in found]), arrivals

    def gather(
        self, number: int, ranks: int, grace: float, pause: Callable[[float], None] = time.sleep
    ) -> Iterator[Answer]:
        """The answers to a `Timing` or a `Collect`, until they cover this many ranks."""
        read, waited = 0, 0.0
        while ranks > 0 and waited < grace:
            pause(step := _next_pause(waited))
            waited += step
            answers, read = self._take(f"answers/{number}", read, delete=True)
            ranks -= sum(answer.ranks for answer in answers)
            yield from answers

    def show_clock(self, seconds: float) -> None:
        """Keep writing this host's time. The store has no clock of its own to compare others by."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self._set("clock", time.time_ns() // 1000)
            time.sleep(_CLOCK_STEP)

    def read_clock(self) -> ClockOffset | None:
        """A time that is new in one reading was written after the reading before it began."""
        offsets, last, began = [], None, 0
        for _ in range(_CLOCK_READINGS):
            asked, shown = time.time_ns() // 1000, self._get("clock", int | None)
            now = time.time_ns() // 1000
            if shown and last and shown != last:
                offsets.append(ClockOffset(now - shown, 2 * (now - began)))
            last, began = shown, asked
            time.sleep(_CLOCK_STEP)
        return min(offsets, key=lambda offset: offset.error, default=None)

    def _registered(self, silent: list[int]) -> Statuses:
        statuses = {rank: Status(Process(rank), silence=Liveness.NO_ANSWER) for rank in silent}
        for raw in filter(None, self._store.get_many([f"rank/{rank}" for rank in silent])):
            if (status := msgspec.json.decode(raw, type=Status)).rank in statuses:
                statuses[status.rank] = status
        return statuses

    def _set(self, key: str, value: object) -> None:
        self._store.set(key, msgspec.json.encode(value))

    def _get(self, key: str, kind: Any) -> Any:
        return msgspec.json.decode(self._store.get_if_set(key) or b"null", type=kind)

    def _append(self, key: str, answer: Answer) -> None:
        self._set(f"{key}/{self._store.add(key, 1) - 1}", answer)

    def _take(self, key: str, start: int, *, delete: bool) -> tuple[list[Answer], int]:
        """The answers from `start` on, up to the first that has been counted but not written."""
        keys = [f"{key}/{index}" for index in range(start, self._get(key, int | None) or 0)]
        found = list(takewhile(bool, self._store.get_many(keys)))
        if delete and found:
            self._store.delete(keys[: len(found)])
        return [msgspec.json.decode(raw, type=Answer) for raw in found], start + len(found)


def _next_pause(waited: float) -> float:
    return min(0.005 + waited / 4, 0.1)


def _merge(statuses: Statuses, new: list[Status], size: int) -> None:
    """After a restart or a renumbering, a monitor may still report a rank that it had before."""
    for status in new:
        old = statuses.get(status.rank)
        if 0 <= status.rank < size and (old is None or (old.has_ended and not status.has_ended)):
            statuses[status.rank] = status
