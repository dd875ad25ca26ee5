"""`Metrics`: keeps a file up to date for node_exporter's textfile collector."""

import os
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from meshcore._diagnosis import call_log
from meshcore._diagnosis.stragglers import Straggler
from meshcore._diagnosis.verdict import Kind
from meshcore._util.threads import ThreadPool, wait_for_future
from meshcore._watchdog import report
from meshcore._watchdog.monitor.host import Host
from meshcore._watchdog.timeouts import TIMEOUTS

if TYPE_CHECKING:
    from prometheus_client import Metric

#: Each count is there from the start, or Prometheus would miss its first increase.
_KINDS = (
    *Kind,
    report.ABORTED,
    report.EVICTED,
    report.TERMINATED,
    report.STALLED,
    report.STRAGGLER,
)


@dataclass(frozen=True)
class _Values:
    """A collector, as `prometheus_client` defines it."""

    job: str
    #: By rank.
    steps: dict[int, int]
    call_ages: dict[int, float]
    waiting: int
    faults: dict[str, int]
    stragglers: Sequence[Straggler]

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily as Counter
        from prometheus_client.core import GaugeMetricFamily as Gauge

        # Prometheus keeps the labels `job` and `instance` for itself.
        by_rank = ["job_id", "rank"]
        steps = Counter("meshcore_steps", "Optimizer steps finished.", labels=by_rank)
        for rank, count in self.steps.items():
            steps.add_metric([self.job, str(rank)], count)
        about = "Time since a call of the rank began or ended."
        ages = Gauge("meshcore_last_call_age_seconds", about, labels=by_rank)
        for rank, seconds in self.call_ages.items():
            ages.add_metric([self.job, str(rank)], seconds)
        about = "Ranks on this host that have waited in a call for a second or more."
        waiting = Gauge("meshcore_waiting_ranks", about, labels=["job_id"])
        waiting.add_metric([self.job], self.waiting)
        about = "Faults that this host has reported."
        faults = Counter("meshcore_faults", about, labels=["job_id", "kind"])
        for kind, count in self.faults.items():
            faults.add_metric([self.job, kind], count)
        about = "Time that a straggler adds to each step."
        costs = Gauge("meshcore_straggler_cost_seconds", about, labels=[*by_rank, "rank_host"])
        for late in self.stragglers:
            costs.add_metric([self.job, str(late.rank), late.host], late.seconds_per_step)
        about = "When this file was written. It stops if the monitor is killed."
        updated = Gauge("meshcore_update_timestamp_seconds", about, labels=["job_id"])
        updated.add_metric([self.job], round(time.time()))
        yield from (steps, ages, waiting, faults, costs, updated)


class Metrics:
    """Writing runs on a thread, so that a file system that hangs stops nothing else."""

    def __init__(self, host: Host, faults: Mapping[str, int]) -> None:
        self._host, self._faults = host, faults
        self._threads = ThreadPool("metrics")
        self._writing: Future[None] | None = None
        self._next_write, self._faults_written, self._has_failed = 0.0, 0, False

    def update(self, stragglers: Sequence[Straggler], now: float) -> None:
        is_idle = self._writing is None or self._writing.done()
        faults = sum(self._faults.values())  # The monitor may be killed soon after a fault.
        is_due = now >= self._next_write or faults != self._faults_written
        if self._host.settings.metrics and is_due and is_idle:
            self._next_write, self._faults_written = now + TIMEOUTS.metrics, faults
            self._start_writing(self._read(stragglers, has_ended=False))

    def finish(self) -> None:
        """Leave the counts for a last scrape, and no gauge that would keep an alert firing."""
        if self._writing and wait_for_future(self._writing, TIMEOUTS.stderr_write):
            self._start_writing(self._read((), has_ended=True))
            wait_for_future(self._writing, TIMEOUTS.stderr_write)

    def _read(self, stragglers: Sequence[Straggler], *, has_ended: bool) -> _Values:
        host, now = self._host, time.monotonic_ns()
        active = [rank for rank in host.all() if rank.is_active and not has_ended]
        return _Values(
            host.hello.identity.job or "",
            {rank.process.rank: rank.log.words[call_log.STEPS] for rank in host.all()},
            {
                rank.process.rank: round((now - rank.log.changed_at) / 1e9, 3)
                for rank in active
                if rank.log.changed_at
            },
            sum(rank.has_waited(1) for rank in active),
            {str(kind): self._faults.get(kind, 0) for kind in _KINDS},
            stragglers,
        )

    def _start_writing(self, values: _Values) -> None:
        pattern = self._host.settings.metrics or ""
        job = re.sub(r"[^\w.-]", "_", values.job) or "job"
        path = pattern.replace("{host}", socket.gethostname()).replace("{job}", job)
        self._writing = self._threads.submit(partial(self._write, values, path))

    def _write(self, values: _Values, path: str) -> None:
        from prometheus_client import write_to_textfile

        def replace_file() -> None:
            if os.path.exists(path) and not os.path.isfile(path):  # Such as /dev/null.
                raise FileExistsError(f"{path!r} is not a regular file")
            write_to_textfile(path, values)

        def show_once(text: str) -> None:
            if not self._has_failed:
                self._has_failed = True
                self._host.print_message(text)

        report.try_writing("the metrics", replace_file, show_once)
