"""`Reporter`: takes each line to standard error, the report, the metrics and the ranks."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import msgspec

from meshcore._diagnosis import call_log
from meshcore._diagnosis.status import Statuses
from meshcore._diagnosis.stragglers import Straggler
from meshcore._diagnosis.verdict import Cause
from meshcore._store.identity import RankSet
from meshcore._store.liveness import Liveness
from meshcore._util.formatting import printable
from meshcore._watchdog import report
from meshcore._watchdog.bus import Announcement
from meshcore._watchdog.monitor import entries
from meshcore._watchdog.monitor.collector import Collector
from meshcore._watchdog.monitor.connection import Connection
from meshcore._watchdog.monitor.files import Files
from meshcore._watchdog.monitor.host import Host
from meshcore._watchdog.report import ReportEntry


class Reporter:
    """Without the store, every monitor judges by itself.

    To avoid a message from each, a host then reports only faults of its own ranks, and the host of
    the highest rank reports the rest.
    """

    def __init__(self, host: Host, connection: Connection) -> None:
        self._host, self._connection = host, connection
        self.files = Files(host)
        self.collector = Collector(host, connection, self.files)
        #: The lines that this host has reported, by kind.
        self.counts: Counter[str] = Counter()

    def announce_survey(
        self, lines: Sequence[ReportEntry], statuses: Statuses, *, ending: bool
    ) -> Announcement | None:
        """The lines that one survey has given share their evidence. Returns the last."""
        if self._host.is_shrinking or not lines:
            return None
        answering, evidence = _answering(statuses, self._host), None
        for line in lines:
            if line.kind != report.RESOLVED:
                line = replace(line, evidence=evidence)
            announcement = self._announce(line, answering, ending=ending)
            evidence = announcement.entry.evidence
        return announcement

    def announce_straggler(self, late: Straggler) -> None:
        step = min(rank.log.words[call_log.STEPS] for rank in self._host.all())
        self._announce(entries.straggling(late, step), range(self._host.hello.size))

    def join_termination(self, statuses: Statuses) -> None:
        """A signal has ended the store. Ranks may have been waiting only on other hosts."""
        if evidence := self.collector.join_others():
            self._announce(entries.terminated_elsewhere(statuses, evidence), ())

    def _announce(
        self, entry: ReportEntry, answering: Collection[int], *, ending: bool = False
    ) -> Announcement:
        """`answering` has the ranks whose monitors can be asked. With `ending`, time is short."""
        host, connection = self._host, self._connection
        identity, is_ours = host.hello.identity, self._is_ours_to_report(entry)
        entry = self._with_note(replace(entry, job=identity.job, attempt=identity.attempt))
        if is_ours:
            host.print_message(entry.message)
        if entry.kind != report.RESOLVED and entry.evidence is None:
            path = self.collector.write(entry, len(answering), ending=ending)
            entry = replace(entry, evidence=path)
        if is_ours:
            self.files.append(entry)
            self.counts[entry.kind] += 1
        host.notify(entry)
        announcement = Announcement(connection.sender_id, entry, RankSet.of(answering))
        with connection.dropped_on_error():
            if connection.bus and not host.is_whole_job:
                # The store's format needs valid Unicode, and a path may not be.
                posted = replace(entry, evidence=entry.evidence and printable(entry.evidence))
                connection.bus.post(msgspec.structs.replace(announcement, entry=posted))
        return announcement

    def _sees_whole_job(self) -> bool:
        return bool(self._connection.bus or self._host.is_whole_job or self._host.hello.one_host)

    def _is_about_own_ranks(self, entry: ReportEntry) -> bool:
        return bool(entry.ranks) and all(rank in self._host.ranks for rank in entry.ranks)

    def _is_ours_to_report(self, entry: ReportEntry) -> bool:
        has_highest_rank = self._host.hello.size - 1 in self._host.ranks
        return self._sees_whole_job() or self._is_about_own_ranks(entry) or has_highest_rank

    def _with_note(self, entry: ReportEntry) -> ReportEntry:
        if self._sees_whole_job() or self._is_about_own_ranks(entry):
            return entry
        if entry.kind in (report.RESOLVED, report.ABORTED, report.EVICTED):
            return entry
        note = "The store does not answer, so no other host was asked."
        if self._host.store is None:
            note = "Other hosts can be asked only through a TCPStore."
        return replace(entry, message=f"{entry.message}\n  {note}")


def _answering(statuses: Statuses, host: Host) -> list[int]:
    """The ranks whose monitors still listen. A monitor does while any of its ranks is active."""
    silent = Liveness.NO_ANSWER, Liveness.NEVER_JOINED
    heard = [s for s in statuses.values() if s.process.host_id and s.silence not in silent]
    listening = {
        status.process.host_id
        for status in heard
        if status.silence != Liveness.UNWATCHED
        if not (status.departure and status.departure.cause == Cause.CLOSED)
    }
    return [s.rank for s in heard if s.process.host_id in listening or s.rank in host.ranks]
