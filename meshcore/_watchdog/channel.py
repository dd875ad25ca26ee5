"""`Channel`: the keys through which a job's watchdogs, and `meshcore status`, reach one another.

Each rank waits on a key of its own, so a healthy job sends nothing. Nothing here imports torch.
"""

import contextlib
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from meshcore._control.codec import decode, encode
from meshcore._control.identity import Process
from meshcore._diagnosis.status import Status
from meshcore._diagnosis.stragglers import ClockOffset
from meshcore._torch.store_socket import StoreSocket

T = TypeVar("T")

#: A change to what the keys hold needs a new number: `meshcore status` may be of another release.
PREFIX = "meshcore/watchdog/1"
#: Seconds for which a store may be silent, and a rank.
STORE_TIMEOUT, GRACE = 2.0, 2.0
_GRACE_PER_RANK = 0.001
# A departure may be an earlier attempt's, from a rank whose successor has yet to speak.
_GRACE_FOR_DEPARTED = 0.3
_CLOCK_STEP, _CLOCK_READINGS = 0.001, 5


class Store(Protocol):
    """As `StoreSocket`."""

    def set_many(self, keys: Sequence[str], value: bytes) -> None: ...
    def append(self, key: str, value: bytes) -> None: ...
    def add(self, key: str, amount: int) -> int: ...
    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes: ...
    def delete_key(self, key: str) -> None: ...
    def get_many(self, keys: Sequence[str]) -> list[bytes]: ...
    def wait(self, key: str, seconds: float, interrupt: socket.socket | None) -> bool: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Move:
    """Where a job's keys are since it shrank. Ranks that were left out keep the old `scope`."""

    #: Empty for the same host.
    host: str
    port: int
    scope: str


def connect(address: tuple[str, int], scope: str = "") -> Store:
    prefix = f"{PREFIX}/{scope}" if scope else PREFIX
    return StoreSocket(socket.create_connection(address, STORE_TIMEOUT), prefix)


def find_job(address: tuple[str, int]) -> Store:
    """Connect to where the job that had this address is now."""
    with contextlib.closing(connect(address)) as store:
        move = Channel(store).get("move", Move) or Move("", address[1], "")
    return connect((move.host or address[0], move.port), move.scope)


def leave_move(address: tuple[str, int], move: Move) -> None:
    with contextlib.suppress(OSError), contextlib.closing(connect(address)) as store:
        channel = Channel(store)
        channel.put("move", move)
        channel.surveys()


class Channel:
    """Its methods raise `OSError` if the store is gone, and `TimeoutError` if it is silent."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def put(self, key: str, value: object) -> None:
        self.store.set_many([key], encode(value).encode())

    def get(self, key: str, kind: type[T]) -> T | None:
        return self.get_each([key], kind)[0]

    def get_each(self, keys: Sequence[str], kind: type[T]) -> list[T | None]:
        found = self.store.get_many(keys)
        return [None if raw in (b"", b"null\n") else decode(raw, kind) for raw in found]

    def swap(self, key: str, old: T | None, new: T) -> bool:
        """Write `new` if the key still holds `old`, where None stands for no key."""
        expected, value = b"" if old is None else encode(old).encode(), encode(new).encode()
        return self.store.compare_set(key, expected, value) == value

    def surveys(self) -> int:
        """How many have begun. A round trip, so it also ensures that earlier writes have landed."""
        return self.store.add("surveys", 0)

    def wake(self, ranks: Iterable[int]) -> None:
        self.store.set_many([f"ask/{rank}" for rank in ranks], b"1")

    def is_woken(self, rank: int, seconds: float, interrupt: socket.socket | None) -> bool:
        if woken := self.store.wait(f"ask/{rank}", seconds, interrupt):
            self.store.delete_key(f"ask/{rank}")
        return woken

    def show_clock(self, seconds: float) -> None:
        """Keep writing this host's time. The store has no clock of its own to compare others by."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.put("clock", time.time_ns() // 1000)
            time.sleep(_CLOCK_STEP)

    def read_clock(self) -> ClockOffset | None:
        """A time that is new in one reading was written after the reading before it began."""
        offsets, last, began = [], None, 0
        for _ in range(_CLOCK_READINGS):
            asked, shown = time.time_ns() // 1000, self.get("clock", int)
            now = time.time_ns() // 1000
            if shown and last and shown != last:
                offsets.append(ClockOffset(now - shown, 2 * (now - began)))
            last, began = shown, asked
            time.sleep(_CLOCK_STEP)
        return min(offsets, key=lambda offset: offset.error, default=None)

    def survey(
        self, ranks: Iterable[int], pause: Callable[[float], None], grace: float = GRACE
    ) -> dict[int, Status]:
        """Fresh statuses. Only pauses count as time, so a slow store makes no rank look silent."""
        silent, found = list(ranks), dict[int, Status]()
        number, waited, patience = self.store.add("surveys", 1), 0.0, grace / 2
        self.wake(silent)
        while silent and waited < grace:
            pause(step := min(0.005 + waited / 4, 0.2, grace - waited + 0.001))
            waited += step
            fetched = self.get_each([f"status/{rank}" for rank in silent], Status)
            found |= {
                r: status or Status(Process(r)) for r, status in zip(silent, fetched, strict=True)
            }
            dead = _proved_dead(found, number)
            asked, silent = (
                len(silent),
                [
                    rank
                    for rank in silent
                    if found[rank].survey < number
                    and rank not in dead
                    and not (found[rank].departure and waited > _GRACE_FOR_DEPARTED)
                ],
            )
            if len(silent) < asked:  # While answers still come, the rest may be on their way.
                grace = max(grace, waited + patience)
        dead = _proved_dead(found, number)
        for rank, status in found.items():
            if status.survey < number and not status.departure:
                found[rank] = Status(status.process, silent=True, terminated=status.terminated)
        return found | {rank: replace(found[rank], dead=True) for rank in dead}


def grace_for(size: int) -> float:
    return GRACE + _GRACE_PER_RANK * size


def _proved_dead(statuses: Mapping[int, Status], survey: int) -> set[int]:
    """By ranks on the same host. After SIGTERM, all that had it must have seen the death before."""
    witnesses = defaultdict(list)
    for status in statuses.values():
        if status.survey >= survey:
            witnesses[status.process.host_id].append(status)
    dead: set[tuple[int, int]] = set()
    for host in witnesses.values():
        signalled = [set(status.gone.items()) for status in host if status.terminated]
        dead |= (
            set.intersection(*signalled)
            if signalled
            else {gone for status in host for gone in status.gone.items()}
        )
    return {rank for rank, pid in dead if rank in statuses and statuses[rank].process.pid == pid}
