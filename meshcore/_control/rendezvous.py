"""The first handshake, which gives a world a generation of its own on a store that may be reused.

Rank 0 opens a new generation, the others post themselves in it, and rank 0 decides. A dead
attempt's rank 0 decides nothing, and its successor sends those who wait there to the new one.
So no rank reads an earlier attempt's keys, and nothing rests on a launcher's restart count.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

from meshcore._control import file_limit
from meshcore._control.assignment import RankAssignment, assign_ranks, double_claim
from meshcore._control.codec import decode, decode_lines, encode
from meshcore._control.identity import Process
from meshcore._control.proposals import Decision, Proposal, decode_proposals, mismatch
from meshcore._control.store import (
    DEPARTED,
    STORE_PATIENCE,
    StoreClient,
    peek,
    poll_interval,
    read,
    set_many,
)
from meshcore._util.deadline import Deadline
from meshcore._util.wording import name_error, name_ranks
from meshcore.errors import CommError, CommTimeoutError, LaunchError, MeshcoreError, MismatchError

T = TypeVar("T")
#: A rank's offer is its world size.
_Arrivals = list[Proposal[int]]
#: Its value, if it has one, is a later rank 0 that has taken over.
_Decision = Decision[Process]

# Once a fault is certain, rank 0 holds the decision this long for ranks that are still arriving.
_GRACE_FOR_ARRIVALS = 3.0


@dataclass(frozen=True)
class JoinRequest:
    rank: int
    size: int
    job_id: str | None = None
    placement: str = "rank"
    #: Further facts that must be equal on all ranks, by topic.
    same: dict[str, str] = field(default_factory=dict)
    #: How many each rank will hold to the store.
    connections: int = file_limit.CONNECTIONS_PER_RANK


@dataclass(frozen=True)
class _Opening:
    size: int
    hosted: bool


class GenerationOverError(Exception):
    """The store belongs to a world that is over. Its successor may come on the same port."""


class Rendezvous:
    def __init__(self, client: StoreClient, request: JoinRequest, deadline: Deadline) -> None:
        self._client = client
        self._request = request
        self._deadline = deadline
        same = {"world size": str(request.size), "placement": request.placement, **request.same}
        self._own = Proposal(Process.current(request.rank), same, request.size)
        self._generation = 0
        self.posted = False
        client.poll_interval = poll_interval(request.size)

    def lead(self, *, prefer_loopback: bool = False) -> RankAssignment:
        job_id = encode(self._request.job_id)
        self._check_job(self._call(lambda store: store.compare_set("job", "", job_id)))
        address, size, each = self._client.address, self._request.size, self._request.connections
        if address and (shortage := file_limit.raise_hosts_limit(address[1], size, each)):
            self.refuse(shortage)
        self._generation = self._call(self._open_generation)
        self._post(self._request.size)
        full = self._start_waiting("full")
        try:
            decision = self._judge_arrivals(full, prefer_loopback)
        except BaseException as error:
            self._withdraw(error)
            raise
        finally:
            with contextlib.suppress(CommError):
                if not full.done():
                    self._client.call(lambda store: store.set(self._key("full"), "1"))
        if decision.error or prefer_loopback:
            self._await_readers(decision)
        return self._accept(decision)

    def follow(self) -> RankAssignment:
        self._generation = max(self._call(lambda store: store.add("generations", 0)), 1)
        while True:
            opening = decode(self._await("open"), _Opening)
            self._call(lambda store: file_limit.heed_refusal(store, self._request.size))
            self._check_job(self._call(lambda store: read(store, "job")))
            if not self._read("decision"):
                place = self._post(opening.size)
                try:
                    decision = decode(self._await("decision"), _Decision)
                except BaseException as error:
                    self._withdraw(error)
                    raise
                if (place <= opening.size or decision.error) and decision.value is None:
                    return self._accept(decision)
            if opening.hosted:
                raise self._explain_lateness()
            self._generation += 1

    def refuse(self, error: LaunchError) -> NoReturn:
        """In place of `lead`. The generation is opened only to wake those who wait for it."""
        file_limit.announce_refusal(self._client, error, self._request.size, self._open_generation)
        raise error

    def has_successor(self) -> bool:
        return bool(self._call(lambda store: store.add("generations", 0)) > self._generation)

    def _key(self, name: str) -> str:
        return f"{self._generation}/{name}"

    def _call(self, request: Callable[[Any], T]) -> T:
        return self._client.call(request, self._deadline.remaining)

    def _read(self, name: str) -> bytes:
        return self._call(lambda store: peek(store, self._key(name)))

    def _arrivals(self) -> _Arrivals:
        return decode_proposals(self._read("arrivals"), int)

    def _open_generation(self, store: Any) -> int:
        number: int = store.add("generations", 1)
        opening = encode(_Opening(self._request.size, self._client.hosted))
        if number > 1:
            store.compare_set(f"{number - 1}/decision", "", encode(Decision(self._own.process)))
            store.compare_set(f"{number - 1}/open", "", opening)
        store.set(f"{number}/open", opening)
        return number

    def _check_job(self, owner: bytes) -> None:
        theirs, ours = decode(owner, object), self._request.job_id
        if theirs == ours:
            return
        if self._generation:
            note = encode(Proposal(self._own.process, {}, ours))
            self._call(lambda store: store.append(self._key("turned_away"), note))
        raise LaunchError(
            f"{self._client} belongs to the job {theirs!r}, but this process is rank "
            f"{self._request.rank} of the job {ours!r}. Give each job its own MASTER_PORT, and all "
            "ranks of one job the same MESHCORE_JOB_ID."
        )

    def _post(self, size: int) -> int:
        def post(store: Any) -> int:
            store.append(self._key("arrivals"), encode(self._own))
            if (place := int(store.add(self._key("count"), 1))) == size:
                store.set(self._key("full"), "1")
            return place

        self.posted = True
        return self._call(post)

    def _start_waiting(self, name: str) -> Future[bytes]:
        # Past our own deadline, so that a timeout is explained by us and not by the store.
        key, longest = self._key(name), self._deadline.remaining + 3 * STORE_PATIENCE
        return self._client.start(
            lambda s: s.wait([key], timedelta(seconds=longest)) or read(s, key)
        )

    def _await(self, name: str) -> bytes:
        value = self._start_waiting(name)
        while not self._deadline.wait_for(value, self._client.poll_interval):
            if not self._deadline.remaining:
                if name == "open":
                    raise self._timeout()
                return self._decide(Decision.failure(self._timeout()))
            if self._request.rank <= 8:  # At scale, every rank reading the list swamps the store.
                self._log_missing()
        return self._client.result(value)

    def _missing(self) -> list[int]:
        """If all seem present, rank 0 died after it posted, since it did not decide."""
        present = {arrival.process.rank for arrival in self._arrivals()}
        return sorted(set(range(self._request.size if present else 1)) - present) or [0]

    def _log_missing(self) -> None:
        world = f"the world of {self._request.size}"
        self._deadline.log_waiting(lambda: f"for {name_ranks(self._missing())} to join {world}")

    def _judge_arrivals(self, full: Future[bytes], prefer_loopback: bool) -> _Decision:
        seen, judged, grace = 0, 0, Deadline(_GRACE_FOR_ARRIVALS)
        fault: MeshcoreError | None = None
        while True:
            if self._deadline.wait_for(full):
                self._client.result(full)
                time.sleep(0.05 if judged else 0)
            if decided := self._read("decision"):
                return decode(decided, _Decision)
            if (count := self._call(lambda store: store.add(self._key("count"), 0))) > seen:
                seen, grace = count, Deadline(_GRACE_FOR_ARRIVALS)
            # The list is long, and can settle nothing while ranks are still coming.
            expired, quiet = not self._deadline.remaining, not grace.remaining
            if expired or (seen > judged and (quiet or seen >= self._request.size)):
                judged, arrivals = seen, self._arrivals()
                processes = [arrival.process for arrival in arrivals]
                fault = double_claim(processes) or mismatch(arrivals)
                complete = len({p.rank for p in processes}) >= max(a.offer for a in arrivals)
                if complete or expired:
                    break
            if fault and quiet:
                break
            self._log_missing()
        if complete and not fault:
            assigned = assign_ranks(processes, self._request.placement, prefer_loopback)
            values = {self._key(f"assignment/{old}"): encode(new) for old, new in assigned.items()}
            self._call(lambda store: set_many(store, values))
            return decode(self._decide(Decision()), _Decision)
        return decode(self._decide(Decision.failure(fault or self._timeout())), _Decision)

    def _decide(self, decision: _Decision) -> bytes:
        """Propose a decision, and return the one that stands."""
        return bytes(
            self._call(lambda s: s.compare_set(self._key("decision"), "", encode(decision)))
        )

    def _withdraw(self, cause: BaseException) -> None:
        if not isinstance(cause, MeshcoreError):
            message = f"{self._own.process} gave up joining the world: {name_error(cause)}."
            with contextlib.suppress(CommError):
                self._decide(Decision.failure(CommError(message, ranks=[self._request.rank])))

    def _assignment(self) -> RankAssignment:
        return decode(self._read(f"assignment/{self._request.rank}"), RankAssignment)

    def _accept(self, decision: _Decision) -> RankAssignment:
        if decision.value is not None:
            raise double_claim([self._own.process, decision.value])  # type: ignore[misc]
        if decision.error is None and not (assignment := self._assignment()).move_to_loopback:
            self._client.prefix += f"/{self._generation}"
            return assignment
        with contextlib.suppress(CommError):  # The store may be gone, but the decision stands.
            self._client.call(lambda store: store.add(self._key("readers"), 1))
        decision.unwrap()
        return assignment

    def _await_readers(self, decision: _Decision) -> None:
        """A store that is about to end must last until the others have read the decision."""

        def unread(store: Any) -> bool:
            return bool(store.add(self._key("readers"), 0) + 1 < store.add(self._key("count"), 0))

        deadline = Deadline(_GRACE_FOR_ARRIVALS) if decision.error else self._deadline
        if self._client.hosted and (decision.error or self._assignment().move_to_loopback):
            while deadline.remaining and self._call(unread):
                time.sleep(0.01)

    def _explain_lateness(self) -> Exception:
        """The generation was decided without this process."""
        own, arrivals = self._own.process, self._arrivals()
        holder = next((a.process for a in arrivals if a.process.rank == own.rank), None)
        error = decode(self._read("decision"), _Decision).error
        if error and holder is None:
            return error.rebuild()
        if holder is None or own.rank >= arrivals[0].offer:
            return MismatchError(
                f"ranks disagree on the world size.\n  rank {own.rank} ({own.host}) has "
                f"{self._request.size}, but a world of {arrivals[0].offer} has started without it."
                "\nEvery rank must be given the same world size.",
                ranks=[own.rank],
            )
        if error or self._assignment().rank in decode_lines(self._read(DEPARTED), int):
            return GenerationOverError()
        return double_claim([holder, own])  # type: ignore[return-value]

    def _timeout(self) -> CommTimeoutError:
        missing, request = self._missing(), self._request
        notes = "".join(
            f"\n  {stranger.process} came with the job id {stranger.offer!r}, not "
            f"{request.job_id!r}, and was turned away."
            for stranger in decode_lines(self._read("turned_away"), Proposal[Any])[:4]
        )
        return CommTimeoutError(
            f"{name_ranks(missing)} did not join the world of {request.size} within "
            f"{self._deadline.seconds:g} s.{notes}\nCheck that each was started, is alive, and has "
            "the same MASTER_ADDR and MASTER_PORT; if they are only slow, raise the timeout.",
            ranks=missing,
        )


def join_store(
    client: StoreClient, request: JoinRequest, deadline: Deadline, *, prefer_loopback: bool = False
) -> tuple[StoreClient, RankAssignment]:
    """Join on a store that the caller has. It is closed if that fails."""
    rendezvous = Rendezvous(client, request, deadline)
    try:
        if request.rank == 0:
            return client, rendezvous.lead(prefer_loopback=prefer_loopback)
        return client, rendezvous.follow()
    except BaseException:
        client.close()
        raise
