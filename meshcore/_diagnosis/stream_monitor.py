"""Logs why a device's stream is stuck. No call of ours is there to raise it."""

import logging
import threading
from collections.abc import Callable, Iterable
from typing import Protocol

from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._diagnosis.status import Call
from meshcore._util.threads import ThreadPool
from meshcore.errors import CommError

_log = logging.getLogger("meshcore")

# A stream is explained this long before its timeout, when torch's watchdog ends the process.
_LEAD = 20.0
_POLL_INTERVAL = 0.5


class Stream(Protocol):
    id: str

    @property
    def label(self) -> str: ...

    @property
    def seconds(self) -> float:
        """The timeout."""

    def unfinished_call(self, older_than: float) -> Call | None: ...


class StreamMonitor:
    def __init__(self, diagnoser: Diagnoser, streams: Callable[[], Iterable[Stream]]) -> None:
        self._diagnoser = diagnoser
        self._streams = streams
        self._logged: set[tuple[str, Call]] = set()
        self._closed = threading.Event()
        self._threads = ThreadPool("streams")
        self._threads.submit(self._run)

    def close(self) -> None:
        self._closed.set()
        self._threads.close()

    def _run(self) -> None:
        while not self._closed.wait(_POLL_INTERVAL):
            for stream in self._streams():
                age = max(stream.seconds - _LEAD, stream.seconds / 2)
                call = stream.unfinished_call(age)
                if call and self._diagnoser.client and (stream.id, call) not in self._logged:
                    self._logged.add((stream.id, call))
                    self._explain(stream, call, age)

    def _explain(self, stream: Stream, call: Call, age: float) -> None:
        subject = f"{stream.id}/stuck/{call[1] or f'message of {self._diagnoser.process.rank}'}"
        try:
            lines = self._diagnoser.judge(stream.id, subject).lines()
        except CommError as loss:
            lines = [str(loss)]
        if stream.unfinished_call(age) == call:
            headline = f"{call[0]} on {stream.label} is unfinished after {age:g} s."
            ending = f"The job will be ended at {stream.seconds:g} s."
            _log.error("\n".join([f"{headline} {ending}", *lines]))
