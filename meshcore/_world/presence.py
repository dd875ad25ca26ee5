"""`Presence`: lets ranks ask each other what they are doing, and tells them who has left.

A thread on each rank waits on a key of its own, so a healthy job sends nothing.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from meshcore._settings import LONGEST_TIMEOUT
from meshcore._threads import finishes, run_aside
from meshcore._wording import name_ranks
from meshcore._world import verdicts
from meshcore._world.line import STORE_PATIENCE, Line, as_line, read_lines
from meshcore._world.vigil import Vigil
from meshcore.errors import CommError, CommTimeoutError

#: What a rank says about itself. `blame` describes the fields.
State = dict[str, Any]

#: A rank that takes longer than this to answer counts as dead or frozen.
_GRACE = 2.0
_GRACE_PER_RANK = 0.001
_INQUIRY_PATIENCE = 12.0


class Presence:
    def __init__(
        self, line: Line, introduction: State, size: int, activity: Callable[[Any], State]
    ) -> None:
        """`activity` describes this rank. It runs on any thread, and gets a store to read."""
        self.line = line
        self.rank: int = introduction["rank"]
        #: Why this rank is leaving, once it is.
        self.departure: str | None = None
        #: The first failure that this rank traced to its cause.
        self.finding: dict[str, Any] | None = None
        self._size = size
        self._activity = activity
        self._introduction = introduction
        self._found_silent: set[int] = set()
        self._stopping = False
        self._publishing = threading.Lock()
        self._listener: Future[None] = run_aside("presence", self._listen)

    def own_state(self, store: Any) -> State:
        clock = store.add("clock", 0)
        notes = {"clock": clock, "left": self.departure, "finding": self.finding}
        return {**self._introduction, **notes, **self._activity(store)}

    def publish(self, store: Any) -> None:
        # Two threads publish, and an older state that landed last would look like silence.
        with self._publishing:
            store.set(f"state/{self.rank}", as_line(self.own_state(store)))
            store.add("clock", 0)  # A set is not acknowledged. This returns once it has landed.

    def _listen(self) -> None:
        store, key = self.line.for_listening(), f"ask/{self.rank}"
        while store is not None:
            began = time.monotonic()
            try:
                store.wait([key], LONGEST_TIMEOUT)
            except RuntimeError:
                if time.monotonic() - began < LONGEST_TIMEOUT.total_seconds() / 2:
                    raise
                continue
            if self._stopping:
                return
            store.delete_key(key)
            farewell = store.get("farewell") if store.check(["farewell"]) else None
            self.publish(store)
            if farewell:
                self.line.loss = verdicts.error_in(farewell)  # type: ignore[assignment]
                return
            if self._stopping:
                return

    def survey(self, ranks: Iterable[int]) -> dict[int, State]:
        """Ask ranks for their states. Those that do not answer get `"silent": True`."""
        asked = sorted(ranks)
        if not asked:
            return {}

        def ring(store: Any) -> int:
            now: int = store.add("clock", 1)
            store.multi_set([f"ask/{rank}" for rank in asked], ["1"] * len(asked))
            return now

        now = self.line.ask(ring)
        grace = Vigil(_GRACE + _GRACE_PER_RANK * len(asked))
        keys = [f"state/{rank}" for rank in asked]
        while True:
            time.sleep(0.005 + grace.waited / 4)
            expired = not grace.left
            states = list(map(json.loads, self.line.ask(lambda store: store.multi_get(keys))))
            silent = [state for state in states if state["clock"] < now and not state.get("left")]
            if expired or not silent:
                break
        for state in silent:
            state["silent"] = True
            self._found_silent.add(state["rank"])
        return dict(zip(asked, states, strict=True))

    def inquire_once(
        self, subject: str, inquire: Callable[[], Any], first: Callable[[], None] = lambda: None
    ) -> Any:
        """Let the first rank to ask about `subject` do the work, and the others read its answer.

        `first` runs as soon as it is settled which rank that is.
        """
        key = f"finding/{subject}"

        def claim(store: Any) -> bool:
            self.publish(store)
            return bool(store.add(f"{key}/inquirers", 1) == 1)

        try:
            ours = self.line.ask(claim)
        finally:
            first()
        patience = Vigil(0 if ours else _INQUIRY_PATIENCE)
        while patience.left:
            if found := self.line.ask(lambda store: store.check([key]) and store.get(key)):
                return json.loads(found)
            time.sleep(0.01 + patience.waited / 8)
        answer = json.dumps(inquire())
        return json.loads(self.line.ask(lambda store: store.compare_set(key, "", answer)))

    def leave(self, linger: float | None, on_delay: Callable[[], None]) -> None:
        """Say goodbye. A store that we host stays up for `linger` seconds if others need it.

        `on_delay` runs if they do.
        """
        with contextlib.suppress(CommError):
            self._stopping = True
            self.line.ask(lambda store: store.set(f"ask/{self.rank}", "1"))
            finishes(self._listener, STORE_PATIENCE)

            def sign_out(store: Any) -> None:
                self.publish(store)
                store.append("left", as_line(self.rank))

            self.line.ask(sign_out)
            if self.rank == 0 and self.line.address and not self.line.outlives_ranks:
                briefly = _GRACE + 1
                self._see_others_off(linger if linger and self.line.hosted else briefly, on_delay)
        self.line.hang_up()

    def _see_others_off(self, patience: float, on_delay: Callable[[], None]) -> None:
        """The store may end with this process, and the others may still need it."""
        vigil, next_survey = Vigil(patience), _GRACE
        while True:
            gone = set(read_lines(self.line.ask(lambda store: store.get("left"))))
            gone |= self._found_silent | set((self.finding or {}).get("silent", ()))
            if not (remaining := set(range(self._size)) - gone):
                return
            if not vigil.left or remaining <= set((self.finding or {}).get("ranks", ())):
                break
            if vigil.waited > next_survey:
                on_delay()
                self.survey(remaining)
                next_survey = vigil.waited * 1.5
            if patience > 2 * _GRACE:
                vigil.report(lambda who=remaining: f"to close the store, for {name_ranks(who)}")  # type: ignore[misc]
            time.sleep(min(0.01 + vigil.waited / 10, 0.25))
        if self.line.keeper == self.rank:
            farewell = verdicts.failure(self._parting_error())
            self.line.ask(lambda store: store.set("farewell", farewell))
            self.survey(remaining)

    def _parting_error(self) -> CommError:
        message = f"The store is gone: rank {self.rank}, which hosted it, {self.departure}."
        if self.finding and self.finding["ranks"]:
            lines = [f"{message} It had found:", *self.finding["lines"]]
            kind = CommTimeoutError if self.finding["timed_out"] else CommError
            return kind("\n".join(lines), ranks=self.finding["ranks"])
        return CommError(f"{message} Keep that rank's world open to the end.", ranks=[self.rank])
