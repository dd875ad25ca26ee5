"""`Responder`: lets ranks ask one another for their status.

A thread on each rank waits on a key of its own, so a healthy job sends nothing.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from meshcore._diagnosis.status import Status
from meshcore._diagnosis.verdict import Verdict
from meshcore._store.client import DEPARTED, StoreClient
from meshcore._store.codec import decode, encode
from meshcore._store.identity import Process
from meshcore._store.interface import Store
from meshcore._store.liveness import Liveness
from meshcore._store.proposals import ErrorRecord
from meshcore._util.deadline import REAL_CLOCK, Clock, Deadline
from meshcore._util.threads import wait_for_future
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommError


@dataclass(frozen=True)
class _ClosingNotice:
    error: ErrorRecord
    host_finished: bool


class Responder:
    def __init__(
        self,
        client: StoreClient,
        process: Process,
        describe: Callable[[Store], Status],
        clock: Clock = REAL_CLOCK,
    ) -> None:
        """`describe` returns this rank's status. It runs on any thread, and may read the store."""
        self._client, self._process, self._describe, self._clock = client, process, describe, clock
        self._stopping = False
        self._publishing = threading.Lock()
        self._listener = client.threads.submit(self._listen)

    def survey(self, ranks: Iterable[int]) -> dict[int, Status]:
        """Ask `ranks` for their status."""

        def ask(store: Store) -> int:
            number = store.add("surveys", 1)
            store.set_many({f"ask/{rank}": "1" for rank in silent})
            return number

        def fetch(store: Store) -> list[bytes]:
            return store.get_many([f"status/{rank}" for rank in silent])

        silent, found = sorted(ranks), dict[int, Status]()
        number = self._client.call(ask)
        # Only the pauses count as time, so that a stalled store makes no rank look silent.
        timeout, waited = TIMEOUTS.survey + TIMEOUTS.survey_per_rank * len(silent), 0.0
        while silent and waited < timeout:
            self._client.check_interrupted()
            pause = min(0.005 + waited / 4, timeout - waited + 0.001)
            self._clock.sleep(pause)
            waited += pause
            for rank, raw in zip(silent, self._client.call(fetch), strict=True):
                found[rank] = decode(raw, Status) if raw else Status(Process(rank))
            silent = [r for r in silent if found[r].survey < number and not found[r].departure]
        for rank in silent:
            found[rank] = Status(found[rank].process, silence=Liveness.NO_ANSWER)
        return found

    def judge_once(
        self, subject: str, judge: Callable[[], Verdict], first: Callable[[], None] = lambda: None
    ) -> Verdict:
        """Let the first rank that asks about `subject` do the work. The others read its verdict.

        `first` runs as soon as it is settled which rank that is.
        """
        key = f"verdict/{subject}"

        def claim(store: Store) -> bool:
            self._publish(store)
            return store.add(f"{key}/askers", 1) == 1

        try:
            is_judge = self._client.call(claim)
        finally:
            first()
        deadline = Deadline(0 if is_judge else TIMEOUTS.shared_verdict, self._clock)
        while deadline.remaining:
            if found := self._client.call(lambda store: store.get_if_set(key)):
                return decode(found, Verdict)
            self._client.check_interrupted()
            deadline.back_off()
        verdict = encode(judge())
        return decode(self._client.call(lambda store: store.set_once(key, verdict)), Verdict)

    def announce_closing(self, error: CommError, ranks: Iterable[int], *, finished: bool) -> None:
        """Tell `ranks` what to raise when they next need the store, which is about to end."""
        notice = encode(_ClosingNotice(ErrorRecord.of(error), finished))
        self._client.call(lambda store: store.set("closing", notice))
        self.survey(ranks)

    def close(self) -> None:
        """Stop answering, and leave a last status."""

        def sign_out(store: Store) -> None:
            self._publish(store)
            store.append(DEPARTED, encode(self._process.rank))

        self._stopping = True
        if self._client.interruption and self._listener.done():
            return  # The store is gone, and torch's client would log that at length.
        with contextlib.suppress(CommError):
            self._client.call(lambda store: store.set(f"ask/{self._process.rank}", "1"))
            wait_for_future(self._listener, TIMEOUTS.store_call)
            self._client.call(sign_out)

    def _publish(self, store: Store) -> None:
        # Two threads publish, and an older status that arrived last would look like silence.
        with self._publishing:
            survey = store.add("surveys", 0)
            status = replace(self._describe(store), survey=survey)
            store.set(f"status/{self._process.rank}", encode(status))
            store.add("surveys", 0)  # This returns once the server has made the write.

    def _listen(self) -> None:
        client, rank = self._client, self._process.rank
        store, key, answered = client.for_listening(), f"ask/{rank}", 0
        if store is None:
            return
        store.set_once(f"status/{rank}", encode(Status(self._process)))
        while not self._stopping:
            store.listen(key)
            if self._stopping:
                return
            store.delete([key])
            survey = store.add("surveys", 0)
            if survey == answered:
                continue  # Another thread of this rank needed the connection.
            answered, closing = survey, store.get_if_set("closing")
            if closing:  # This comes before the answer, since the store ends after that.
                notice = decode(closing, _ClosingNotice)
                client.host_finished = notice.host_finished
                client.error = notice.error.rebuild()  # type: ignore[assignment]
            self._publish(store)
            if closing:
                return
