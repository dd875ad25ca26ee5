"""`Responder`: lets ranks ask each other for their statuses.

A thread on each rank waits on a key of its own, so a healthy job sends nothing.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from meshcore._control.codec import decode, encode
from meshcore._control.identity import Process
from meshcore._control.proposals import ErrorRecord
from meshcore._control.store import DEPARTED, STORE_PATIENCE, StoreClient, peek, peek_many, set_many
from meshcore._diagnosis.status import Status
from meshcore._diagnosis.verdict import Verdict
from meshcore._util.deadline import REAL_CLOCK, Clock, Deadline
from meshcore._util.settings import LONGEST_TIMEOUT
from meshcore._util.threads import finishes
from meshcore.errors import CommError

# A rank that takes longer than this to answer counts as dead or frozen.
_GRACE = 2.0
_GRACE_PER_RANK = 0.001
_PATIENCE_FOR_VERDICT = 12.0


class Responder:
    def __init__(
        self,
        client: StoreClient,
        process: Process,
        describe: Callable[[Any], Status],
        clock: Clock = REAL_CLOCK,
    ) -> None:
        """`describe` gives this rank's status. It runs on any thread, and gets a store to read."""
        self._client = client
        self._process = process
        self._describe = describe
        self._clock = clock
        self._stopping = False
        self._publishing = threading.Lock()
        self._listener = client.threads.submit(self._listen)

    def publish(self, store: Any) -> None:
        # Two threads publish, and an older status that landed last would look like silence.
        with self._publishing:
            survey = store.add("surveys", 0)
            status = replace(self._describe(store), survey=survey)
            store.set(f"status/{self._process.rank}", encode(status))
            store.add("surveys", 0)  # A set is not acknowledged. This returns once it has landed.

    def _listen(self) -> None:
        client, rank = self._client, self._process.rank
        store, key, answered = client.for_listening(), f"ask/{rank}", 0
        if store is None:
            return
        store.compare_set(f"status/{rank}", "", encode(Status(self._process)))
        while not self._stopping:
            deadline = Deadline(LONGEST_TIMEOUT.total_seconds() / 2)
            try:
                store.wait([key], LONGEST_TIMEOUT)
            except RuntimeError:
                if deadline.remaining:
                    raise
                continue
            if self._stopping:
                return
            store.delete_key(key)
            if (survey := store.add("surveys", 0)) == answered:
                continue  # The wait gave way to a call of this rank's.
            answered, closing = survey, peek(store, "closing")
            if closing:  # Before the answer, upon which the store ends.
                client.loss = decode(closing, ErrorRecord).rebuild()  # type: ignore[assignment]
            self.publish(store)
            if closing:
                return

    def survey(self, ranks: Iterable[int]) -> dict[int, Status]:
        def ask(store: Any) -> int:
            number: int = store.add("surveys", 1)
            set_many(store, {f"ask/{rank}": "1" for rank in silent})
            return number

        def fetch(store: Any) -> list[bytes]:
            return peek_many(store, [f"status/{rank}" for rank in silent])

        silent, found = sorted(ranks), dict[int, Status]()
        number = self._client.call(ask)
        # Only the pauses count, so that a store which stalls makes no rank look silent.
        grace, waited = _GRACE + _GRACE_PER_RANK * len(silent), 0.0
        while silent and waited < grace:
            self._client.require_uninterrupted()
            self._clock.sleep(pause := min(0.005 + waited / 4, grace - waited + 0.001))
            waited += pause
            for rank, raw in zip(silent, self._client.call(fetch), strict=True):
                found[rank] = decode(raw, Status) if raw else Status(Process(rank))
            silent = [r for r in silent if found[r].survey < number and not found[r].departure]
        return found | {rank: Status(found[rank].process, silent=True) for rank in silent}

    def judge_once(
        self, subject: str, judge: Callable[[], Verdict], first: Callable[[], None] = lambda: None
    ) -> Verdict:
        """Let the first rank to ask about `subject` do the work, and the others read its verdict.

        `first` runs as soon as it is settled which rank that is.
        """
        key = f"verdict/{subject}"

        def claim(store: Any) -> bool:
            self.publish(store)
            return bool(store.add(f"{key}/askers", 1) == 1)

        try:
            ours = self._client.call(claim)
        finally:
            first()
        patience = Deadline(0 if ours else _PATIENCE_FOR_VERDICT, self._clock)
        while patience.remaining:
            if found := self._client.call(lambda store: peek(store, key)):
                return decode(found, Verdict)
            self._client.require_uninterrupted()
            patience.back_off()
        verdict = encode(judge())
        return decode(self._client.call(lambda store: store.compare_set(key, "", verdict)), Verdict)

    def announce_closing(self, error: CommError, ranks: Iterable[int]) -> None:
        """Tell ranks what to raise when they next need the store, which is about to end."""
        self._client.call(lambda store: store.set("closing", encode(ErrorRecord.of(error))))
        self.survey(ranks)

    def close(self) -> None:
        """Stop answering, and leave a last status."""

        def sign_out(store: Any) -> None:
            self.publish(store)
            store.append(DEPARTED, encode(self._process.rank))

        self._stopping = True
        if self._client.interruption and self._listener.done():
            return  # The store is gone, and torch's client would log that at length.
        with contextlib.suppress(CommError):
            self._client.call(lambda store: store.set(f"ask/{self._process.rank}", "1"))
            finishes(self._listener, STORE_PATIENCE)
            self._client.call(sign_out)
