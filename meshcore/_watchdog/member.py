"""`Member`: one rank's part in the watch over one default group."""

import contextlib
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

from meshcore._control.file_limit import is_listening, raise_hosts_limit
from meshcore._control.identity import Process
from meshcore._diagnosis.status import Status
from meshcore._diagnosis.stragglers import Arrivals
from meshcore._diagnosis.verdict import Kind
from meshcore._util.exit_code import ABORT_CODE
from meshcore._util.threads import ThreadPool, finishes
from meshcore._watchdog import report
from meshcore._watchdog.channel import STORE_TIMEOUT, Channel, Store
from meshcore._watchdog.neighbours import Neighbours
from meshcore._watchdog.observing.observer import Observer
from meshcore._watchdog.settings import Settings

# For a rank that is known to be running, to do one thing.
_SHORT_WAIT = 0.5

#: A verdict's kind and ranks.
Fault = tuple[Kind, tuple[int, ...]]


@dataclass(frozen=True)
class Job:
    size: int
    connect: Callable[[], Store]
    #: The store's, if it has one.
    port: int | None = None
    #: Whether the store's server is in rank 0's process, or else beside it, in torchrun's agent.
    in_rank_zero: bool = False
    in_agent: bool = False
    #: After a shrink, lets `meshcore status` find the job from the addresses that it had.
    leave_move: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Claim:
    """One rank's turn to judge, and the fault that it has announced."""

    rank: int
    #: Stores outlive attempts, so a claim counts only while its rank has this token.
    token: str
    #: The last survey when it was renewed, or ended.
    survey: int
    ended: bool = False
    fault: Fault | None = None


@dataclass(frozen=True)
class _Announcement:
    token: str
    entry: report.Entry


@dataclass(frozen=True)
class _Abort:
    survey: int
    unreachable: tuple[int, ...]


class Member:
    def __init__(self, job: Job, observer: Observer, settings: Settings) -> None:
        self.job, self.observer, self.settings = job, observer, settings
        self.rank, self.token = observer.process.rank, secrets.token_hex(8)
        #: Once this rank has left, how it stood then.
        self.last_status: Status | None = None
        self.terminated = False
        #: When the store fell silent or closed, and which of the two.
        self.store_failed: float | None = None
        self.store_closed = False
        #: What the deputy last knew of rank 0, and whether the job's end had been explained.
        self.rank_zero = Status(Process(0))
        self.explained = False
        #: The hang that has been announced, as far as this rank has heard.
        self.standing_fault: Fault | None = None
        self._channel: Channel | None = None
        self._neighbours = Neighbours(observer.process)
        self._gone_at_signal: dict[int, int] | None = None
        self._first_survey: int | None = None
        self._arrivals_served = 0

    @property
    def is_deputy(self) -> bool:
        """With no store no rank can be elected. The last speaks, being furthest from rank 0."""
        with_rank_zero = self.job.in_rank_zero or self.job.in_agent
        return with_rank_zero and self.rank == self.job.size - 1 and self._first_survey is not None

    @property
    def channel(self) -> Channel:
        if self.store_failed is not None:
            raise ConnectionAbortedError if self.store_closed else TimeoutError
        if self._channel is None:
            if self.rank == 0 and self.job.port:
                raise_hosts_limit(self.job.port, self.job.size)
            self._channel = Channel(self.job.connect())
        if self._first_survey is None:
            self._join(self._channel)
        return self._channel

    def note_failure(self, error: OSError) -> None:
        if self.store_failed is None or not isinstance(error, TimeoutError):
            silent = isinstance(error, TimeoutError)
            self.store_failed = self.store_failed or time.monotonic() - STORE_TIMEOUT * silent
            self.store_closed = not silent
            self.close()

    def close(self) -> None:
        if self._channel is not None:
            self._channel.store.close()
            self._channel = None

    def listen(self, seconds: float, interrupt: socket.socket | None = None) -> None:
        """Wait for a question, and answer it. Input on `interrupt` ends the wait."""
        if self.store_failed is not None and not self.store_closed:
            if self._channel is None:
                self._channel = Channel(self.job.connect())
                self._channel.wake([self.rank])
            if self._channel.is_woken(self.rank, seconds, interrupt):
                self.store_failed = None
                self.answer()
        elif self.channel.is_woken(self.rank, seconds, interrupt):
            if self.channel.surveys():
                self.answer()
            else:  # Nobody asks: the deputy is woken when it or rank 0 joins.
                self._learn_of_rank_zero(self.channel)

    def status(self) -> Status:
        status = self.last_status or self.observer.status(self.settings.settled)
        return replace(status, terminated=self.terminated)

    def answer(self) -> int:
        """Publish this rank's status, and do what is asked. Returns the last survey's number."""
        channel = self.channel
        survey = channel.surveys()
        if (gone := self._gone_at_signal) is None:
            gone = self._neighbours.gone(channel.store, reaped=self.terminated)
            self._gone_at_signal = gone if self.terminated else None
        if (abort := channel.get("abort", _Abort)) and abort.survey > (self._first_survey or 0):
            self._neighbours.kill(channel.store, abort.unreachable)
            self.exit()
        if self.rank == 0 and (announcement := channel.get("announcement", _Announcement)):
            self._write_once(announcement)
        if self.rank == self.job.size - 1:
            self._learn_of_rank_zero(channel)
        status = self.status()
        self._serve_arrivals(channel)
        channel.put(f"status/{self.rank}", replace(status, survey=survey, gone=gone))
        channel.surveys()
        return survey

    def tell_deputy(self) -> None:
        """The store may end with this rank, and the deputy must know why."""
        if self.rank == 0:
            self.channel.survey([self.job.size - 1], time.sleep, _SHORT_WAIT)

    def read_claim(self, key: str) -> tuple[Claim | None, bool]:
        """A claim, and whether it is of this attempt."""
        claim = self.channel.get(key, Claim)
        if claim is None or claim.rank >= self.job.size:
            return claim, False
        return claim, self.channel.get(f"token/{claim.rank}", str) == claim.token

    def announce(self, entry: report.Entry, *, rank_zero_answers: bool) -> None:
        """Through rank 0 if it can be, since launchers often show no other rank's output."""
        announcement = _Announcement(secrets.token_hex(8), entry)
        try:
            if self.rank and rank_zero_answers:
                self.channel.put("announcement", announcement)
                self.channel.survey([0], time.sleep, _SHORT_WAIT)
            self._write_once(announcement)
        except OSError as error:
            self.note_failure(error)
            report.write(entry, self.settings.report)

    def abort_job(self, unreachable: tuple[int, ...]) -> NoReturn:
        with contextlib.suppress(OSError):
            self.channel.put("abort", _Abort(self.channel.store.add("surveys", 1), unreachable))
            self.channel.wake(range(self.job.size))
            self._neighbours.kill(self.channel.store, unreachable)
        self.exit()

    def exit(self) -> NoReturn:
        """The main thread is stuck, so Python cannot be ended in the usual way."""
        threads = ThreadPool("flush")
        flushes = [threads.submit(stream.flush) for stream in (sys.stdout, sys.stderr) if stream]
        # A rank that left at once would break the others' calls, or their store, before they heard.
        time.sleep(_SHORT_WAIT)
        for flush in flushes:
            finishes(flush, _SHORT_WAIT)
        os._exit(ABORT_CODE)

    def _join(self, channel: Channel) -> None:
        self._first_survey = self._arrivals_served = channel.surveys()
        self._neighbours.join(channel.store)
        channel.put(f"token/{self.rank}", self.token)
        channel.put(f"status/{self.rank}", Status(self.observer.process))
        if self.rank == 0:
            channel.put("hosted", bool(self.job.port and is_listening(self.job.port)))
            channel.put("size", self.job.size)
            channel.put("move", None)  # An earlier attempt may have shrunk.
            self.job.leave_move()
            channel.wake([self.job.size - 1])
        if self._first_survey or self.rank == self.job.size - 1:
            channel.wake([self.rank])

    def _learn_of_rank_zero(self, channel: Channel) -> None:
        self.rank_zero = channel.get("status/0", Status) or self.rank_zero
        if (hosted := channel.get("hosted", bool)) is not None:
            self.job = replace(self.job, in_rank_zero=hosted)
        claim, current = self.read_claim("ending")
        self.explained = bool(claim and current and claim.fault)

    def _write_once(self, announcement: _Announcement) -> None:
        if self.channel.store.add(f"announced/{announcement.token}", 1) == 1:
            report.write(announcement.entry, self.settings.report)

    def _serve_arrivals(self, channel: Channel) -> None:
        request = channel.get("arrivals", tuple[int, int])
        if request is None or request[0] <= self._arrivals_served:
            return
        self._arrivals_served, count = request
        clock = channel.read_clock()
        arrivals = Arrivals(self.observer.process, self.observer.series(count), clock)
        channel.put(f"arrivals/{self.rank}", arrivals)
