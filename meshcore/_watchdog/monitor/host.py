"""`Host`: the ranks that have registered with this monitor, and what happens to them."""

import contextlib
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from meshcore._diagnosis import call_log
from meshcore._diagnosis.status import Statuses
from meshcore._diagnosis.stragglers import Arrivals, ClockOffset
from meshcore._diagnosis.verdict import Cause, Departure
from meshcore._util.formatting import printable
from meshcore._watchdog import messages, report
from meshcore._watchdog.memory import out_of_memory_kills
from meshcore._watchdog.monitor import processes
from meshcore._watchdog.monitor.rank import Rank
from meshcore._watchdog.settings import Settings
from meshcore._watchdog.timeouts import TIMEOUTS


class Host:
    def __init__(self) -> None:
        self.ranks: dict[int, Rank] = {}
        self.settings = Settings()
        self.store: messages.StoreAddress | None = None
        #: Increases when the job restarts, or makes another default group.
        self.epoch = 0
        #: The times of the rank failures that have not been judged yet.
        self.failures: deque[float] = deque()
        self.is_shrinking = False
        #: Set when the last rank is gone.
        self.is_closed = False
        self.wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self.is_signalled = False
        #: The last two readings, with their times. A death is compared against the older one.
        self._oom_counts = [(time.monotonic(), out_of_memory_kills())]

    @property
    def hello(self) -> messages.Hello:
        return self.all()[0].hello

    @property
    def is_whole_job(self) -> bool:
        return len(self.ranks) == self.hello.size

    @property
    def is_elastic(self) -> bool:
        return any(rank.log.words[call_log.IS_ELASTIC] for rank in self.all())

    def all(self) -> list[Rank]:
        return [rank for _, rank in sorted(self.ranks.copy().items())]

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._waker.send(b"!")

    def note_termination(self) -> None:
        """A scheduler signals the monitor too. That explains deaths whose exit status was lost."""
        self.is_signalled = True
        self.failures.append(time.monotonic())  # The ranks may be too stuck to die of it.

    def add(self, rank: Rank) -> None:
        hello, ranks = rank.hello, self.ranks
        earlier = ranks.get(hello.rank)
        restarted = earlier is not None and earlier.process.pid != rank.process.pid
        if restarted and earlier and earlier.is_watched:
            ranks = {number: other for number, other in ranks.items() if other.is_connected}
        if restarted or all(other.hello.generation < hello.generation for other in ranks.values()):
            self.epoch += 1
        self.settings, self.store = hello.settings, hello.store
        self.ranks = {**ranks, hello.rank: rank}
        at_registration = hello.out_of_memory_kills
        self._oom_counts = [(when, min(kills, at_registration)) for when, kills in self._oom_counts]
        if earlier:
            self._close_standard_error(earlier)

    def handle(self, rank: Rank, message: messages.FromRank) -> None:
        match message:
            case messages.ChannelOpened():
                rank.log.channels[message.id] = replace(message, label=printable(message.label))
            case messages.ChannelsClosed(ids):
                rank.log.channels = {k: v for k, v in rank.log.channels.items() if k not in ids}
            case messages.Changed(settings, store):
                self.settings, self.store = settings, store
            case messages.Stack():
                rank.receive_stack(message)
            case messages.Stopped(shrinking):
                rank.is_watched = False
                self.is_shrinking |= shrinking
            case messages.Left():
                self._note_leaving(rank, message)

    def note_disconnection(self, rank: Rank) -> None:
        """Read the exit status at once, because it is lost when the parent reaps the process."""
        state = processes.state_of(rank.process.pid)
        rank.is_connected, rank.held_since = False, None
        if state is not None and not state.is_exiting:  # It ran exec, or closed the socket.
            rank.is_watched = rank.is_watched and rank.departure is not None
        elif rank.is_watched:
            self._note_exit(rank, state.status if state else None)
        if not rank.is_watched:
            self._close_standard_error(rank)
        self.wake()

    def sample(self) -> None:
        for rank in self.all():
            rank.sample(self.settings)
        if time.monotonic() - self._oom_counts[-1][0] > TIMEOUTS.oom_poll:
            self._oom_counts = [self._oom_counts[-1], (time.monotonic(), out_of_memory_kills())]

    def statuses(self) -> Statuses:
        ranks, settled = self.all(), self.settings.settled
        for rank in ranks:  # A large process closes its socket only seconds after a kill.
            state = processes.state_of(rank.process.pid) if rank.is_connected else None
            if state and state.is_exiting and state.status and rank.is_watched:
                self._note_exit(rank, state.status)
        with ThreadPoolExecutor(len(ranks)) as threads:
            found = list(threads.map(lambda rank: rank.status(settled), ranks))
        return {status.rank: replace(status, signalled=self.is_signalled) for status in found}

    def arrivals(self, count: int, clock: ClockOffset | None) -> list[Arrivals]:
        """When the ranks made their last `count` calls."""
        ranks = (rank for rank in self.all() if rank.is_active)
        return [Arrivals(rank.process, rank.log.series(count), clock) for rank in ranks]

    def has_stalled(self) -> bool:
        """Whether no rank here has made a call for long, or moved for half as long."""
        seconds = self.settings.stalled
        return all(
            rank.is_active and rank.idle.seconds >= seconds and rank.samples.still >= seconds / 2
            for rank in self.all()
        )

    def notify(self, entry: report.ReportEntry) -> None:
        for rank in self.all():
            if rank.is_watched and rank.is_connected:
                rank.send(messages.Notice(entry))

    def release(self, before: float) -> None:
        """Everything before this time has been judged, so ranks that left before it may exit."""
        while self.failures and self.failures[0] <= before:
            self.failures.popleft()
        for rank in self.all():
            if rank.held_since is not None and rank.held_since <= before:
                rank.held_since = None
                rank.send(messages.Release())

    def abort_ranks(self, ranks: Sequence[Rank]) -> None:
        """Order them to exit, and kill those that cannot, being stopped or holding the GIL."""
        for rank in ranks:
            rank.send(messages.Abort())
        deadline = time.monotonic() + TIMEOUTS.kill_delay
        while time.monotonic() < deadline and any(rank.is_connected for rank in ranks):
            time.sleep(TIMEOUTS.monitor_urgent_poll)
        for rank in ranks:
            if rank.is_active:
                rank.kill()

    def print_message(self, text: str) -> None:
        """Print on the lowest rank's standard error, since launchers often show no other."""
        descriptor = next((r.standard_error for r in self.all() if r.standard_error), None)
        if descriptor is not None:  # On a thread, since a pipe may be full.
            writer = threading.Thread(target=report.print_to, args=(descriptor, text), daemon=True)
            writer.start()
            writer.join(TIMEOUTS.stderr_write)

    def _note_leaving(self, rank: Rank, left: messages.Left) -> None:
        if rank.departure is None or rank.departure.cause == Cause.CLOSED:
            # An exception that is in flight when the group is closed may yet be caught.
            fails = left.error is not None and (left.final or left.from_call)
            if left.interrupted:
                cause = Cause.TERMINATED
            else:
                cause = Cause.EXCEPTION if fails else Cause.CLOSED
            rank.gone_at = rank.gone_at or time.monotonic_ns()
            error = left.error and printable(left.error)
            rank.left, rank.departure = left, Departure(cause, error, time=time.time())
            if cause != Cause.CLOSED:
                self.failures.append(time.monotonic())
        rank.held_since = time.monotonic()
        self.wake()

    def _note_exit(self, rank: Rank, status: int | None) -> None:
        if rank.has_exited:
            return
        rank.has_exited = True
        killed = out_of_memory_kills() > self._oom_counts[0][1]
        departure = processes.departure_by(status, out_of_memory=killed)
        if status is None and not killed and (self.is_signalled or self._others_were_terminated()):
            departure = Departure(Cause.TERMINATED, "a signal")
        departure, left = replace(departure, time=time.time()), rank.left
        if left is None:
            rank.gone_at = time.monotonic_ns()
        elif left.error is not None:
            # If a call failed just before SIGTERM came, a peer had got its SIGTERM first.
            if not (left.from_call and departure.cause == Cause.TERMINATED):
                return
        elif departure.detail in (None, "SIGABRT") and rank.has_outlived_timeout():
            # NCCL's abort lets a script run on to its end, which races with NCCL's SIGABRT.
            rank.left, departure = None, replace(departure, cause=Cause.DIED)
        elif departure.cause == Cause.TERMINATED or departure.detail in (None, "SIGKILL"):
            return  # Its script had finished. Ray, for example, kills idle workers.
        elif departure.detail == "SIGABRT":
            rank.left = None  # The same, after an error that came before the timeout.
        rank.departure = departure
        if departure.cause != Cause.CLOSED:
            self.failures.append(time.monotonic())

    def _others_were_terminated(self) -> bool:
        for rank in self.all():
            departure = rank.departure
            if rank.is_connected and (state := processes.state_of(rank.process.pid)):
                exiting = processes.departure_by(state.status, out_of_memory=False)
                departure = exiting if state.is_exiting else None
            if departure and departure.cause == Cause.TERMINATED:
                return True
        return False

    def _close_standard_error(self, rank: Rank) -> None:
        descriptor, rank.standard_error = rank.standard_error, None
        if descriptor is not None:
            os.close(descriptor)
