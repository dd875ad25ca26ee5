"""`Collector`: gathers the evidence for a line of the report, and writes it beside the report."""

import contextlib
import os
import time
from collections.abc import Iterator

from meshcore._store.identity import digest
from meshcore._watchdog import evidence_file, report
from meshcore._watchdog.bus import Answer, Collect
from meshcore._watchdog.evidence_file import EvidenceFile
from meshcore._watchdog.monitor import host_evidence
from meshcore._watchdog.monitor.connection import Connection
from meshcore._watchdog.monitor.files import Files
from meshcore._watchdog.monitor.host import Host
from meshcore._watchdog.report import ReportEntry
from meshcore._watchdog.timeouts import TIMEOUTS

#: Reading a native stack pauses its rank, and takes a core for about half a second.
_MAX_NATIVE = 8


class Collector:
    def __init__(self, host: Host, connection: Connection, files: Files) -> None:
        self._host, self._connection, self._files = host, connection, files
        self._parts_written: set[str] = set()

    def answer(self, request: Collect) -> Answer:
        evidence = evidence_file.encode(self._own(request))
        return Answer(evidence=evidence, ranks=len(self._host.ranks))

    def write(self, entry: ReportEntry, answering: int, *, ending: bool) -> str | None:
        """Returns the file's path. `answering` is the number of ranks whose monitors can answer."""
        if not self._files.takes_evidence():
            return None
        # If nobody is at fault, one rank shows where in the backend they all wait.
        native = entry.ranks[:_MAX_NATIVE] or entry.only_waiting[:1]
        if entry.kind in (report.STRAGGLER, report.TERMINATED):
            native = ()
        request = Collect(self._connection.sender_id, native, ending)
        evidence = evidence_file.merge(self._parts(request, answering))
        path = self._path_of_part(ending=ending)
        if path is None or path in self._parts_written:
            name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"
            path = evidence_file.path_beside(self._host.settings.report or "", name)
        else:
            self._parts_written.add(path)
        return path if self._files.write_evidence(evidence, path) else None

    def join_others(self) -> str | None:
        """Add a part to evidence that another host begins, although this one has no verdict.

        A signal ends the store along with the job. The host at fault then sees no rank that waits.
        """
        path = self._path_of_part(ending=True)
        if path is None or path in self._parts_written or not self._files.takes_evidence():
            return None
        self._parts_written.add(path)
        evidence = self._own(Collect(self._connection.sender_id, (), ending=True))
        deadline = time.monotonic() + TIMEOUTS.first_part
        while not self._files.has_parts(path):
            if time.monotonic() > deadline:
                return None
            time.sleep(TIMEOUTS.monitor_poll)
        return path if self._files.write_evidence(evidence, path) else None

    def _path_of_part(self, *, ending: bool) -> str | None:
        """Without the store, each host writes a part, under a name that all of them arrive at."""
        host, connection, path = self._host, self._connection, self._host.settings.report
        if connection.bus or host.is_whole_job or not (connection.token and path):
            return None
        hello = host.hello
        name = digest((connection.token, hello.identity.attempt, hello.generation, ending))
        return evidence_file.path_beside(path, name, hello.rank)

    def _own(self, request: Collect) -> EvidenceFile:
        return host_evidence.of_ranks(self._host.all(), request.native, _native_seconds(request))

    def _parts(self, request: Collect, answering: int) -> Iterator[EvidenceFile]:
        host, bus = self._host, self._connection.bus
        number = None
        with self._connection.dropped_on_error():
            number = bus.post(request) if bus and not host.is_whole_job else None
        yield self._own(request)
        if bus is None or number is None:
            return
        grace = TIMEOUTS.answers_after_failure if request.ending else TIMEOUTS.answers
        others = answering - len(host.ranks)
        with self._connection.dropped_on_error():
            for answer in bus.gather(number, others, _native_seconds(request) + grace):
                with contextlib.suppress(ValueError):  # Any client can write to the store.
                    yield evidence_file.decode(answer.evidence)


def _native_seconds(request: Collect) -> float:
    return TIMEOUTS.native_stacks_after_failure if request.ending else TIMEOUTS.native_stacks
