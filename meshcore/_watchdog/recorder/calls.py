"""Follows each of a rank's unfinished calls to its end, and writes that end into the call log."""

import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from time import monotonic_ns, sleep
from typing import Any

import torch

from meshcore._diagnosis.call_log import (
    ASSUMED,
    AWAITED,
    BATCH,
    ENDED,
    FAILED,
    FINISHED,
    ISSUED,
    PROGRESS,
    REJECTED,
    STATE,
    STREAM,
    STUCK_SINCE,
    SUPPOSED,
    TIMEOUT,
    UNTRACKED,
)
from meshcore._util.cuda import query_beside_captures
from meshcore._watchdog.recorder.channels import Channel
from meshcore._watchdog.timeouts import TIMEOUTS

_HANDOVER_NS = int(TIMEOUTS.work_handover * 1e9)
_LONG_CALL_NS = int(TIMEOUTS.long_call * 1e9)
#: How many earlier calls each new call checks for completion.
_CHECKED_PER_CALL = 4


class Call:
    """One call in flight. The ring may overwrite its record, so each write checks the serial.

    The defaults are class attributes, because each assignment would add to every call's cost.
    """

    #: The record as it was first written.
    fields: tuple[Any, ...] = ()
    #: The other calls of its batch.
    parts: tuple["Call", ...] = ()
    in_batch = False
    work: Any = None
    event: Any = None
    #: The device, if the call runs on a stream. None for a barrier, whose wait blocks the host.
    device: Any = None
    #: Whether the tensors are on a device, where `wait()` would make the current stream wait.
    on_device = False
    #: The record's `AWAITED` value, and how many threads are waiting for the call now.
    awaited = waits = 0
    #: When a wait timed out although the call was still running.
    wait_timed_out = 0
    #: While the call is inside a c10d backend: its thread, and the calling frame's id and offset.
    caller: tuple[int, int, int] | None = None

    def __init__(
        self, tracker: "Tracker", channel: Channel, serial: int, word: int, number: int, began: int
    ) -> None:
        self.tracker = tracker
        self.channel = channel
        self.serial = serial
        #: The index of the record's first word.
        self.word = word
        self.number = number
        self.began = began

    def returned(self, work: Any) -> None:
        try:
            self.tracker.issue(self, work)
        except Exception as error:
            self.tracker.handle_error(error, self)

    def failed(self, error: BaseException) -> None:
        self.tracker.reject(self, error)

    def write(self, offset: int, value: int) -> None:
        words = self.tracker.words
        if words[self.word] == self.serial:
            words[self.word + offset] = value
        if self.parts:
            for part in self.parts:
                part.write(offset, value)

    def join(self, other: "Call") -> None:
        """From now on `other` ends together with this call."""
        self.tracker.pending.pop(other.serial, None)
        other.write(BATCH, self.serial)
        self.parts += (other,)


class Tracker:
    """Safe on any thread. It takes no lock, so a signal handler cannot deadlock in it."""

    def __init__(self, words: Any, on_error: Callable[[Exception], None]) -> None:
        self.words, self._on_error = words, on_error
        #: By serial.
        self.pending: dict[int, Call] = {}
        #: By the id of their `Work`.
        self.by_work: dict[int, Call] = {}
        #: By thread: the call that is inside a c10d backend.
        self.entered: dict[int, Call] = {}
        #: The CPU collectives that hold a `Work`, by the `Work`'s id, oldest first.
        self.on_host: dict[int, Call] = {}
        #: When a call last failed, and the id of its exception.
        self.last_failure = 0, 0
        self._last_end = 0
        self._spare_events: defaultdict[Any, list[Any]] = defaultdict(list)

    def issue(self, call: Call, work: Any) -> None:
        """The backend has returned `work` for this call."""
        if (caller := call.caller) is not None:
            call.caller = None
            self.entered.pop(caller[0], None)
        if call.in_batch:  # It is launched when the batch ends.
            return
        channel = call.channel
        if work is None and call.device is None:
            self.end(call, FINISHED)
            return
        call.write(STATE, ISSUED)
        if work is None:
            self._follow_stream(call, call.began)
        elif (first := self.by_work.get(id(work))) is not None:
            first.join(call)
        else:
            call.work, self.by_work[id(work)] = work, call
            if call.device is not None:
                call.write(STREAM, torch.accelerator.current_stream(call.device).stream_id)
                self._replace_last(channel, call)
            elif channel.has_collectives and not channel.on_stream:
                self.on_host[id(work)] = call
                if not channel.reports_completion:
                    self._replace_last(channel, call)

    def reject(self, call: Call, error: BaseException | None) -> None:
        """The backend raised instead of returning a `Work`."""
        caller, call.caller = call.caller, None
        if caller is None:
            self.fail(call, error)
            return
        self.entered.pop(caller[0], None)
        if self.words[call.channel.word] == call.number:  # No peer has seen the call.
            self.words[call.channel.word] -= 1
        self.fail(call, error, REJECTED)

    def fail(self, call: Call, error: BaseException | None, state: int = FAILED) -> None:
        self.last_failure = monotonic_ns(), id(error)
        self.end(call, state)

    def handle_error(self, error: Exception, call: Call | None = None) -> None:
        """A failed device raises in whatever uses it next, which is no fault of the recorder's."""
        if not isinstance(error, torch.AcceleratorError):
            self._on_error(error)
        elif call:
            self.fail(call, error)

    def end(self, call: Call, state: int) -> None:
        if self.pending.pop(call.serial, None) is None:
            return
        self.words[PROGRESS] = now = monotonic_ns()
        if state != UNTRACKED:
            self._last_end, self.words[STUCK_SINCE] = now, 0
        call.write(ENDED, now)
        call.write(STATE, state)
        self._drop_work(call)

    def begin_wait(self, call: Call) -> None:
        call.waits += 1
        call.wait_timed_out = 0
        if call.awaited <= 0:
            self.words[PROGRESS] = call.awaited = monotonic_ns()
            call.write(AWAITED, call.awaited)

    def end_wait(self, call: Call, error: BaseException | None) -> None:
        work = call.work
        if call.serial not in self.pending:
            return
        if error is None and call.device is None:
            self.end(call, FINISHED)
        elif error is None:
            self._follow_stream(call, call.awaited)
            self._drop_work(call)
        elif work is None or call.channel.is_transport or work.is_completed():
            self.fail(call, error)
        else:  # The caller may wait again, with another short timeout.
            call.wait_timed_out = monotonic_ns()
            self.last_failure = call.wait_timed_out, id(error)
        call.waits -= 1

    def assume_wait(self, call: Call) -> None:
        if not call.awaited:
            call.awaited = ASSUMED if call.channel.reports_completion else SUPPOSED
            call.write(AWAITED, call.awaited)
            self.words[PROGRESS] = monotonic_ns()

    def free_finished(self) -> None:
        """Drop the `Work`s of finished calls, because a `Work` keeps its tensors alive."""
        try:
            oldest = list(islice(self.on_host.values(), _CHECKED_PER_CALL))
        except RuntimeError:  # Another thread has changed the dict.
            return
        for call in oldest:
            if not call.waits:
                self._end_if_done(call)

    def poll(self, *, leaving: bool = False) -> None:
        """Look for calls that have ended. A rank that is `leaving` does not query its device."""
        now = monotonic_ns()
        for call in list(self.pending.values()):
            channel = call.channel
            if now - call.began > _LONG_CALL_NS and channel.read_timeout:
                channel.timeout_ms = channel.read_timeout()
                call.write(TIMEOUT, channel.timeout_ms)
            # An exception from a signal handler can prevent a wait's end from being recorded, so
            # long calls are polled even if they seem to have a waiter.
            can_poll_beside_wait = channel.has_collectives and not channel.on_stream
            if call.waits and not (can_poll_beside_wait and now - call.began > _LONG_CALL_NS):
                continue
            # A caller that keeps the `Work` may wait for it again.
            is_dropped = now - call.wait_timed_out > _HANDOVER_NS and _is_unowned(call)
            if call.wait_timed_out and (leaving or is_dropped):
                call.write(TIMEOUT, (call.wait_timed_out - call.awaited) // 1_000_000)
                self.end(call, FAILED)
            elif (leaving and call.device is not None) or self._end_if_done(call):
                continue
            elif now - call.began > _HANDOVER_NS and not call.waits and _is_unowned(call):
                self._follow_unowned(call)

    def await_failures(self) -> None:
        """Gloo fails a call's future before its `Work`, so DDP's exception can come in between."""
        deadline = monotonic_ns() + TIMEOUTS.failed_work * 1e9
        while self.on_host and monotonic_ns() < deadline:
            sleep(TIMEOUTS.failed_work / 50)
            self.poll(leaving=True)

    def oldest_on_device(self) -> Call | None:
        """The oldest call that a stream waits for. This also updates the log's `STUCK_SINCE`."""
        waits = [call for call in list(self.pending.values()) if call.event is not None]
        oldest = min(waits, key=lambda call: call.awaited, default=None)
        self.words[STUCK_SINCE] = max(oldest.awaited, self._last_end) if oldest else 0
        return oldest

    def forget_all(self) -> None:
        """Drop all `Work`s, which would otherwise keep their groups' connections open."""
        for call in list(self.pending.values()):
            self._drop_work(call)
        self.pending.clear()
        self.on_host.clear()

    def _follow_unowned(self, call: Call) -> None:
        """Handle a call whose `Work` no Python code holds, so that no wait for it will be seen."""
        channel = call.channel
        can_poll = call.device is not None or (channel.has_collectives and not channel.on_stream)
        if can_poll:
            self.assume_wait(call)
        else:
            self.end(call, UNTRACKED)

    def _replace_last(self, channel: Channel, call: Call) -> None:
        """Follow only a channel's newest call.

        The host runs ahead of the device, so keeping every `Work` would keep many tensors alive.

        A communicator's calls run in order, so the last one shows whether any is stuck.
        """
        last, channel.last = channel.last, call
        if last is not None and not last.waits and _is_unowned(last):
            self.end(last, UNTRACKED)

    def _drop_work(self, call: Call) -> None:
        work, call.work = call.work, None
        if work is not None:
            self.by_work.pop(id(work), None)
            self.on_host.pop(id(work), None)

    def _follow_stream(self, call: Call, since: int) -> None:
        """The current stream now waits for the call, so an event there shows its end."""
        if call.channel.is_capturing():
            self.end(call, UNTRACKED)
            return
        spare = self._spare_events[call.device]
        stream = torch.accelerator.current_stream(call.device)
        event = spare.pop() if spare else torch.Event(call.device)
        event.record(stream)
        call.event, call.awaited = event, since
        call.write(STREAM, stream.stream_id)
        call.write(AWAITED, since)

    def _end_if_done(self, call: Call) -> bool:
        """Poll the call, and record its end if it has one. Returns whether it has ended."""
        channel, work, event = call.channel, call.work, call.event
        try:
            if event is not None:
                ended = self._query(call, event.query)
            elif work is None:
                return False
            elif channel.is_transport:
                ended = self._query(call, work.done)
                if ended and (error := getattr(work, "error", None)):
                    self.fail(call, error)
            elif channel.on_stream:
                ended = call.device is not None and self._query(call, work.is_completed)
            else:
                # Gloo completes sends and receives only in `wait()`. For a finished collective,
                # `wait()` raises the error, if there was one.
                ended = channel.has_collectives and work.is_completed()
                if ended and not call.on_device:
                    self.by_work.pop(id(work), None)
                    work.wait()
        except RuntimeError as error:
            self.fail(call, error)
            return True
        if ended:
            channel.reports_completion |= event is None
            self.end(call, FINISHED)
            if event is not None and call.event is event:
                call.event = None
                self._spare_events[call.device].append(event)
        return bool(ended)

    def _query(self, call: Call, query: Callable[[], bool]) -> bool:
        device = call.device
        if device is None:
            return query()
        torch.accelerator.set_device_index(device.index)  # Avoids a context on device 0.
        return query_beside_captures(query) if device.type == "cuda" else query()


def _is_unowned(call: Call) -> bool:
    """Whether only the recorder holds the call's `Work`.

    The two references are the call's and `getrefcount`'s argument. A transport's `Work` never
    counts, because transports report every wait themselves.
    """
    return (
        call.work is not None and not call.channel.is_transport and sys.getrefcount(call.work) <= 2
    )
