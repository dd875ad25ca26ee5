"""`Supervisor`: notices that a verdict is needed, and gives it or asks the job's judge to.

The judge is the one monitor that surveys all ranks and announces verdicts. At first that is rank
0's. If the judge does not respond, a monitor that needs a verdict takes over.
"""

import contextlib
import math
import time

from meshcore._diagnosis.job_end import before_signal
from meshcore._diagnosis.status import Statuses
from meshcore._util.sockets import readable
from meshcore._watchdog import report
from meshcore._watchdog.bus import (
    Announcement,
    Answer,
    Collect,
    Known,
    Message,
    Outcome,
    Request,
    Survey,
    Timing,
)
from meshcore._watchdog.monitor.abort import Abort
from meshcore._watchdog.monitor.connection import Connection
from meshcore._watchdog.monitor.fault_tracker import FaultTracker
from meshcore._watchdog.monitor.host import Host
from meshcore._watchdog.monitor.metrics import Metrics
from meshcore._watchdog.monitor.missing_ranks import add_unreachable, mark_never_joined
from meshcore._watchdog.monitor.reporter import Reporter
from meshcore._watchdog.monitor.straggler_watch import StragglerWatch
from meshcore._watchdog.timeouts import TIMEOUTS


class Supervisor:
    def __init__(self, host: Host) -> None:
        self._host, self._connection = host, Connection(host)
        self._sender_id = self._connection.sender_id
        self._reporter = Reporter(host, self._connection)
        self._stragglers = StragglerWatch(host, self._connection)
        self._metrics = Metrics(host, self._reporter.counts)
        #: The lines that the last survey has given.
        self._entries: list[report.ReportEntry] = []
        self._faults = FaultTracker(self._entries.append)
        self._pending_abort: Abort | None = None
        self._epoch = 0
        #: None until the first survey shows which monitor is the judge.
        self._is_judge: bool | None = None
        #: When the judge will survey the job next.
        self._next_survey = math.inf
        self._next_stall_survey = 0.0
        #: Whether another monitor has reported a failed rank.
        self._failure_reported = False
        #: When a request was posted that no survey has followed yet.
        self._requested_at: float | None = None
        #: Until when the judge may still be surveying, and until when it needs no reminder.
        self._judge_busy_until = self._quiet_until = 0.0
        #: When this monitor last answered the judge's survey.
        self._answered_at = 0.0
        self._was_overdue = self._needs_survey = self._aborted = False

    def run(self) -> None:
        host = self._host
        while not (host.is_closed and self._is_done()):
            with self._connection.dropped_on_error():
                urgent = host.failures or self._requested_at or self._pending_abort
                self._listen(TIMEOUTS.monitor_urgent_poll if urgent else TIMEOUTS.monitor_poll)
                if host.ranks:
                    self._step()
        self._metrics.finish()
        with contextlib.suppress(OSError):
            self._disconnect()

    def _is_done(self) -> bool:
        has_open_fault = self._host.failures or self._faults.known.is_waiting
        return not has_open_fault or self._has_nothing_to_watch()

    def _has_nothing_to_watch(self) -> bool:
        host = self._host
        return self._aborted or host.is_shrinking or not any(r.is_watched for r in host.all())

    def _listen(self, seconds: float) -> None:
        wakeup = self._host.wakeup
        if bus := self._connection.bus:
            while received := bus.receive(seconds, wakeup):
                seconds = 0
                self._on_message(*received)
        else:
            readable([wakeup], seconds)
        if readable([wakeup], 0):
            wakeup.recv(4096)

    def _step(self) -> None:
        host, now = self._host, time.monotonic()
        host.sample()
        self._reporter.files.check_path()
        self._metrics.update(self._stragglers.found, now)
        if self._pending_abort:
            if self._pending_abort.is_due(now):
                self._abort()
            return
        if self._epoch != host.epoch:
            self._epoch = host.epoch
            self._faults.adopt(Known())
        overdue = any(rank.has_waited(host.settings.overdue) for rank in host.all())
        in_announced_hang = self._faults.known.is_waiting
        if overdue != self._was_overdue and (overdue or in_announced_hang):
            self._needs_survey = True
        if in_announced_hang and (self._has_rank_waiting_to_exit() or host.is_closed):
            self._needs_survey = True
        self._was_overdue = overdue
        failure_is_explained = self._faults.known.ending is not None and not self._needs_survey
        if failure_is_explained or self._has_nothing_to_watch():
            host.release(now)
        if host.failures or self._needs_survey or any(rank.is_active for rank in host.all()):
            self._connection.maintain()
        else:  # The store's host may wait for all clients to disconnect before it exits.
            self._disconnect()
        if self._has_nothing_to_watch():
            return
        failed = bool(host.failures) and now >= host.failures[0] + TIMEOUTS.after_failure
        if self._acts_as_judge():
            self._judge(failed or self._failure_reported, overdue, now)
            if not (overdue or host.failures or self._pending_abort):
                self._look_for_slow_faults(now)
        elif self._connection.bus:
            self._ask_judge(failed, overdue, now)
        for rank in host.all():
            rank.set_wait_at_exit(self._faults.known.is_waiting)

    def _has_rank_waiting_to_exit(self) -> bool:
        return any(rank.held_since is not None for rank in self._host.all())

    def _acts_as_judge(self) -> bool:
        host, connection = self._host, self._connection
        if host.is_whole_job:
            return True
        if connection.bus is None:
            is_slow = isinstance(connection.error, TimeoutError) and not host.failures
            down_for = time.monotonic() - connection.down_since
            return down_for > TIMEOUTS.store_down or not (connection.is_pending or is_slow)
        return 0 in host.ranks if self._is_judge is None else self._is_judge

    def _on_message(self, number: int, message: Message) -> None:
        host, now = self._host, time.monotonic()
        if message.sender == self._sender_id or (host.is_whole_job and type(message) is not Survey):
            return
        bus = self._connection.bus
        assert bus
        match message:
            case Request():
                self._on_request(message, now)
            case Survey():
                self._on_survey(number, message, now)
            case Timing():
                arrivals = host.arrivals(message.arrivals, bus.read_clock())
                bus.answer(number, Answer(arrivals=arrivals, ranks=len(host.ranks)))
            case Collect():
                bus.answer(number, self._reporter.collector.answer(message))
                self._judge_busy_until = now + TIMEOUTS.native_stacks + TIMEOUTS.survey_end
            case Announcement():
                self._on_announcement(message)
            case Outcome():
                self._on_outcome(message, now)

    def _on_request(self, request: Request, now: float) -> None:
        self._requested_at = self._requested_at or now
        if self._acts_as_judge():
            self._needs_survey = True
            self._failure_reported |= request.ending

    def _on_survey(self, number: int, survey: Survey, now: float) -> None:
        self._answer(number, survey)
        if not survey.arrivals:  # The sender is the judge, and not `meshcore status`.
            self._is_judge, self._requested_at, self._needs_survey = False, None, False
            self._answered_at, self._judge_busy_until = now, now + TIMEOUTS.survey_end
            self._next_survey = math.inf

    def _on_announcement(self, announcement: Announcement) -> None:
        host = self._host
        if announcement.entry.kind == report.ABORTED:
            if self._pending_abort or not self._may_abort():
                return
            self._pending_abort = Abort(host, self._connection, announcement)
        is_eviction = announcement.entry.kind == report.EVICTED
        if is_eviction and not self._may_abort():
            return
        host.notify(announcement.entry)
        if is_eviction:
            self._evict(announcement.entry.ranks)

    def _may_abort(self) -> bool:
        """Any client can write to the store, so only a job that set `abort_after` is ended."""
        return math.isfinite(self._host.settings.abort_after) and not self._aborted

    def _on_outcome(self, outcome: Outcome, now: float) -> None:
        host = self._host
        self._faults.adopt(outcome.known)
        self._judge_busy_until = 0
        self._quiet_until = now + outcome.again_within + TIMEOUTS.survey_start
        if outcome.ending or not host.failures:
            host.release(self._answered_at)
        if outcome.abort and self._may_abort():
            self._abort()

    def _answer(self, number: int, survey: Survey) -> None:
        bus, host = self._connection.bus, self._host
        assert bus
        arrivals = host.arrivals(survey.arrivals, bus.read_clock()) if survey.arrivals else []
        bus.answer(number, Answer(list(host.statuses().values()), arrivals))

    def _ask_judge(self, failed: bool, overdue: bool, now: float) -> None:
        bus = self._connection.bus
        assert bus
        needed = failed or self._needs_survey or (overdue and now >= self._quiet_until)
        if not needed or now < self._judge_busy_until:
            self._requested_at = None
        elif self._requested_at is None:
            if bus.post(Request(self._sender_id, failed), only_if_next=True) is not None:
                self._requested_at = now
        elif now > self._requested_at + TIMEOUTS.survey_start:
            # The monitor whose survey is posted first takes over. The rest see it, and wait again.
            self._judge(failed, overdue, now, taking_over=True)

    def _judge(self, failed: bool, overdue: bool, now: float, *, taking_over: bool = False) -> None:
        host, faults = self._host, self._faults
        if overdue and self._next_survey == math.inf:
            self._next_survey = now
        if not (failed or taking_over or self._needs_survey or now >= self._next_survey):
            return
        statuses = self._survey(failed, only_if_next=taking_over)
        if statuses is None:
            return
        self._needs_survey = self._failure_reported = False
        if failed and not faults.examine_end(statuses, host.settings, last_chance=False):
            time.sleep(TIMEOUTS.second_survey)
            now, statuses = time.monotonic(), self._survey(failed) or statuses
            faults.examine_end(statuses, host.settings, last_chance=True)
        next_step = faults.examine_hang(
            statuses, host.settings, time.monotonic(), is_elastic=host.is_elastic
        )
        faults.examine_stall(statuses, host.settings)
        again_in = next_step.again_in
        if again_in is None and overdue:  # The survey did not confirm the wait.
            again_in = host.settings.overdue / 2
        self._next_survey = math.inf if again_in is None else time.monotonic() + again_in
        lines = [*self._entries, next_step.abort] if next_step.abort else self._entries.copy()
        self._entries.clear()
        last = self._reporter.announce_survey(lines, statuses, ending=failed)
        if last and last.entry.kind == report.EVICTED:
            self._evict(last.entry.ranks)
        elif last and next_step.abort:
            self._pending_abort = Abort(host, self._connection, last)
        if failed or not host.failures:
            host.release(now)
        if (bus := self._connection.bus) and not host.is_whole_job:
            again = (next_step.again_in or 0) + TIMEOUTS.answers
            bus.post(Outcome(self._sender_id, faults.known, failed, again))
        elif failed and before_signal(statuses, None):
            self._reporter.join_termination(statuses)

    def _look_for_slow_faults(self, now: float) -> None:
        """Faults in which no rank waits for long: a stall of the whole job, and stragglers."""
        host = self._host
        if now >= self._next_stall_survey and host.has_stalled():
            self._needs_survey, self._next_stall_survey = True, now + host.settings.stalled
        for late in self._stragglers.search_if_due(now):
            self._reporter.announce_straggler(late)

    def _survey(self, failed: bool, *, only_if_next: bool = False) -> Statuses | None:
        """All ranks' statuses. With `only_if_next`, None if another monitor has posted first."""
        host, connection, bus = self._host, self._connection, self._connection.bus
        if host.is_whole_job or bus is None:
            return add_unreachable(
                host.statuses(), host.hello, connection.error, store_was_up=connection.was_up
            )
        number = bus.post(Survey(self._sender_id), only_if_next=only_if_next)
        if number is None:
            return None
        self._is_judge, self._requested_at = True, None
        grace = TIMEOUTS.answers_after_failure if failed else TIMEOUTS.answers
        statuses, _ = bus.collect(number, host.hello.size, host.statuses(), grace)
        return mark_never_joined(statuses, one_host=host.hello.one_host)

    def _abort(self) -> None:
        self._aborted, self._pending_abort = True, None
        self._host.abort_ranks(self._host.all())

    def _evict(self, ranks: tuple[int, ...]) -> None:
        """The other ranks make a new world, which has monitors of its own."""
        self._aborted = True
        self._host.abort_ranks([rank for rank in self._host.all() if rank.hello.rank in ranks])

    def _disconnect(self) -> None:
        """Leave the ranks' final statuses in the store for later surveys, and disconnect."""
        host, bus = self._host, self._connection.bus
        if bus and not host.is_whole_job:
            bus.leave_final_statuses(host.statuses().values())
            if self._next_survey < math.inf:
                bus.post(Outcome(self._sender_id, self._faults.known))
        self._next_survey = math.inf
        self._connection.drop(None)
