"""`StreamMonitor`: finds timeouts and errors in calls that return before the device runs them."""

import contextlib
import logging
import os
import threading
from collections.abc import Collection
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, NoReturn

from meshcore._comm.aborting import abort_together
from meshcore._comm.group import Group
from meshcore._comm.torch_groups import TorchGroups
from meshcore._diagnosis import wording
from meshcore._diagnosis.status import UNKNOWN_CALL, Call
from meshcore._util.deadline import REAL_CLOCK, Clock
from meshcore._util.exits import ABORT_CODE
from meshcore._util.formatting import format_error
from meshcore._util.threads import ThreadPool, settle, wait_for_future
from meshcore._util.timeouts import TIMEOUTS
from meshcore.backend import NativeBackend
from meshcore.errors import CommError, CommTimeoutError

_log = logging.getLogger("meshcore")

_POLL_INTERVAL = 0.25
_WRONG_VALUES = "All groups on the device were aborted, so what it has computed since is wrong."


class StreamMonitor:
    """One monitor serves all worlds and torch's own groups, since they share the device."""

    def __init__(self, clock: Clock = REAL_CLOCK) -> None:
        self._clock = clock
        self._groups: list[Group] = []
        self._torch_groups = TorchGroups()
        self._logged: set[tuple[str, Call]] = set()
        self._failing: Future[None] | None = None
        self._changing = threading.Lock()
        self._stopped = threading.Event()
        self._threads = ThreadPool("streams")

    def add(self, group: Group) -> None:
        if group.connection.aborts_at_timeout and group.is_native:
            self._torch_groups.ignore(group.process_group())
            group.connection.device_has_failed = partial(self._has_failed, group)
        with self._changing:
            if not self._groups:
                self._stopped, self._threads = threading.Event(), ThreadPool("streams")
                self._threads.submit(partial(self._run, self._stopped))
            self._groups = [*self._groups, group]

    def remove(self, groups: Collection[Group]) -> None:
        """Waits for a running diagnosis, so that it is logged even if the process is exiting."""
        with self._changing:
            if not any(group in groups for group in self._groups):
                return
            self._groups = [group for group in self._groups if group not in groups]
            if self._failing:
                wait_for_future(self._failing, TIMEOUTS.backend_close)
            if not self._groups:
                self._stopped.set()
                self._threads.close()

    def _run(self, stopped: threading.Event) -> None:
        while not stopped.wait(_POLL_INTERVAL):
            groups = [group for group in self._groups if not group.error]
            ours = self._abortable()
            failure = next(filter(None, map(_failure_of, ours)), None)
            if failure:
                device = failure[0].connection.spec.device
                self._fail([g for g in ours if g.connection.spec.device == device], *failure)
            elif ours and (foreign := self._torch_groups.find_failure()):
                self._fail_with_torch_group(ours, *foreign)
            for group in groups:
                self._unblock_host(group)
                with contextlib.suppress(RuntimeError):  # The caller's next use raises it too.
                    self._warn(group)

    def _abortable(self) -> list[Group]:
        """The open groups that meshcore, and not their backend, must abort at a timeout."""
        return [g for g in self._groups if g.connection.aborts_at_timeout and not g.error]

    def _has_failed(self, group: Group) -> bool:
        """Check now whether a backend has aborted itself. A barrier cannot wait for a poll."""
        device = group.connection.spec.device
        natives = [
            g for g in self._abortable() if g.is_native and g.connection.spec.device == device
        ]
        found = any(g.connection.poll() for g in natives) or self._torch_groups.find_failure()
        # Groups that are marked as failed are not polled, so `error` must be read last.
        return bool(found or group.error)

    def _unblock_host(self, group: Group) -> None:
        """End a call that has blocked the host for the whole timeout, as a lazy connect can."""
        since, call = group.connection.issuing_since, group.call
        if since is None or call is None:
            return
        overdue = self._clock.now() - since - group.seconds
        if overdue > TIMEOUTS.backend_close:
            headline = f"{call[0]} on {group.label} has blocked for over {group.seconds:g} s."
            _log.error("\n".join([headline, *_blame(group, call)]))
            _exit("No abort has freed it.")
        if overdue > 0:
            self._threads.submit(group.wake_peers)

    def _fail(self, groups: list[Group], group: Group, call: Call, cause: BaseException) -> None:
        """Fail all groups on the device, because an abort leaves wrong values in its tensors."""
        if type(cause) is TimeoutError and not (group.is_native or _has_begun(group)):
            # Report the call that blocks the device, and not one that is queued behind it.
            group = next(filter(_has_begun, groups), group)
            call = group.unfinished_call(0) or call
            if not _has_begun(group):
                own = group.ranks[group.connection.spec.rank]
                busy = f"The device of rank {own} has been busy with earlier work ever since."
                cause = CommTimeoutError(busy, ranks=[own])
        self._failing = Future()
        for other in groups:
            other.explanation = self._failing
            if other is not group:
                other.mark_failed(CommError(f"{call[0]} on {group.label} failed."))

        def explain() -> None:
            group.diagnose(call, cause, partial(abort_together, [g.wake_peers for g in groups]))
            for other in groups:
                other.error = group.error
            _log.error("%s\n%s", group.error, _WRONG_VALUES)

        settle(self._failing, explain)
        self._exit_if_stuck(group)

    def _fail_with_torch_group(self, groups: list[Group], failed: Any, cause: Exception) -> None:
        error = CommError(
            f"A call on torch's group {failed.group_name!r} failed ({format_error(cause)}).\n"
            f"{_WRONG_VALUES}"
        )
        for group in groups:
            group.mark_failed(error)
        self._torch_groups.ignore(failed)
        _log.error("%s", error)
        abort_together([group.wake_peers for group in groups])

    def _exit_if_stuck(self, group: Group) -> None:
        deadline = self._clock.now() + TIMEOUTS.backend_close
        while not self._stopped.wait(_POLL_INTERVAL) and group.connection.unfinished_call(0):
            if self._clock.now() > deadline:
                _exit("The abort did not free the device.")

    def _warn(self, group: Group) -> None:
        age = max(group.seconds - TIMEOUTS.stream_warning_lead, group.seconds / 2)
        call = group.is_native and group.diagnoser and group.unfinished_call(age)
        if call and (group.id, call) not in self._logged:
            self._logged.add((group.id, call))
            self._threads.submit(partial(self._explain, group, call, age))

    def _explain(self, group: Group, call: Call, age: float) -> None:
        lines = _blame(group, call)
        if lines and group.unfinished_call(age) == call:
            headline = f"{call[0]} on {group.label} is unfinished after {age:g} s."
            _log.error("\n".join([f"{headline} {_outlook(group)}", *lines]))


def monitor() -> StreamMonitor:
    """This process's monitor. A forked child gets its own, since threads are not inherited."""
    return _monitor_of(os.getpid())


@cache
def _monitor_of(process: int) -> StreamMonitor:
    return StreamMonitor()


def _blame(group: Group, call: Call) -> list[str]:
    """Lines that name the ranks that a call waits for. Without a store there are none."""
    diagnoser = group.diagnoser
    if not (diagnoser and diagnoser.client):
        return []
    number = call[1] or f"message of {diagnoser.process.rank}"
    subject = f"{group.id}/stuck/{number}"
    try:
        return wording.explanation(diagnoser.judge(group.id, subject), diagnoser.process.rank)
    except CommError as loss:
        return [str(loss)]


def _exit(reason: str) -> NoReturn:
    _log.error("%s Exiting with code %d.", reason, ABORT_CODE)
    os._exit(ABORT_CODE)


def _failure_of(group: Group) -> tuple[Group, Call, BaseException] | None:
    try:
        if failure := group.connection.poll():
            return group, *failure
        overdue = group.unfinished_call(group.seconds)
    except RuntimeError as error:  # A device that has failed raises from every query.
        return group, UNKNOWN_CALL, error
    return (group, overdue, TimeoutError()) if overdue else None


def _has_begun(group: Group) -> bool:
    running, queued = group.connection.device_backlog()
    return bool(running or (not queued and group.unfinished_call(0)))


def _outlook(group: Group) -> str:
    """What will happen at the timeout."""
    backend, ours = group.backend, group.connection.aborts_at_timeout
    assert isinstance(backend, NativeBackend)
    if ours and backend.can_abort:
        return f"It will be aborted at {group.seconds:g} s."
    if ours or backend.has_watchdog:
        return f"The job will be ended once it passes {group.seconds:g} s."
    return f"The timeout is {group.seconds:g} s."
