"""`StreamMonitor`: the timeouts and errors of calls that have returned before they ran."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from functools import cache, partial

from meshcore._comm.aborting import BACKEND_PATIENCE, abort_together
from meshcore._comm.group import Group
from meshcore._diagnosis.status import Call
from meshcore._util.exit_code import ABORT_CODE
from meshcore._util.threads import ThreadPool, finishes, settle
from meshcore.backend import NativeBackend
from meshcore.errors import CommError, CommTimeoutError

_log = logging.getLogger("meshcore")

# A stream is explained this long before its timeout, when NCCL's watchdog ends the process.
_LEAD = 20.0
_POLL_INTERVAL = 0.25
_AFTERMATH = "All groups on the device were aborted, so what it has computed since is wrong."


class StreamMonitor:
    """One serves all worlds and torch's own groups, since they share the device."""

    def __init__(self) -> None:
        self._groups: list[Group] = []
        self._logged: set[tuple[str, Call]] = set()
        self._failing: Future[None] | None = None
        self._changing = threading.Lock()
        self._stopped = threading.Event()
        self._threads = ThreadPool("streams")

    def add(self, group: Group) -> None:
        with self._changing:
            if not self._groups:
                self._stopped, self._threads = threading.Event(), ThreadPool("streams")
                self._threads.submit(partial(self._run, self._stopped))
            self._groups = [*self._groups, group]

    def remove(self, groups: Collection[Group]) -> None:
        """A process that an abort has let go on to its end still logs why."""
        with self._changing:
            if not any(group in groups for group in self._groups):
                return
            self._groups = [group for group in self._groups if group not in groups]
            if self._failing:
                finishes(self._failing, BACKEND_PATIENCE)
            if not self._groups:
                self._stopped.set()
                self._threads.close()

    def _run(self, stopped: threading.Event) -> None:
        while not stopped.wait(_POLL_INTERVAL):
            groups = [group for group in self._groups if not group.refusal]
            ours = [group for group in groups if group.connection.aborts_at_timeout]
            if failure := next(filter(None, map(_failure_of, ours)), None):
                device = failure[0].connection.spec.device
                self._fail([g for g in ours if g.connection.spec.device == device], *failure)
            for group in groups:
                with contextlib.suppress(RuntimeError):  # The caller's next use raises it too.
                    self._warn(group)

    def _fail(self, groups: list[Group], group: Group, call: Call, cause: BaseException) -> None:
        """An abort leaves wrong values behind, so no group of the device may carry on with them."""
        if type(cause) is TimeoutError and not _has_begun(group):
            # The call that holds the device up says more than one that is queued behind it.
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
                other.refusal = group.refusal
            _log.error("%s\n%s", group.refusal, _AFTERMATH)

        settle(self._failing, explain)
        self._end_if_stuck(group)

    def _end_if_stuck(self, group: Group) -> None:
        deadline = time.monotonic() + BACKEND_PATIENCE
        while not self._stopped.wait(_POLL_INTERVAL) and group.connection.unfinished_call(0):
            if time.monotonic() > deadline:
                _log.error("The abort did not free the device. Exiting with code %d.", ABORT_CODE)
                os._exit(ABORT_CODE)

    def _warn(self, group: Group) -> None:
        age = max(group.seconds - _LEAD, group.seconds / 2)
        call = group.is_native and group.diagnoser and group.unfinished_call(age)
        if call and (group.id, call) not in self._logged:
            self._logged.add((group.id, call))
            self._threads.submit(partial(self._explain, group, call, age))

    def _explain(self, group: Group, call: Call, age: float) -> None:
        diagnoser = group.diagnoser
        if not (diagnoser and diagnoser.client):
            return
        subject = f"{group.id}/stuck/{call[1] or f'message of {diagnoser.process.rank}'}"
        try:
            lines = diagnoser.judge(group.id, subject).lines()
        except CommError as loss:
            lines = [str(loss)]
        if group.unfinished_call(age) == call:
            headline = f"{call[0]} on {group.label} is unfinished after {age:g} s."
            _log.error("\n".join([f"{headline} {_outlook(group)}", *lines]))


def monitor() -> StreamMonitor:
    """This process's. A fork has none of its parent's threads."""
    return _monitor_of(os.getpid())


@cache
def _monitor_of(process: int) -> StreamMonitor:
    return StreamMonitor()


def _failure_of(group: Group) -> tuple[Group, Call, BaseException] | None:
    try:
        if failure := group.connection.poll():
            return group, *failure
        overdue = group.unfinished_call(group.seconds)
    except RuntimeError as error:  # A device that has failed raises from every query.
        return group, ("a call", 0, None, None), error
    return (group, overdue, TimeoutError()) if overdue else None


def _has_begun(group: Group) -> bool:
    running, queued = group.connection.device_backlog()
    return bool(running or (not queued and group.unfinished_call(0)))


def _outlook(group: Group) -> str:
    backend, ours = group.backend, group.connection.aborts_at_timeout
    assert isinstance(backend, NativeBackend)
    if ours and backend.can_abort:
        return f"It will be aborted at {group.seconds:g} s."
    if ours or backend.has_watchdog:
        return f"The job will be ended once it passes {group.seconds:g} s."
    return f"The timeout is {group.seconds:g} s."
