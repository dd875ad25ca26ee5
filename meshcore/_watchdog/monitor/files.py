"""`Files`: writes the report and the evidence, on a file system that may fail or hang."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from meshcore._util.threads import ThreadPool, wait_for_future
from meshcore._watchdog import evidence_file, report
from meshcore._watchdog.evidence_file import EvidenceFile
from meshcore._watchdog.monitor.host import Host
from meshcore._watchdog.settings import can_write
from meshcore._watchdog.timeouts import TIMEOUTS

T = TypeVar("T")


class Files:
    def __init__(self, host: Host) -> None:
        self._host, self._threads = host, ThreadPool("files")
        self._checked: str | None = None
        self._hanging: Future[Any] | None = None

    def check_path(self) -> None:
        """Say at the start that the report cannot be written, while that can still be mended."""
        path = self._host.settings.report
        if path is None or path == self._checked:
            return

        def check() -> None:
            if not can_write(path):
                self._host.print_message(
                    f"the report cannot be written to {path!r}. Name a file in a writable folder. "
                    "The job is still watched."
                )

        self._checked = path
        self._threads.submit(check)

    def takes_evidence(self) -> bool:
        """Evidence goes beside a regular file, and not beside /dev/stdout or a pipe."""
        path = self._host.settings.report
        if path is None or path.startswith(("/dev/std", "/dev/fd/", "/proc/")):
            return False
        return self._holds(
            lambda: can_write(path) and (os.path.isfile(path) or not os.path.exists(path))
        )

    def has_parts(self, path: str) -> bool:
        return self._holds(lambda: bool(evidence_file.parts_of(path)))

    def append(self, entry: report.ReportEntry) -> None:
        if path := self._host.settings.report:
            self._write("the report", partial(report.append, entry, path))

    def write_evidence(self, evidence: EvidenceFile, path: str) -> bool:
        write = partial(evidence_file.write, evidence_file.encode(evidence), path)
        return self._write("the evidence", write)

    def _holds(self, condition: Callable[[], bool]) -> bool:
        with contextlib.suppress(OSError):
            return self._run(condition)
        return False

    def _write(self, what: str, write: Callable[[], None]) -> bool:
        return report.try_writing(what, partial(self._run, write), self._host.print_message)

    def _run(self, job: Callable[[], T]) -> T:
        """While an earlier job hangs, a new one is still started, but not waited for."""
        future = self._threads.submit(job)
        if self._hanging is None or self._hanging.done():
            if wait_for_future(future, TIMEOUTS.file_write):
                return future.result()
            self._hanging = future
        raise TimeoutError("the file system does not answer")
