"""`Rank`: what a monitor knows of one process that has registered."""

import contextlib
import os
import signal
import socket
import threading
import time
from dataclasses import replace

from meshcore._diagnosis import call_log, stack
from meshcore._diagnosis.status import Health, Status
from meshcore._diagnosis.verdict import Cause, Departure
from meshcore._store.identity import Process
from meshcore._store.liveness import Liveness
from meshcore._util.formatting import printable
from meshcore._watchdog import messages
from meshcore._watchdog.messages import Thread
from meshcore._watchdog.monitor import processes, stacks
from meshcore._watchdog.monitor.idle_timer import IdleTimer
from meshcore._watchdog.monitor.progress import Progress, last_thread, read_progress
from meshcore._watchdog.monitor.shared_log import SharedLog
from meshcore._watchdog.monitor.stack_samples import StackSamples
from meshcore._watchdog.settings import Settings
from meshcore._watchdog.timeouts import TIMEOUTS


class Rank:
    """The server's thread updates a `Rank`, and the supervisor's thread reads it."""

    def __init__(
        self, link: socket.socket, process: Process, hello: messages.Hello, descriptors: list[int]
    ) -> None:
        self.hello, self.process = hello, process
        self.log, self.samples = SharedLog(descriptors[0]), StackSamples()
        self.standard_error = descriptors[1] if descriptors[1:] else None
        self.left: messages.Left | None = None
        self.departure: Departure | None = None
        #: When the process ended, or the rank left the job.
        self.gone_at: int | None = None
        self.is_connected, self.is_watched, self.has_exited = True, True, False
        #: When the rank began to wait for a `Release`.
        self.held_since: float | None = None
        self.idle = IdleTimer(time.monotonic())
        self._link = link
        #: The last result of `has_waited`, with the time of the log's change that it is for.
        self._waiting: tuple[int, bool] = 0, False
        self._answered = threading.Event()
        #: The progress at which the rank last stayed for seconds, and since when.
        self._lingered: tuple[Progress, int] | None = None
        self._thread = self._notices = 0

    @property
    def is_active(self) -> bool:
        return self.is_watched and self.departure is None

    @property
    def is_in_callback(self) -> bool:
        """Whether `on_fault` is running or about to. It cannot start while the GIL is held."""
        if not self.is_connected or self._is_stopped():
            return False
        is_unread = self.log.words[call_log.NOTICES] < self._notices
        can_read = self.log.seconds_since_heartbeat < TIMEOUTS.gil_held
        return (is_unread and can_read) or self.log.words[call_log.CALLBACKS] > 0

    def send(self, message: messages.FromMonitor) -> None:
        with contextlib.suppress(OSError):
            self._link.send(messages.pack(message), socket.MSG_NOSIGNAL)
            self._notices += isinstance(message, messages.Notice)

    def receive_stack(self, answer: messages.Stack) -> None:
        self.samples.add(answer)
        self._answered.set()

    def set_wait_at_exit(self, wanted: bool) -> None:
        self.log.words[call_log.ATTENTION] = wanted

    def kill(self) -> None:
        """The open socket proves that the pid still belongs to the process that registered."""
        if self.is_connected:
            with contextlib.suppress(OSError):
                os.kill(self.process.pid, signal.SIGKILL)

    def sample(self, settings: Settings) -> None:
        """This is the only work that the monitor does for a rank that keeps making calls."""
        self._sample_log()
        if self.is_active and self.idle.changed_at and self.samples.is_due(settings):
            progress = self._progress()
            if not any(group.health != Health.HEALTHY for group in progress.groups.values()):
                self._lingered = progress, time.monotonic_ns() - int(self.idle.seconds * 1e9)
            self.send(messages.Ask(self._thread))

    def has_waited(self, seconds: float) -> bool:
        """Whether the rank has been waiting in one healthy call for this long."""
        if not self.is_active or self.idle.seconds < seconds:
            return False
        if self._waiting[0] != self.idle.changed_at:
            progress = self._progress()
            group = progress.groups[progress.waits_in] if progress.waits_in else None
            is_waiting = group is not None and group.health == Health.HEALTHY
            self._waiting = self.idle.changed_at, is_waiting
        return self._waiting[1]

    def has_outlived_timeout(self) -> bool:
        """Whether its device was in a call until the timeout, and no call has succeeded since."""
        progress = read_progress(*self.log.read(), gone_at=self.gone_at)
        group = progress.groups[progress.waits_in] if progress.waits_in else None
        return progress.is_on_stream and group is not None and group.health == Health.TIMED_OUT

    def status(self, settled: float) -> Status:
        """Waits shorter than `settled` seconds are ignored. This may block for a second."""
        if not self.is_watched:
            return Status(self.process, silence=Liveness.UNWATCHED)
        seen = Status(self.process) if self.departure else self._locate()
        departure, left = self.departure, self.left  # The rank may have left meanwhile.
        self._sample_log()
        progress = self._progress()
        status = self._combine(seen, progress, self.idle.seconds)
        if departure or status.has_failed:
            status = replace(status, earlier=self._earlier(progress))
        if departure:
            gone = replace(status, departure=departure, silence=None, where=progress.where)
            return _with_departure(gone, left)
        if status.silence == Liveness.STOPPED or not (
            status.has_failed or self.idle.seconds >= settled
        ):
            return replace(status, waits_in=None)
        return _at_its_call(status, progress)

    def threads(self) -> tuple[Thread, ...]:
        """The last stacks that were read, unless the rank has moved on since."""
        if self.left and self.left.frames:
            return (Thread("the exception's traceback", True, self.left.frames),)
        threads, read_at = self.samples.threads, self.samples.read_at
        if self.is_active and time.monotonic_ns() - read_at < TIMEOUTS.fresh_stack * 1e9:
            return threads
        if not threads or read_at < self._progress().succeeded[1]:
            return ()
        return tuple(replace(thread, name=f"{thread.name}, as last seen") for thread in threads)

    def native_threads(self, seconds: float) -> tuple[Thread, ...]:
        """This pauses the process. It returns nothing if the process cannot be read."""
        if self.is_active and self.is_connected:
            with contextlib.suppress(stacks.UnreadableError):
                found = stacks.read_stacks(self.process.pid, seconds, native=True)
                return found.threads(self._choose_thread(found, None))
        return ()

    def _sample_log(self) -> None:
        changed_at = self.log.changed_at
        self.idle.sample(changed_at, time.monotonic(), self._is_stopped)
        self.samples.advance(changed_at, self.log.words[call_log.ACTIVITY], self.idle.seconds)

    def _is_stopped(self) -> bool:
        state = processes.state_of(self.process.pid) if self.is_connected else None
        return state is not None and state.is_stopped

    def _progress(self) -> Progress:
        (records, channels, counts), left = self.log.read(), self.left
        self._thread = last_thread(records, channels)
        # If a rank leaves for another reason, it had recovered from any failed call.
        with_failure = left is None or left.from_call
        return read_progress(
            records, channels, counts, gone_at=self.gone_at, with_failure=with_failure
        )

    def _combine(self, seen: Status, progress: Progress, waited: float) -> Status:
        failed = progress.failed_at
        expected, since_expected = self.log.expected_wait(progress.expected_until)
        return replace(
            seen,
            groups=progress.groups,
            waits_in=progress.waits_in,
            waited=waited,
            since_failure=failed and (time.monotonic_ns() - failed) / 1e9,
            last_call=progress.last_call,
            node=self.hello.identity.node,
            steps=self.log.words[call_log.STEPS],
            still=self.samples.still,
            expected=expected,
            since_expected=since_expected,
            nan=self.log.first_nan(recovered_at=progress.succeeded[0]),
        )

    def _earlier(self, now: Progress) -> Status | None:
        """The status before the rank left or failed, if no call has succeeded since."""
        if self._lingered is None or self._lingered[0].succeeded != now.succeeded:
            return None
        progress, since = self._lingered
        seen = _status_from(self.process, self.samples.reply)
        waited = ((self.gone_at or time.monotonic_ns()) - since) / 1e9
        return _at_its_call(self._combine(seen, progress, waited), progress)

    def _locate(self) -> Status:
        """Ask the rank where it is. If it cannot answer, read its stacks from outside."""
        stopped = self._is_stopped()
        self._thread = last_thread(*self.log.read()[:2])
        self._answered.clear()
        self.send(messages.Ask(self._thread))
        has_answered = not stopped and self._answered.wait(TIMEOUTS.stack_reply)
        if has_answered and (answer := self.samples.reply):
            status = _status_from(self.process, answer)
            return self._with_worker(status, answer) if answer.in_loader else status
        silence = None
        if stopped:
            silence = Liveness.STOPPED
        elif self.log.seconds_since_heartbeat > TIMEOUTS.gil_held:
            silence = Liveness.GIL
        try:
            found = stacks.read_stacks(self.process.pid)
        except stacks.UnreadableError as error:
            return Status(self.process, silence=silence, unreadable=printable(str(error)))
        chosen = self._choose_thread(found, None if stopped else found.holds_gil)
        where = stack.locate(found.places.get(chosen, []), self.hello.script_folder)
        reply = messages.Stack(where, None, False, found.threads(chosen))
        self.samples.add(reply)
        return replace(_status_from(self.process, reply), silence=silence)

    def _choose_thread(self, found: stacks.Stacks, first: int | None) -> int:
        return stack.choose_thread(found.places, [first, self._thread], self.hello.script_folder)

    def _with_worker(self, status: Status, answer: messages.Stack) -> Status:
        if self.idle.seconds < TIMEOUTS.stack_reply:
            return status
        if (worker := stacks.find_busy_worker(self.process.pid, self.hello.script_folder)) is None:
            return status
        where, places = worker
        loader = Thread("a DataLoader's worker", False, tuple(places))
        self.samples.add(replace(answer, threads=(*answer.threads, loader)))
        return replace(status, worker=printable(where))


def _status_from(process: Process, reply: messages.Stack | None) -> Status:
    """The texts are escaped: the store's format needs valid Unicode, and a file name may not be."""
    if reply is None:
        return Status(process)
    where, handling = (text and printable(text) for text in (reply.where, reply.handling))
    return Status(process, where=where, handling=handling)


def _at_its_call(status: Status, progress: Progress) -> Status:
    if status.is_waiting and not (status.silence or status.has_failed):
        return replace(status, where=progress.where or status.where, unreadable=None)
    return status


def _with_departure(status: Status, left: messages.Left | None) -> Status:
    if left is None:
        return status
    status = replace(status, where=left.where and printable(left.where))
    assert status.departure
    if not (left.from_call and status.departure.cause == Cause.EXCEPTION):
        return replace(status, waits_in=None)
    if left.verdict and (left.verdict.ranks or not status.is_waiting):
        return replace(status, verdict=left.verdict)
    if status.waits_in and status.groups[status.waits_in].health == Health.HEALTHY:
        broken = replace(status.groups[status.waits_in], health=Health.BROKEN)
        return replace(status, groups={**status.groups, status.waits_in: broken})
    return status
