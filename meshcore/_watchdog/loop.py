"""`Loop`: the watchdog's thread. It follows torch's default group, and holds a rank that leaves."""

import contextlib
import logging
import queue
import socket
import sys
import threading
import time
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from meshcore._control.identity import Process
from meshcore._diagnosis.verdict import Cause
from meshcore._torch import stores, tables
from meshcore._util.exit_code import cause_of_exit
from meshcore._util.fork import disown_in_children
from meshcore._util.sockets import is_loopback, readable
from meshcore._util.threads import ThreadPool
from meshcore._util.wording import name_error
from meshcore._watchdog import channel, endings
from meshcore._watchdog.hangs import HangJudge
from meshcore._watchdog.member import Job, Member
from meshcore._watchdog.observing import own_groups
from meshcore._watchdog.observing.observer import Observer
from meshcore._watchdog.polled_store import PolledStore
from meshcore._watchdog.settings import Settings
from meshcore._watchdog.sigterm import Sigterm

_log = logging.getLogger("meshcore")

_TICK = 0.25
# A rank that dies before it has found its default group can be named only by its number.
_TICK_WITHOUT_GROUP = 0.05


@dataclass(frozen=True)
class _Leaving:
    error: BaseException | None = None
    #: Whether the process ends, and not only its default group.
    final: bool = False
    #: Whether SIGTERM has come, and whether it ends the process.
    terminated: bool = False
    killed: bool = False
    #: Whether the process goes on as its own handler of SIGTERM decides.
    stays: bool = False
    deadline: float = field(default_factory=lambda: time.monotonic() + endings.LONGEST_HOLD)
    done: threading.Event = field(default_factory=threading.Event)


class _InterruptedError(Exception):
    """This rank is leaving, which is more urgent than a hang's survey."""


class Loop:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._script_thread = threading.current_thread()
        self._thread: threading.Thread | None = None
        self._member: Member | None = None
        self._judge: HangJudge | None = None
        self._judged = self._stopping = self._warned = self._overran = self._inherited = False
        self._group_identity: int | None = None
        #: Alive for as long as the default group of a job that was dropped.
        self._dropped: weakref.finalize[[], Any] | None = None
        self._on_destroy: weakref.finalize[[], Any] | None = None
        self._requests: queue.SimpleQueue[_Leaving] = queue.SimpleQueue()
        self._interrupt, self._interrupter = socket.socketpair()
        self._interrupt.setblocking(False)
        self._sigterm = Sigterm(self._on_sigterm)
        self._threads = ThreadPool("watchdog")
        self._threads.submit(self._run)
        disown_in_children(self)

    def leave(self, error: BaseException | None, *, final: bool) -> None:
        """Tell the others that this rank leaves its default group, and wait for any verdict."""
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if not self._inherited:
            self._request(_Leaving(error, final, terminated=self._sigterm.seen()))

    def drop_job(self) -> None:
        """Say and answer nothing more until torch has another default group."""
        self._dropped = tables.on_destroy(tables.default_group(), lambda: None)
        self._wake()

    def close(self) -> None:
        if self._inherited:
            return
        self._sigterm.close(endings.LONGEST_HOLD)
        self._stopping = True
        self._wake()
        self._threads.close(0.1 if self._overran else endings.LONGEST_HOLD)
        self._interrupt.close()
        self._interrupter.close()

    def disown(self) -> None:
        """A child that kept the connection would make a dead rank look frozen to the store."""
        self._inherited = True
        if self._member and self._member.job.port:
            self._member.close()

    def _on_sigterm(self, fatal: bool) -> None:
        self._request(_Leaving(final=fatal, terminated=True, killed=fatal, stays=not fatal))

    def _request(self, leaving: _Leaving) -> None:
        if self._stopping:
            return
        self._requests.put(leaving)
        self._wake()
        if threading.current_thread() is not self._thread:
            self._overran = not leaving.done.wait(leaving.deadline - time.monotonic())

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # Another thread has closed the watchdog.
            self._interrupter.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _destroyed(self) -> None:
        if tables.default_group() is None:  # Else a world has replaced it, on the same store.
            self.leave(sys.exception() or cause_of_exit(), final=False)
            self._group_identity = None

    def _run(self) -> None:
        self._thread = threading.current_thread()
        while not self._stopping:
            with contextlib.suppress(BlockingIOError):
                self._interrupt.recv(4096)
            while not self._requests.empty():
                leaving = self._requests.get()
                self._guarded(self._follow)
                self._guarded(partial(self._leave, leaving))
                leaving.done.set()
                del leaving
            if not (self._stopping or self._guarded(self._tick)):
                self._sleep(_TICK)
        self._guarded(self._sign_off)

    def _guarded(self, step: Any) -> bool:
        """Whether it went well. Nothing that goes wrong here may reach the job."""
        try:
            step()
        except _InterruptedError:
            pass
        except OSError as error:
            if self._member:
                self._member.note_failure(error)
            return False
        except Exception as error:
            if not self._warned:
                _log.warning("The watchdog has failed, and may miss faults: %s", name_error(error))
            _log.debug("The watchdog has failed.", exc_info=True)
            self._warned = True
            return False
        return True

    def _sleep(self, seconds: float) -> None:
        readable([self._interrupt], seconds)

    def _tick(self) -> None:
        self._follow()
        member, judge = self._member, self._judge
        if member is None or judge is None:
            self._sleep(_TICK_WITHOUT_GROUP if self._group_identity is None else 4 * _TICK)
            return
        member.settings = self.settings
        seconds = max(min(_TICK, self.settings.overdue / 4), _TICK_WITHOUT_GROUP)
        if member.last_status is None:
            member.observer.sample(self.settings.overdue / 2)
            judge.tick()
        else:
            seconds = _TICK_WITHOUT_GROUP
        if member.store_closed:
            self._sleep(seconds)
        else:
            member.listen(seconds, self._interrupt)

    def _pause(self, seconds: float) -> None:
        assert self._member
        end = time.monotonic() + seconds
        while (remaining := end - time.monotonic()) > 0:
            if self._stopping or self._is_dropped() or not self._requests.empty():
                raise _InterruptedError
            self._member.listen(remaining)
        self._member.observer.sample()

    def _follow(self) -> None:
        group = tables.default_group()
        if self._is_dropped():
            self._end_membership()
        if group is None or id(group) == self._group_identity or not tables.is_entered(group):
            return
        if self._on_destroy:
            self._on_destroy.detach()
        self._on_destroy = tables.on_destroy(group, self._destroyed)
        replaced, self._group_identity = self._group_identity is not None, id(group)
        if replaced and self._member and self._member.last_status is None:
            return
        self._end_membership()
        if group.size() > 1 and not (self._is_dropped() or tables.is_simulated(group)):
            observer = Observer(Process.current(group.rank()), self._script_thread)
            self._member = Member(_job(group.size()), observer, self.settings)
            self._judge, self._judged = HangJudge(self._member, self._pause), False

    def _is_dropped(self) -> bool:
        return bool(self._dropped and self._dropped.alive)

    def _end_membership(self) -> None:
        if self._member:
            self._member.close()
        self._member = self._judge = None

    def _leave(self, leaving: _Leaving) -> None:
        if (member := self._member) is None or self._judge is None or self._judged:
            return
        old = member.last_status and member.last_status.departure
        if not old or old.cause == Cause.FINISHED:
            member.terminated |= leaving.terminated
            if not leaving.stays:
                status = endings.last_status(member.observer, leaving.error, killed=leaving.killed)
                member.last_status = status
        departure = member.last_status and member.last_status.departure
        cause = departure and departure.cause
        # An exception that is in flight when the group is destroyed may yet be caught.
        crashed = cause in endings.VICTIMS or (leaving.final and cause == Cause.EXCEPTION)
        judges = crashed or leaving.killed or leaving.stays
        self._judged = judges and not leaving.stays
        if cause == Cause.FINISHED and not member.terminated:
            self._guarded(self._judge.finish)
        try:
            if judges:
                endings.explain_end(member, leaving.deadline - 0.3)
            else:
                member.answer()
            member.tell_deputy()
        except OSError as error:
            member.note_failure(error)
            if judges:
                endings.explain_without_store(member)
        if member.job.port is None and not leaving.stays:
            member.note_failure(ConnectionAbortedError())

    def _sign_off(self) -> None:
        if self._on_destroy:
            self._on_destroy.detach()
        if member := self._member:
            with contextlib.closing(member):
                if member.last_status is None:  # The job goes on, with this rank unwatched.
                    member.channel.put(f"status/{member.rank}", None)


def _job(size: int) -> Job:
    store, in_rank_zero, in_agent = tables.default_store()
    address, shrunk = stores.network_address(store), own_groups.shrunk
    if address and shrunk:
        connect = partial(channel.connect, address, shrunk.scope)
        return Job(size, connect, address[1], True, False, partial(_leave_move, address, shrunk))
    if address:
        return Job(size, partial(channel.connect, address), address[1], in_rank_zero, in_agent)
    polled = PolledStore(stores.prefixed(channel.PREFIX, store))
    return Job(size, lambda: polled)


def _leave_move(address: tuple[str, int], shrunk: own_groups.Shrunk) -> None:
    move = channel.Move("" if is_loopback(address[0]) else address[0], address[1], shrunk.scope)
    for known in filter(None, (address, shrunk.launchers_store)):
        channel.leave_move(known, move)
