"""`Watcher`: follows torch's default group, and registers the process while it is a rank."""

import atexit
import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from meshcore._launch.launcher import Launch
from meshcore._torch import tables
from meshcore._torch.intercept import activity, calls, groups, nan_check, recording, waits
from meshcore._torch.intercept.groups import Job
from meshcore._torch.intercept.patches import Patches
from meshcore._util.exits import uncaught_exception
from meshcore._util.signals import reraise_from_signal_handler
from meshcore._util.sockets import is_loopback
from meshcore._watchdog import report
from meshcore._watchdog.job_identity import JobIdentity
from meshcore._watchdog.memory import out_of_memory_kills
from meshcore._watchdog.recorder.callbacks import Callbacks
from meshcore._watchdog.recorder.steps import StepCounter
from meshcore._watchdog.settings import Settings
from meshcore._watchdog.timeouts import TIMEOUTS
from meshcore._world import events

if TYPE_CHECKING:
    from meshcore._watchdog.recorder.registration import Registration


class Watcher:
    """A process that makes no default group pays only for the wrappers that wait for one."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.callbacks, self._steps = settings, Callbacks(), StepCounter()
        self._registration: Registration | None = None
        self._job: Job | None = None
        self._init: recording.RecordedCall | None = None
        #: How many default groups have been made in each job.
        self._generations: Counter[object] = Counter()
        #: For the next default group, if it comes of a shrink: its scope, and the first store.
        self._shrunk: tuple[str, tuple[str, int] | None] = "", None
        self._pid, self._warned = os.getpid(), False
        self._patches, self._call_patches = Patches(), contextlib.ExitStack()
        self._intercepts_calls = False
        groups.install(self._patches, self)
        self._subscriber = _WorldSubscriber(self)
        events.subscribers.append(self._subscriber)
        self.default_changed()

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self._send_changes()

    def close(self) -> None:
        events.subscribers.remove(self._subscriber)
        self._unregister()
        self._call_patches.close()
        self._patches.remove()
        atexit.unregister(self._at_exit)

    @contextlib.contextmanager
    def joining(self, job: Job, seconds: float, *, last: bool) -> Iterator[None]:
        with self._guarded():
            continues = self._init and self._job and _place(self._job) == _place(job)
            if not continues:
                self._init = None
                if registration := self._register(job):
                    self._init = registration.recorder.enter_init("init_process_group", seconds)
        try:
            yield
        except BaseException as error:
            init, self._init = self._init, None
            if init:
                init.failed(error)
            raise
        if last and self._init:
            self._init.returned(None)
            self._init = None
            self._generations[_key(job)] += 1

    def joined(self, rank: int, address: tuple[str, int]) -> None:
        """A world may renumber its ranks as they meet, or move its store to loopback."""
        job, registration = self._job, self._current()
        if job is None or registration is None:
            return
        with self._guarded():
            if rank != job.rank:
                self._generations[_key(job)] -= 1
                self._join_at_once(replace(job, rank=rank))
            if registration := self._current():
                store = registration.hello.store
                assert store
                moved = replace(store, host=address[0], port=address[1])
                registration.hello = replace(registration.hello, store=moved)
                self._send_changes()

    def default_changed(self) -> None:
        with self._guarded():
            registration = self._current()
            if tables.default_group() is None:
                self.leave(sys.exception())
                calls.detach_hooks()
                return
            is_new = registration is None or registration.has_left
            if is_new and (job := groups.default_job()):
                self._join_at_once(job)

    def group_added(self, group: Any) -> None:
        if (registration := self._current()) and not registration.has_left:
            with self._guarded():
                registration.recorder.add_group(group)
                calls.attach_hooks(group)

    def group_removed(self, name: str) -> None:
        calls.detach_hooks(name)
        if (registration := self._current()) and not registration.has_left:
            with self._guarded():
                registration.recorder.remove_group(name)

    def leave(self, error: BaseException | None, *, final: bool = False) -> None:
        if registration := self._current():
            with self._guarded():
                registration.leave(error, final=final)

    def world_shrinks(self) -> None:
        """The shrink names its own faults, and a rank that is left out must disturb nobody."""
        self._shrunk = "", None
        self._unregister(shrinking=True)

    def world_shrunk(self, scope: str, first_store: tuple[str, int] | None) -> None:
        self._shrunk = scope, first_store

    def announce_resize(self, result: events.Resized) -> None:
        identity = JobIdentity.from_environment()
        entry = report.ReportEntry(
            kind=report.GROWN if result.has_grown else report.SHRUNK,
            ranks=result.ranks_at_fault,
            message=result.message,
            hosts=result.hosts_at_fault,
            step=self._steps.count,
            job=identity.job,
            attempt=identity.attempt,
        )
        if result.is_rank_zero:
            report.print_message(entry.message)
            if path := self.settings.report:
                append = partial(report.append, entry, path)
                report.try_writing("the report", append, report.print_message)
        with self._guarded():
            self.callbacks.call(entry)

    def _join_at_once(self, job: Job) -> None:
        """For ranks that have met already."""
        with self.joining(job, 0, last=True):
            pass

    def _current(self) -> "Registration | None":
        """A forked child is no rank, until it makes a default group of its own."""
        if self._pid != os.getpid():
            self._pid, self._registration, self._init = os.getpid(), None, None
            self._generations.clear()
        return self._registration

    def _register(self, job: Job) -> "Registration | None":
        earlier = self._current()
        (scope, first_store), self._shrunk = self._shrunk, ("", None)
        self._registration, self._job = None, job
        try:
            if job.size > 1:
                self._registration = self._connect(job, scope, first_store)
        finally:
            if earlier:  # Only now, so that a monitor does not end in between.
                earlier.close()
        for group in tables.named_groups() if self._registration else ():
            self.group_added(group)
        return self._registration

    def _connect(self, job: Job, scope: str, first_store: tuple[str, int] | None) -> "Registration":
        import multiprocessing.util

        from meshcore._diagnosis.stack import script_folder
        from meshcore._store.identity import digest
        from meshcore._util.fork import register_for_fork
        from meshcore._watchdog.messages import Hello, StoreAddress
        from meshcore._watchdog.recorder.registration import Registration

        if not self._intercepts_calls:
            self._intercepts_calls, patches = True, Patches()
            self._call_patches.callback(patches.remove)
            waits.install(patches)
            activity.install(patches, self._call_patches)
            nan_check.install(self._call_patches)
            self._call_patches.callback(calls.install_kernels())
        hello = Hello(
            job.rank,
            job.size,
            1 if scope else self._generations[_key(job)] + 1,
            job.address and StoreAddress(*job.address, scope, first_store),
            job.store_with_rank_zero or bool(scope),
            _is_on_one_host(job),
            self.settings,
            script_folder(),
            out_of_memory_kills(),
            JobIdentity.from_environment(),
        )
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        owner = os.geteuid(), os.readlink("/proc/self/ns/pid")
        name = digest((owner, _key(job), scope, attempt))
        registration = Registration(name, hello, self._steps, self.callbacks)
        register_for_fork(registration)
        # Hooks run from the last to the first, and this one must see the groups still open.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        if multiprocessing.parent_process():  # Such a child runs no exit hooks if it was forked.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)
        return registration

    def _unregister(self, *, shrinking: bool = False) -> None:
        registration, self._registration, self._init = self._current(), None, None
        if registration:
            registration.close(shrinking=shrinking)

    def _send_changes(self) -> None:
        from meshcore._watchdog.messages import Changed

        if registration := self._current():
            registration.hello = replace(registration.hello, settings=self.settings)
            registration.send(Changed(self.settings, registration.hello.store))

    def _at_exit(self) -> None:
        error = sys.exception() or uncaught_exception()
        self.leave(error, final=True)
        # After a failure, `on_fault` may be saving what the exit would lose.
        # `mp.spawn` turns an exception into an exit code.
        fails = isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code)
        self.callbacks.wait(self.settings.abort_grace if fails else TIMEOUTS.exit_delay)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Nothing that goes wrong here may reach the job."""
        try:
            yield
        except Exception as error:
            reraise_from_signal_handler(error)
            self._unregister()
            if not self._warned:
                self._warned = True
                report.print_failure(error)


class _WorldSubscriber(events.Subscriber):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def joining(self, launch: Launch, seconds: float) -> contextlib.AbstractContextManager[None]:
        if not (launch.master_addr and launch.master_port):
            return contextlib.nullcontext()
        address = launch.master_addr, launch.master_port
        job = Job(launch.rank, launch.world_size, address, "", True, launch.one_host)
        return self._watcher.joining(job, seconds, last=True)

    def joined(self, rank: int, store: tuple[str, int]) -> None:
        self._watcher.joined(rank, store)

    def interrupted(self) -> None:
        self._watcher.world_shrinks()

    def replaced(self, scope: str, launchers_store: tuple[str, int] | None) -> None:
        self._watcher.world_shrunk(scope, launchers_store)

    def resized(self, result: events.Resized) -> None:
        self._watcher.announce_resize(result)

    def closing(self, crash: BaseException | None) -> None:
        self._watcher.leave(crash)


def _key(job: Job) -> object:
    return job.size, job.address, job.name


def _place(job: Job) -> object:
    return job.rank, _key(job)


def _is_on_one_host(job: Job) -> bool:
    host = job.address[0] if job.address else ""
    on_loopback = host == "localhost" or is_loopback(host)
    return job.one_host or on_loopback or os.environ.get("LOCAL_WORLD_SIZE") == str(job.size)
