"""The first handshake, which gives a world its own generation of keys on a store that is reused.

Rank 0 opens a new generation, the other ranks post their arrival in it, and rank 0 decides. If
rank 0 dies first, the next attempt's rank 0 sends the ranks that wait there to its own generation.
So no rank reads an earlier attempt's keys, and nothing depends on a launcher's restart count.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Protocol, TypeVar

from meshcore._store import file_limit
from meshcore._store.assignment import RankAssignment, assign_ranks, duplicate_rank_error
from meshcore._store.client import DEPARTED, StoreClient, StoreOwner, poll_interval
from meshcore._store.codec import decode, decode_lines, encode
from meshcore._store.identity import Process
from meshcore._store.interface import Store
from meshcore._store.proposals import Decision, Proposal, decode_proposals, mismatch
from meshcore._util.deadline import MAX_RANKS_THAT_LOG, Deadline
from meshcore._util.formatting import format_error, format_ranks
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommError, CommTimeoutError, LaunchError, MeshcoreError, MismatchError

T = TypeVar("T")
#: If it has a value, that is a later rank 0, which has taken over.
_Decision = Decision[Process]


class Introductions(Protocol):
    """Data that ranks exchange as they join, in no round of its own. Neither method may raise."""

    def offer(self, store_host: str | None) -> str:
        """This rank's part. It is asked for again if the world moves to another store."""

    def combine(self, offers: list[tuple[Process, str]]) -> dict[str, str]:
        """On rank 0, given all parts by final rank: the keys to set in the world's store."""


@dataclass(frozen=True)
class JoinRequest:
    rank: int
    size: int
    job_id: str | None = None
    placement: str = "rank"
    #: Further values that must be equal on all ranks, by topic.
    same: dict[str, str] = field(default_factory=dict)
    #: How many connections each rank will hold to the store.
    connections: int = file_limit.CONNECTIONS_PER_RANK
    introductions: Introductions | None = None


@dataclass(frozen=True)
class _Arrival:
    size: int
    introduction: str = ""


@dataclass(frozen=True)
class _Opening:
    size: int
    #: Whether the store ends with this generation's world.
    is_only_generation: bool


class GenerationOverError(Exception):
    """The store belongs to a world that is over. The next one may come on the same port."""


class Rendezvous:
    def __init__(self, client: StoreClient, request: JoinRequest, deadline: Deadline) -> None:
        self._client, self._request, self._deadline = client, request, deadline
        self._process = Process.current(request.rank)
        self._generation = 0
        self.has_posted = False
        client.poll_interval = poll_interval(request.size)

    def lead(self, *, prefer_loopback: bool = False) -> RankAssignment:
        """Rank 0's part."""
        request, address = self._request, self._client.address
        job_id = encode(request.job_id)
        self._check_job(self._call(lambda store: store.set_once("job", job_id)))
        if address:
            shortage = file_limit.raise_hosts_limit(address[1], request.size, request.connections)
            if shortage:
                self.reject(shortage)
        self._generation = self._call(self._open_generation)
        self._post_arrival(request.size)
        full = self._start_waiting("full")
        try:
            decision = self._await_arrivals(full, prefer_loopback)
        except BaseException as error:
            self._withdraw(error)
            raise
        finally:
            if not full.done():  # End the thread that waits.
                with contextlib.suppress(CommError):
                    self._client.call(lambda store: store.set(self._key("full"), "1"))
        if decision.error or prefer_loopback:
            self._await_readers(decision)
        return self._accept(decision)

    def follow(self) -> RankAssignment:
        """Every other rank's part."""
        self._generation = max(self._call(lambda store: store.add("generations", 0)), 1)
        while True:
            opening = decode(self._await("open"), _Opening)
            owner, is_decided = self._call(self._read_generation)
            self._check_job(owner)
            if not is_decided:
                position = self._post_arrival(opening.size)
                try:
                    decision = decode(self._await("decision"), _Decision)
                except BaseException as error:
                    self._withdraw(error)
                    raise
                was_counted = position <= opening.size or decision.error
                if was_counted and decision.value is None:
                    return self._accept(decision)
            if opening.is_only_generation:
                raise self._explain_late_arrival()
            self._generation += 1

    def reject(self, error: LaunchError) -> NoReturn:
        """In place of `lead`, make all ranks raise `error`.

        The store may end with rank 0, which therefore stays while others come to read the error.
        """
        key, client = _rejection_key(self._request.size), self._client
        readers, grace = 0, self._grace()
        with contextlib.suppress(CommError):
            client.call(lambda store: store.set(key, encode(str(error))))
            client.call(self._open_generation)  # This wakes the ranks that wait for it.
            while readers < self._request.size - 1 and grace.remaining:
                grace.back_off()
                count = client.call(lambda store: store.add(f"{key}/readers", 0))
                if count > readers:
                    readers, grace = count, self._grace()
        raise error

    def has_later_generation(self) -> bool:
        return self._call(lambda store: store.add("generations", 0)) > self._generation

    def _key(self, name: str) -> str:
        return f"{self._generation}/{name}"

    def _call(self, request: Callable[[Store], T]) -> T:
        return self._client.call(request, self._deadline.remaining)

    def _read(self, name: str) -> bytes:
        return self._call(lambda store: store.get_if_set(self._key(name)))

    def _grace(self) -> Deadline:
        return Deadline(TIMEOUTS.late_arrivals, self._deadline.clock)

    def _arrivals(self) -> list[Proposal[_Arrival]]:
        return decode_proposals(self._read("arrivals"), _Arrival)

    def _open_generation(self, store: Store) -> int:
        number = store.add("generations", 1)
        opening = encode(_Opening(self._request.size, self._client.owner is StoreOwner.WORLD))
        if number > 1:
            store.set_once(f"{number - 1}/decision", encode(Decision(self._process)))
            store.set_once(f"{number - 1}/open", opening)
        store.set(f"{number}/open", opening)
        return number

    def _read_generation(self, store: Store) -> tuple[bytes, bool]:
        """Returns the store's job id, and whether this generation is decided already."""
        raise_if_rejected(store, self._request.size)
        return store.get("job"), store.contains(self._key("decision"))

    def _check_job(self, owner: bytes) -> None:
        theirs, ours = decode(owner, object), self._request.job_id
        if theirs == ours:
            return
        if self._generation:
            note = encode(Proposal(self._process, {}, ours))
            self._call(lambda store: store.append(self._key("turned_away"), note))
        raise LaunchError(
            f"{self._client} belongs to the job {theirs!r}, but this process is rank "
            f"{self._request.rank} of the job {ours!r}. Give each job its own MASTER_PORT, and all "
            "ranks of one job the same MESHCORE_JOB_ID."
        )

    def _post_arrival(self, size: int) -> int:
        """Returns how many ranks have arrived, with this one."""
        request, address = self._request, self._client.address

        def post(store: Store) -> int:
            store.append(self._key("arrivals"), arrival)
            position = store.add(self._key("count"), 1)
            if position == size:
                store.set(self._key("full"), "1")
            return position

        introduction = ""
        if request.introductions:
            introduction = request.introductions.offer(address[0] if address else None)
        same = {"world size": str(request.size), "placement": request.placement, **request.same}
        arrival = encode(Proposal(self._process, same, _Arrival(request.size, introduction)))
        self.has_posted = True
        return self._call(post)

    def _start_waiting(self, name: str) -> Future[bytes]:
        key, seconds = self._key(name), self._deadline.remaining + TIMEOUTS.store_wait_margin
        return self._client.start(lambda store: store.wait_and_get(key, seconds))

    def _await(self, name: str) -> bytes:
        value = self._start_waiting(name)
        while not self._deadline.wait_for(value, self._client.poll_interval):
            if not self._deadline.remaining:
                if name == "open":
                    raise self._timeout_error()
                return self._decide(Decision.failure(self._timeout_error()))
            if self._request.rank <= MAX_RANKS_THAT_LOG:
                self._log_missing()
        return self._client.result(value)

    def _missing(self) -> list[int]:
        """If all ranks are present and there is no decision, rank 0 died after it arrived."""
        present = {arrival.process.rank for arrival in self._arrivals()}
        if not present:  # The others cannot post until rank 0 has opened the generation.
            return [0]
        return sorted(set(range(self._request.size)) - present) or [0]

    def _log_missing(self) -> None:
        world = f"the world of {self._request.size}"
        self._deadline.log_waiting(lambda: f"for {format_ranks(self._missing())} to join {world}")

    def _await_arrivals(self, full: Future[bytes], prefer_loopback: bool) -> _Decision:
        counted = checked = 0
        grace = self._grace()
        error: MeshcoreError | None = None
        while True:
            if self._deadline.wait_for(full):
                self._client.result(full)
                if checked:  # The wait no longer paces this loop.
                    time.sleep(0.05)
            if decided := self._read("decision"):
                return decode(decided, _Decision)
            count = self._call(lambda store: store.add(self._key("count"), 0))
            if count > counted:
                counted, grace = count, self._grace()
            # The list of arrivals is long, so it is not read while ranks are still coming.
            expired, is_quiet = not self._deadline.remaining, not grace.remaining
            if expired or (counted > checked and (is_quiet or counted >= self._request.size)):
                checked, arrivals = counted, self._arrivals()
                processes = [arrival.process for arrival in arrivals]
                error = duplicate_rank_error(processes) or mismatch(arrivals)
                largest_size = max(arrival.offer.size for arrival in arrivals)
                is_complete = len({process.rank for process in processes}) >= largest_size
                if is_complete or expired:
                    break
            if error and is_quiet:
                break
            self._log_missing()
        if error or not is_complete:
            return decode(self._decide(Decision.failure(error or self._timeout_error())), _Decision)
        self._publish_assignments(arrivals, prefer_loopback)
        return decode(self._decide(Decision()), _Decision)

    def _publish_assignments(self, arrivals: list[Proposal[_Arrival]], loopback: bool) -> None:
        request = self._request
        assigned = assign_ranks([a.process for a in arrivals], request.placement, loopback)
        values = {f"assignment/{old}": encode(new) for old, new in assigned.items()}
        if request.introductions:
            offers = [
                (replace(a.process, rank=assigned[a.process.rank].rank), a.offer.introduction)
                for a in arrivals
            ]
            values |= request.introductions.combine(sorted(offers, key=lambda pair: pair[0].rank))
        self._call(lambda store: store.with_prefix(str(self._generation)).set_many(values))

    def _decide(self, decision: _Decision) -> bytes:
        """Propose a decision, and return the first that was proposed."""
        key = self._key("decision")
        return self._call(lambda store: store.set_once(key, encode(decision)))

    def _withdraw(self, cause: BaseException) -> None:
        if not isinstance(cause, MeshcoreError):
            message = f"{self._process} gave up joining the world: {format_error(cause)}."
            with contextlib.suppress(CommError):
                self._decide(Decision.failure(CommError(message, ranks=[self._request.rank])))

    def _assignment(self) -> RankAssignment:
        key = self._key(f"assignment/{self._request.rank}")
        return decode(self._call(lambda store: store.get(key)), RankAssignment)

    def _accept(self, decision: _Decision) -> RankAssignment:
        if decision.value is not None:
            raise duplicate_rank_error([self._process, decision.value])  # type: ignore[misc]
        if decision.error is None:
            assignment = self._assignment()
            if not assignment.move_to_loopback:
                self._client.prefix += f"/{self._generation}"
                return assignment
        with contextlib.suppress(CommError):  # The decision holds even if the store is gone.
            self._client.call(lambda store: store.add(self._key("readers"), 1))
        decision.unwrap()
        return assignment

    def _await_readers(self, decision: _Decision) -> None:
        """A store that is about to end must last until the other ranks have read the decision."""

        def is_unread(store: Store) -> bool:
            return store.add(self._key("readers"), 0) + 1 < store.add(self._key("count"), 0)

        deadline = self._grace() if decision.error else self._deadline
        if self._client.server and (decision.error or self._assignment().move_to_loopback):
            while deadline.remaining and self._call(is_unread):
                time.sleep(0.01)

    def _explain_late_arrival(self) -> Exception:
        """The generation was decided without this process."""
        own, arrivals = self._process, self._arrivals()
        holder = next((a.process for a in arrivals if a.process.rank == own.rank), None)
        error = decode(self._read("decision"), _Decision).error
        if error and holder is None:
            return error.rebuild()
        size = arrivals[0].offer.size
        if holder is None or own.rank >= size:
            return MismatchError(
                f"ranks disagree on the world size.\n  rank {own.rank} ({own.host}) has "
                f"{self._request.size}, but a world of {size} has started without it."
                "\nEvery rank must be given the same world size.",
                ranks=[own.rank],
            )
        if error or self._assignment().rank in decode_lines(self._read(DEPARTED), int):
            return GenerationOverError()
        return duplicate_rank_error([holder, own])  # type: ignore[return-value]

    def _timeout_error(self) -> CommTimeoutError:
        missing, request = self._missing(), self._request
        notes = "".join(
            f"\n  {other.process} came with the job id {other.offer!r}, not "
            f"{request.job_id!r}, and was turned away."
            for other in decode_lines(self._read("turned_away"), Proposal[Any])[:4]
        )
        return CommTimeoutError(
            f"{format_ranks(missing)} did not join the world of {request.size} within "
            f"{self._deadline.seconds:g} s.{notes}\nCheck that each was started, is alive, and has "
            "the same MASTER_ADDR and MASTER_PORT; if they are only slow, raise the timeout.",
            ranks=missing,
        )


def join_store(
    client: StoreClient, request: JoinRequest, deadline: Deadline, *, prefer_loopback: bool = False
) -> tuple[StoreClient, RankAssignment]:
    """Join on a store that the caller has connected to. If that fails, the client is closed."""
    rendezvous = Rendezvous(client, request, deadline)
    try:
        if request.rank == 0:
            return client, rendezvous.lead(prefer_loopback=prefer_loopback)
        return client, rendezvous.follow()
    except BaseException:
        client.close()
        raise


def raise_if_rejected(store: Store, size: int) -> None:
    """Raise the error that rank 0 gave to `Rendezvous.reject`, if any."""
    key = _rejection_key(size)
    if message := store.get_if_set(key):
        with contextlib.suppress(RuntimeError, OSError):
            store.add(f"{key}/readers", 1)
        raise LaunchError(decode(message, str))


def _rejection_key(size: int) -> str:
    """It belongs to no generation. It holds while the server runs, but not for a smaller world."""
    return f"rejection/{size}"
