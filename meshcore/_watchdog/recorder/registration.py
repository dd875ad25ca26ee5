"""`Registration`: a rank's recorder, monitor socket and thread, for one default group."""

import contextlib
import ctypes
import mmap
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from meshcore._diagnosis import call_log, stack
from meshcore._diagnosis.status import Status
from meshcore._diagnosis.verdict import Kind, Verdict
from meshcore._store.identity import Process
from meshcore._store.liveness import Liveness
from meshcore._torch.intercept import recording
from meshcore._util.exits import ABORT_CODE, uncaught_exception
from meshcore._util.formatting import format_error
from meshcore._util.signals import from_signal_handler, reraise_from_signal_handler
from meshcore._util.sockets import readable
from meshcore._util.threads import ThreadPool, wait_for_future
from meshcore._watchdog import eviction, expected, messages, report
from meshcore._watchdog.bus import Bus
from meshcore._watchdog.recorder.callbacks import Callbacks
from meshcore._watchdog.recorder.link import Link, standard_descriptors_taken
from meshcore._watchdog.recorder.recorder import Recorder
from meshcore._watchdog.recorder.steps import StepCounter
from meshcore._watchdog.timeouts import TIMEOUTS
from meshcore.errors import CommError, MismatchError

_LONGEST_ERROR = 200  # Characters.
_PR_SET_PTRACER = 0x59616D61


class Registration:
    def __init__(
        self, name: str, hello: messages.Hello, steps: StepCounter, callbacks: Callbacks
    ) -> None:
        self.hello, self._callbacks = hello, callbacks
        #: Whether the rank has closed its default group.
        self.has_left = False
        self._monitor_pid: int | None = None
        self._released = threading.Event()
        self._ending = self._has_waited = False
        #: Set once an abort is announced: by when `on_fault` must have returned.
        self._abort_deadline: float | None = None
        standard_error = [2] if report.has_standard_error() else []
        with standard_descriptors_taken(), open(os.memfd_create("meshcore calls"), "r+b") as file:
            file.truncate(call_log.SIZE)
            memory = mmap.mmap(file.fileno(), call_log.SIZE)
            self._link = Link(name)
            self._link.greet(hello, [file.fileno(), *standard_error])
        self.send = self._link.send
        self.recorder = Recorder(
            memory, hello.size, hello.generation, steps, self.send, self._on_error
        )
        self._thread = threading.Thread(target=self._run, name="meshcore recorder", daemon=True)
        self._thread.start()
        recording.recorder = self.recorder
        expected.on_change = self.recorder.note_expected_waits
        self.recorder.note_expected_waits()

    def leave(self, error: BaseException | None, *, final: bool) -> None:
        """Tell the monitor that the rank leaves. If it has failed, wait briefly for the verdict."""
        self._hold_if_aborting()
        if self._ending or (self.has_left and not final):
            return
        self.has_left = True
        tracker = self.recorder.tracker
        self._stop_recording()
        self.recorder.reject_if_left(threading.get_ident(), None)
        tracker.poll(leaving=True)
        if isinstance(error, Exception):
            tracker.await_failures()
        left = self._describe(error, final)
        self._released.clear()
        self.send(left)
        fails = left.from_call or (final and left.error is not None)
        if not self._has_waited and (fails or self.recorder.words[call_log.ATTENTION]):
            self._has_waited = fails
            self._released.wait(TIMEOUTS.exit_delay)
        self._hold_if_aborting()
        if final:
            # Keep the socket open until the process ends, so that the monitor can see how it ends.
            self._end_thread()
            self._link.socket.detach()
        else:
            tracker.forget_all()

    def close(self, *, shrinking: bool = False) -> None:
        self._hold_if_aborting()
        if not self._ending:
            self.send(messages.Stopped(shrinking))
            self._end_thread()
        self._link.socket.close()
        self.recorder.tracker.forget_all()

    def after_fork(self) -> None:
        """Close the socket in the child. If it stayed open, it would hide the parent's death."""
        self._ending, self._abort_deadline = True, None
        self._stop_recording()
        self._link.socket.close()
        self._allow_ptrace()  # The child may be a loader's worker.

    def _hold_if_aborting(self) -> None:
        """An earlier exit would make the launcher kill the ranks that are still saving."""
        if self._abort_deadline is not None:
            self._thread.join()

    def _stop_recording(self) -> None:
        if recording.recorder is self.recorder:
            recording.recorder = expected.on_change = None

    def _end_thread(self) -> None:
        self._ending = True
        self._stop_recording()
        with contextlib.suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_RD)
        if self._thread is not threading.current_thread():
            self._thread.join(TIMEOUTS.exit_delay)

    def _describe(self, error: BaseException | None, final: bool) -> messages.Left:
        if isinstance(error, SystemExit) and from_signal_handler(error):
            return messages.Left(final, "a signal", interrupted=True)
        chain = list(_chain(error))
        # `mp.spawn` turns an exception into an exit code.
        cause = next((link for link in chain if not isinstance(link, SystemExit)), None)
        if cause is None:
            return messages.Left(final)
        frames = tuple(stack.places_in(cause)[: messages.MAX_FRAMES])
        where = stack.locate(frames, self.recorder.script_folder)
        text = format_error(cause)[:_LONGEST_ERROR].rstrip(".")
        if isinstance(cause, KeyboardInterrupt):
            return messages.Left(final, text, where, interrupted=True, frames=frames)
        failed_at, failure = self.recorder.tracker.last_failure
        since_failure = (time.monotonic_ns() - failed_at) / 1e9
        from_call = since_failure < TIMEOUTS.error_after_failed_call or failure in map(id, chain)
        left = messages.Left(final, text, where, from_call=from_call, frames=frames)
        for link in chain:
            if isinstance(link, CommError | MismatchError):
                kind = Kind.MISMATCH if isinstance(link, MismatchError) else Kind.ABSENT
                verdict = replace(Verdict.reported_in(link), kind=kind)
                return replace(left, from_call=True, verdict=verdict)
        return left

    def _on_error(self, error: Exception) -> None:
        reraise_from_signal_handler(error)
        if recording.recorder is self.recorder:
            self._stop_recording()
            self.send(messages.Stopped())
            report.print_failure(error)

    def _run(self) -> None:
        try:
            while not self._ending:
                self.recorder.words[call_log.HEARTBEAT] = time.monotonic_ns()
                self.recorder.words[call_log.CALLBACKS] = len(self._callbacks.running)
                self.recorder.words[call_log.IS_ELASTIC] = eviction.handler is not None
                self._link.flush()
                if not self.has_left:
                    self.recorder.poll()
                if readable([self._link.socket], TIMEOUTS.recorder_poll) and not self._receive():
                    break
        except Exception as error:
            self._on_error(error)
        if self._abort_deadline is not None:  # The monitor has ended before it gave the order.
            self._callbacks.wait(self._abort_deadline - time.monotonic())
            _abort()
        if not self._ending:
            self._ending = True
            self._stop_recording()
            self.recorder.tracker.forget_all()
        self._released.set()

    def _receive(self) -> bool:
        """False if the monitor is gone."""
        try:
            packet = self._link.socket.recv(messages.MAX_PACKET_BYTES)
        except ConnectionError:
            packet = b""
        if not packet:
            if not (self._ending or self.has_left):
                self._note_lost_monitor()
            return False
        match messages.unpack(packet):
            case messages.Welcome(pid):
                self._monitor_pid = pid
                self._allow_ptrace()
            case messages.Ask(thread):
                self.send(self._read_stack(thread))
            case messages.Release():
                self._released.set()
            case messages.Notice(entry):
                self._on_notice(entry)
            case messages.Abort():
                _abort()
        return True

    def _on_notice(self, entry: report.ReportEntry) -> None:
        words = self.recorder.words
        if entry.kind == report.ABORTED:
            self._abort_deadline = time.monotonic() + self.hello.settings.abort_grace
            self.recorder.may_step.clear()
        self._callbacks.call(entry)
        words[call_log.HAS_CALLBACK] = self._callbacks.on_fault is not None
        words[call_log.CALLBACKS] = len(self._callbacks.running)
        words[call_log.NOTICES] += 1
        if entry.kind == report.EVICTED and (handler := eviction.handler):
            if self.hello.rank in entry.ranks:
                _abort()
            handler(entry)

    def _note_lost_monitor(self) -> None:
        """Mark this rank as unwatched, or other monitors would report its silence as a fault."""
        self._stop_recording()
        if self._link.started_monitor:
            report.print_message(
                "the watchdog's monitor has ended, and this host goes on unwatched."
            )
        if store := self.hello.store:
            status = Status(Process.current(self.hello.rank), silence=Liveness.UNWATCHED)
            with contextlib.suppress(OSError):
                bus = Bus(store.host, store.port, store.scope)
                with contextlib.closing(bus):
                    bus.leave_final_statuses([status])

    def _read_stack(self, thread: int) -> messages.Stack:
        with stack.no_collection():
            frames, exceptions = sys._current_frames(), sys._current_exceptions()
        for caller, call in list(self.recorder.tracker.entered.items()):
            has_frame = call.caller is not None and call.caller[1]
            if has_frame and time.monotonic_ns() - call.began > TIMEOUTS.recorder_poll * 1e9:
                self.recorder.reject_if_left(caller, frames.get(caller))
        folder = self.recorder.script_folder
        stacks = {ident: stack.places_from(frame) for ident, frame in frames.items()}
        chosen = stack.choose_thread(stacks, [thread, threading.main_thread().ident], folder)
        handled: object = exceptions.get(chosen)
        if isinstance(handled, tuple):  # Before Python 3.12.
            handled = handled[1]
        handled = uncaught_exception() or handled
        handling = None
        if isinstance(handled, Exception):
            handling = stack.describe_exception(handled, folder)
        places = stacks.get(chosen, [])
        where, in_loader = stack.locate(places, folder), stack.is_in_loader(places)
        names = {thread.ident or 0: thread.name for thread in threading.enumerate()}
        threads = messages.threads_of(stacks, names, chosen or threading.main_thread().ident)
        return messages.Stack(where, handling, in_loader, threads)

    def _allow_ptrace(self) -> None:
        """Let the monitor read this process's stacks, which Yama allows only to ancestors."""
        if self._monitor_pid is not None:
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(self._monitor_pid), 0, 0, 0)


def _abort() -> NoReturn:
    """Flush the output and exit. The main thread is stuck, so a normal exit is impossible."""
    threads = ThreadPool("flush")
    flushes = [threads.submit(stream.flush) for stream in (sys.stdout, sys.stderr) if stream]
    time.sleep(TIMEOUTS.abort_delay)
    for flush in flushes:
        wait_for_future(flush, TIMEOUTS.abort_delay)
    os._exit(ABORT_CODE)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        if isinstance(error, SystemExit) and not error.code:
            return
        error = error.__cause__ or error.__context__
