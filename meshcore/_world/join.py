"""The first handshake, which gives a world a lifetime of its own on a store that may be reused.

Rank 0 opens a new numbered life, the others post themselves in it, and rank 0 gives the verdict.
A dead attempt's rank 0 gives none, and its successor sends those who wait there to the new life.
So no rank reads an earlier attempt's keys, and nothing rests on a launcher's restart count.
"""

import contextlib
import json
import time
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from meshcore._wording import listed, name_error, name_ranks
from meshcore._world import verdicts
from meshcore._world.identity import introduction, name_process
from meshcore._world.line import STORE_PATIENCE, Line, as_line, read_lines
from meshcore._world.verdicts import Entry
from meshcore._world.vigil import Vigil
from meshcore.errors import CommError, CommTimeoutError, LaunchError, MeshcoreError, MismatchError

# Once a fault is certain, rank 0 holds the verdict this long for ranks that are still arriving.
_LAST_CALL = 3.0
_REPLACED = "replaced_by"


@dataclass(frozen=True)
class Terms:
    """What this rank comes with."""

    rank: int
    size: int
    job_id: str | None
    placement: str
    #: Further facts that must be equal on all ranks, by topic.
    same: dict[str, str]


@dataclass(frozen=True)
class Seat:
    #: The rank after placement.
    rank: int
    #: How many ranks before this one are on its host.
    index_on_host: int
    #: Whether the whole world is on that host.
    one_host: bool


class StoreEndingError(Exception):
    """The store belongs to a world that is over. Its successor may come on the same port."""


class Handshake:
    def __init__(self, line: Line, terms: Terms, vigil: Vigil) -> None:
        self._line = line
        self._terms = terms
        self._vigil = vigil
        same = {"world size": str(terms.size), "placement": terms.placement, **terms.same}
        self._entry: Entry = {**introduction(terms.rank), "size": terms.size, "same": same}
        self._life = 0
        self.posted = False

    def lead(self) -> Seat:
        ask, job = self._line.ask, json.dumps(self._terms.job_id)
        self._check_job(self._ask(lambda store: store.compare_set("job", "", job)))
        self._life = self._ask(self._open_life)
        self._post(self._terms.size)
        full = self._line.start(lambda store: store.wait([self._key("full")], self._long()))
        try:
            return self._take_seat(self._judge_arrivals(full))
        except BaseException as error:
            self._withdraw(error)
            raise
        finally:
            if not full.done() and self._line.loss is None:
                ask(lambda store: store.set(self._key("full"), "1"))

    def follow(self) -> Seat:
        self._life = max(self._ask(lambda store: store.add("lives", 0)), 1)
        while True:
            opening = json.loads(self._await("open"))
            job, decided = self._ask(lambda s: (s.get("job"), s.check([self._key("verdict")])))
            self._check_job(job)
            if not decided:
                ticket = self._post(opening["size"])
                try:
                    verdict = self._await("verdict")
                except BaseException as error:
                    self._withdraw(error)
                    raise
                admitted = ticket <= opening["size"] or verdicts.error_in(verdict)
                if admitted and _REPLACED not in json.loads(verdict):
                    return self._take_seat(verdict)
            if opening["hosted"]:
                self._explain_lateness()
            self._life += 1

    def _key(self, name: str) -> str:
        return f"{self._life}/{name}"

    def _ask(self, request: Any) -> Any:
        return self._line.ask(request, self._vigil.left)

    def _long(self) -> timedelta:
        """Past our own deadline, so that the verdict on a timeout is ours and not the store's."""
        return timedelta(seconds=self._vigil.left + 3 * STORE_PATIENCE)

    def _open_life(self, store: Any) -> int:
        life: int = store.add("lives", 1)
        opening = json.dumps({"size": self._terms.size, "hosted": self._line.hosted})
        if life > 1:
            store.compare_set(f"{life - 1}/verdict", "", json.dumps({_REPLACED: self._entry}))
            store.compare_set(f"{life - 1}/open", "", opening)
        store.multi_set([f"{life}/turned_away", f"{life}/open"], ["\n", opening])
        return life

    def _check_job(self, owner: bytes) -> None:
        theirs, ours = json.loads(owner), self._terms.job_id
        if theirs == ours:
            return
        if self._life:
            note = as_line({**self._entry, "job": ours})
            self._ask(lambda store: store.append(self._key("turned_away"), note))
        where = " at {}:{}".format(*self._line.address) if self._line.address else ""
        raise LaunchError(
            f"The store{where} belongs to the job {theirs!r}, but this process is rank "
            f"{self._terms.rank} of the job {ours!r}. Give each job its own MASTER_PORT, and all "
            "ranks of one job the same MESHCORE_JOB_ID."
        )

    def _post(self, size: int) -> int:
        def post(store: Any) -> int:
            store.append(self._key("roll"), as_line(self._entry))
            ticket: int = store.add(self._key("count"), 1)
            if ticket == size:
                store.set(self._key("full"), "1")
            return ticket

        self.posted = True
        return int(self._ask(post))

    def _roll(self) -> list[Entry]:
        return read_lines(self._ask(lambda store: store.get(self._key("roll"))))

    def _missing(self, roll: list[Entry]) -> list[int]:
        """If all seem present, rank 0 died after it posted, since it gave no verdict."""
        return sorted(set(range(self._terms.size)) - {entry["rank"] for entry in roll}) or [0]

    def _await(self, name: str) -> bytes:
        def wait(store: Any) -> bytes:
            store.wait([self._key(name)], self._long())
            return bytes(store.get(self._key(name)))

        value = self._line.start(wait)
        opened = name == "verdict"
        while not self._vigil.sees_end_of(value):
            if not self._vigil.left:
                if opened:
                    return self._decide(verdicts.failure(self._timeout(self._roll())))
                raise self._timeout_error([0], "")
            # At scale, every rank reading the roll would swamp the store.
            if self._terms.rank <= 8 or not opened:
                self._report(lambda: self._missing(self._roll()) if opened else [0])
        return self._line.result(value)

    def _report(self, missing: Any) -> None:
        size = self._terms.size
        self._vigil.report(lambda: f"for {name_ranks(missing())} to join the world of {size}")

    def _judge_arrivals(self, full: Any) -> bytes:
        seen, last_arrival = 0, time.monotonic()
        while True:
            if full.done():
                self._line.result(full)
                time.sleep(0.05 if seen else 0)
            else:
                self._vigil.sees_end_of(full)
            if self._ask(lambda store: store.check([self._key("verdict")])):
                return bytes(self._ask(lambda store: store.get(self._key("verdict"))))
            roll = self._roll()
            if len(roll) > seen:
                seen, last_arrival = len(roll), time.monotonic()
            fault = _double_claim(roll) or verdicts.disagreement(roll)
            complete = len({entry["rank"] for entry in roll}) >= max(e["size"] for e in roll)
            overdue = not self._vigil.left
            if fault and (complete or overdue or time.monotonic() - last_arrival > _LAST_CALL):
                return self._decide(verdicts.failure(fault))
            if complete:
                self._deal_seats(roll)
                return self._decide(verdicts.success())
            if overdue:
                return self._decide(verdicts.failure(self._timeout(roll)))
            self._report(lambda roll=roll: self._missing(roll))

    def _deal_seats(self, roll: list[Entry]) -> None:
        entries = sorted(roll, key=lambda entry: entry["rank"])
        if self._terms.placement == "host":
            first_rank = {e["host_id"]: e["rank"] for e in reversed(entries)}
            entries.sort(key=lambda entry: first_rank[entry["host_id"]])
        one_host = len({entry["host_id"] for entry in entries}) == 1
        on_host: Counter[str] = Counter()
        values = {self._key("left"): "\n"}
        for rank, entry in enumerate(entries):
            values[self._key(f"seat/{entry['rank']}")] = as_line(
                [rank, on_host[entry["host_id"]], one_host]
            )
            state = {"rank": rank, "host": entry["host"], "pid": entry["pid"], "clock": -1}
            values[self._key(f"state/{rank}")] = as_line(state)
            on_host[entry["host_id"]] += 1
        self._ask(lambda store: store.multi_set(list(values), list(values.values())))

    def _decide(self, verdict: str) -> bytes:
        """Propose a verdict, and return the one that stands."""
        return bytes(self._ask(lambda store: store.compare_set(self._key("verdict"), "", verdict)))

    def _withdraw(self, cause: BaseException) -> None:
        if self._line.loss is None and not isinstance(cause, MeshcoreError):
            who = f"rank {self._terms.rank} ({name_process(self._entry)})"
            error = CommError(
                f"{who} gave up joining the world: {name_error(cause)}.", ranks=[self._terms.rank]
            )
            self._decide(verdicts.failure(error))

    def _take_seat(self, verdict: bytes) -> Seat:
        if rival := json.loads(verdict).get(_REPLACED):
            raise _double_claim([self._entry, rival])  # type: ignore[misc]
        if error := verdicts.error_in(verdict):
            with contextlib.suppress(CommError):  # The store may be gone, but the verdict stands.
                self._acknowledge()
            raise error
        seat = self._ask(lambda store: store.get(self._key(f"seat/{self._terms.rank}")))
        self._line.prefix += f"/{self._life}"
        return Seat(*json.loads(seat))

    def _acknowledge(self) -> None:
        """A store that ends with rank 0 must last until the others have read the failure."""
        read = self._line.ask(lambda store: store.add(self._key("read"), 1))
        if self._terms.rank == 0 and self._line.hosted:
            patience = Vigil(_LAST_CALL)
            while patience.left and read < self._ask(lambda s: s.add(self._key("count"), 0)):
                time.sleep(0.02)
                read = self._ask(lambda store: store.add(self._key("read"), 0))

    def _explain_lateness(self) -> None:
        """The store's one world was decided without this process."""
        rank = self._terms.rank
        roll = self._roll()
        holder = next((entry for entry in roll if entry["rank"] == rank), None)
        error = verdicts.error_in(self._ask(lambda store: store.get(self._key("verdict"))))
        if error and holder is None:
            raise error
        if holder is None or rank >= roll[0]["size"]:
            raise MismatchError(
                f"ranks disagree on the world size.\n  rank {rank} ({self._entry['host']}) has "
                f"{self._terms.size}, but a world of {roll[0]['size']} has started without it.\n"
                "Every rank must be given the same world size.",
                ranks=[rank],
            )
        if error:
            raise StoreEndingError
        seat, left = self._ask(
            lambda s: s.multi_get([self._key(f"seat/{rank}"), self._key("left")])
        )
        if json.loads(seat)[0] in read_lines(left):
            raise StoreEndingError
        raise _double_claim([holder, self._entry])  # type: ignore[misc]

    def _timeout(self, roll: list[Entry]) -> CommTimeoutError:
        strangers = read_lines(self._ask(lambda store: store.get(self._key("turned_away"))))
        notes = "".join(
            f"\n  rank {entry['rank']} ({name_process(entry)}) came with the job id "
            f"{entry['job']!r}, not {self._terms.job_id!r}, and was turned away."
            for entry in strangers[:4]
        )
        return self._timeout_error(self._missing(roll), notes)

    def _timeout_error(self, missing: list[int], notes: str) -> CommTimeoutError:
        return CommTimeoutError(
            f"{name_ranks(missing)} did not join the world of {self._terms.size} within "
            f"{self._vigil.seconds:g} s.{notes}\nCheck that each was started, is alive, and has "
            "the same MASTER_ADDR and MASTER_PORT; if they are only slow, raise the timeout.",
            ranks=missing,
        )


def _double_claim(roll: list[Entry]) -> LaunchError | None:
    counts = Counter(entry["rank"] for entry in roll)
    rank = min((rank for rank, count in counts.items() if count > 1), default=None)
    if rank is None:
        return None
    claimants = listed(f"({name_process(entry)})" for entry in roll if entry["rank"] == rank)
    return LaunchError(
        f"{counts[rank]} processes claim rank {rank}: {claimants}. Give each process its own "
        "rank. If they are of different jobs, give each job its own MASTER_PORT."
    )
