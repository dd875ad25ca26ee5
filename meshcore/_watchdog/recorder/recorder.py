"""`Recorder`: writes each of a rank's calls into the call log, before the backend gets it."""

import contextlib
import itertools
import mmap
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from threading import get_ident
from time import monotonic_ns
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from meshcore._diagnosis import call_log, stack
from meshcore._diagnosis.call_log import (
    ENTERED,
    FIRST_RECORD,
    PROGRESS,
    RECORD,
    RECORD_WORDS,
    RECORDS,
)
from meshcore._torch.compat import holds_values, in_fake_mode
from meshcore._watchdog import expected
from meshcore._watchdog.messages import FromRank
from meshcore._watchdog.recorder.calls import Call, Tracker
from meshcore._watchdog.recorder.channels import Channel, Channels, Group
from meshcore._watchdog.recorder.lines import Lines
from meshcore._watchdog.recorder.nan_probe import NanProbe
from meshcore._watchdog.recorder.steps import StepCounter

_MESSAGES = ("send", "recv")
_NEVER = 2**62
#: Operations whose tensors have the same size on all members.
_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")


class Recorder:
    """Implements `recording.Recorder`. The recorder's own exceptions go to `on_error`."""

    def __init__(
        self,
        memory: mmap.mmap,
        size: int,
        generation: int,
        steps: StepCounter,
        send: Callable[[FromRank], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.words = memoryview(memory).cast("q")
        self.tracker = Tracker(self.words, on_error)
        self.script_folder = stack.script_folder()
        self._memory, self._size, self._generation = memory, size, generation
        self._on_error = on_error
        #: Cleared once the job is to be aborted.
        self.may_step = threading.Event()
        self.may_step.set()
        self._expected_until = 0
        self._steps, self._nan_probe = steps, NanProbe(memory)
        self.words[call_log.STEPS] = steps.count
        self._channels = Channels(self.words, generation, send)
        self._lines = Lines(self.script_folder)
        self._serials = itertools.count(1)
        self._groups: dict[int, Group] = {}
        self._by_name: dict[str, Group] = {}
        self._batches: dict[int, list[Call]] = {}
        self._rendezvous: Call | None = None
        #: The line of the running `backward()`, and its thread.
        self._backward = b"", 0
        self._script_threads = {get_ident(), threading.main_thread().ident}

    def poll(self) -> None:
        """Called regularly by the recorder's thread."""
        self.tracker.poll()
        oldest = self.tracker.oldest_on_device()
        if oldest and self.words[oldest.word] != oldest.serial:
            self._write_again(oldest)

    def add_group(self, process_group: Any) -> None:
        if id(process_group) not in self._groups:
            group = Group(process_group.group_name, weakref.ref(process_group))
            self.remove_group(group.name)
            self._groups[id(process_group)] = self._by_name[group.name] = group

    def remove_group(self, name: str) -> None:
        if group := self._by_name.pop(name, None):
            self._groups = {key: other for key, other in self._groups.items() if other is not group}
            for call in list(self.tracker.pending.values()):
                if call.channel in group.opened.values():
                    self.tracker.end(call, call_log.UNTRACKED)
            self._channels.close(group)

    def enter(
        self, group: int, operation: str, tensor: Any, peer: int, caller: FrameType | None
    ) -> Call | None:
        try:
            tracker, thread = self.tracker, get_ident()
            known = self._groups.get(group)
            if thread in tracker.entered:
                self.reject_if_left(thread, caller.f_back if caller else None)
            if known is None:
                return None
            if tensor is None:
                if in_fake_mode():
                    return None
                device_type = None if operation == "barrier" else "cpu"
            elif type(tensor) is not Tensor and not holds_values(tensor):
                return None
            else:
                device_type = "cpu" if tensor.is_cpu else tensor.device.type
            channel = self._channel(known, device_type, operation, peer, False)
            if channel is None or (channel.on_stream and channel.is_capturing()):
                return None
            call = self._write(channel, operation, tensor, caller, operation in _EQUAL_SIZES)
            if operation != "monitored_barrier":
                call.caller = (thread, id(caller), caller.f_lasti) if caller else (thread, 0, 0)
                tracker.entered[thread] = call
            if self._batches and group in self._batches:
                call.in_batch = True
                self._batches[group].append(call)
            return call
        except Exception as error:
            self.tracker.handle_error(error)
            return None

    def returned(self, work: Any) -> None:
        if call := self.tracker.entered.get(get_ident()):
            call.returned(work)

    def reject_if_left(self, thread: int, frame: FrameType | None) -> None:
        """Mark the thread's call as failed if its caller is no longer among these frames.

        torch runs no post-hook after a call that raises, so this is how such a call is noticed.
        """
        if (call := self.tracker.entered.get(thread)) is None:
            return
        while frame is not None:
            if (thread, id(frame), frame.f_lasti) == call.caller:
                return
            frame = frame.f_back
        self.tracker.reject(call, None)

    def enter_transport(
        self, name: str, call: tuple[str, int, int | None, int | None], tensor: Any, seconds: float
    ) -> Call | None:
        first = None
        try:
            known = self._by_name.get(name)
            operation, _, dst, src = call
            if known is None:
                return None
            ends = [("send", dst), ("recv", src)]
            parts = [(kind, peer) for kind, peer in ends if peer is not None] or [(operation, -1)]
            for kind, peer in parts:
                channel = self._channel(known, None, kind, peer, True)
                if channel is None or (channel.on_stream and channel.is_capturing()):
                    return None
                channel.timeout_ms = int(1000 * seconds)
                entered = self._write(channel, kind, tensor, sys._getframe(), False)
                if channel.on_stream and operation != "barrier":
                    entered.device = entered.device or torch.device(*_current_device())
                if first:
                    first.join(entered)
                first = first or entered
            return first
        except Exception as error:
            self.tracker.handle_error(error, first)
            return None

    def enter_rendezvous(
        self, operation: str, members: Sequence[int], seconds: float, name: str = ""
    ) -> Call | None:
        try:
            kind = "new_group" if name else "agreement"
            if len(members) < 2:
                return None
            channel = self._channels.without_group(kind, members)
            if channel is None:
                return None
            channel.timeout_ms = int(1000 * seconds)
            signature = zlib.crc32(name.encode())  # Members whose names differ never meet.
            self._rendezvous = self._write(
                channel, operation, None, sys._getframe(), False, signature
            )
            return self._rendezvous
        except Exception as error:
            self._on_error(error)
            return None

    def enter_init(self, operation: str, seconds: float) -> Call:
        """Record `init_process_group`. A retry after a failure gets the same call number."""
        channel = self._channels.without_group("init", range(self._size))
        assert channel
        self.words[channel.word] = self._generation - 1
        channel.timeout_ms = int(1000 * seconds)
        self._rendezvous = self._write(channel, operation, None, sys._getframe(), False)
        return self._rendezvous

    def enter_store(self, operation: str, keys: object) -> Call | None:
        """Only the script's threads count. Others may wait for a key all through a healthy job."""
        try:
            in_rendezvous = (
                self._rendezvous is not None and self._rendezvous.serial in self.tracker.pending
            )
            if in_rendezvous or get_ident() not in self._script_threads:
                return None
            channel = self._channels.without_group("store", range(self._size))
            if channel is None:
                return None
            call = self._write(channel, operation, None, sys._getframe(), False)
            call_log.write_note(self._memory, call.serial, repr(keys))
            return call
        except Exception as error:
            self._on_error(error)
            return None

    def begin_wait(self, work: Any) -> Call | None:
        call = self.tracker.by_work.get(id(work))
        if call is not None:
            if self.words[call.word] != call.serial:
                self._write_again(call)
            self.tracker.begin_wait(call)
        return call

    def end_wait(self, call: Call, error: BaseException | None) -> None:
        try:
            self.tracker.end_wait(call, error)
        except Exception as own:
            self.tracker.handle_error(own, call)

    def assume_wait(self, work: Any) -> None:
        if call := self.tracker.by_work.get(id(work)):
            self.tracker.assume_wait(call)

    def begin_batch(self, group: int) -> None:
        self._batches[group] = []

    def end_batch(self, group: int) -> Call | None:
        calls = self._batches.pop(group, [])
        for call in calls[1:]:
            calls[0].join(call)
        for call in calls:
            call.in_batch = False
        return calls[0] if calls else None

    def begin_backward(self, caller: FrameType) -> tuple[bytes, int]:
        outer = self._backward
        if line := self._lines.find(caller):
            self._backward = line, get_ident()
        return outer

    def end_backward(self, token: tuple[bytes, int]) -> None:
        self._backward = token

    def begin_step(self) -> None:
        """Before an abort this never returns, so that `on_fault` saves no half-changed model."""
        if not self.may_step.is_set():
            self.may_step.wait()
        self._steps.begin()

    def end_step(self, optimizer: int) -> None:
        self._steps.end(optimizer)
        self.words[call_log.STEPS] = self._steps.count
        self.note_activity()

    def note_activity(self) -> None:
        self.words[call_log.ACTIVITY] += 1

    def note_expected_waits(self) -> None:
        """Write until when waits are expected. Blocks may open and close on several threads."""
        written: object = self
        while (block := expected.longest_block()) is not written:
            self._expected_until = int(min(block.until * 1e9, _NEVER)) if block else 0
            if block:
                call_log.write_reason(self._memory, block.reason)
            ended = min(self.words[call_log.EXPECTED_UNTIL], monotonic_ns())
            self.words[call_log.EXPECTED_UNTIL], written = max(ended, self._expected_until), block

    def check_for_nan(self, tensor: Any, caller: FrameType) -> None:
        try:
            where = self._lines.find(caller) or self._backward[0]
            with contextlib.suppress(RuntimeError):  # The device has failed already.
                self._nan_probe.check(tensor, self._steps.count, where)
        except Exception as error:
            self._on_error(error)

    def _channel(
        self, group: Group, device_type: str | None, operation: str, peer: int, transport: bool
    ) -> Channel | None:
        key = (
            (device_type, transport, operation, peer)
            if operation in _MESSAGES
            else (device_type, transport)
        )
        try:
            return group.channels[key]
        except KeyError:
            pass
        peer = peer if operation in _MESSAGES else -1
        channel = self._channels.of_group(group, device_type, operation, peer, transport=transport)
        group.channels[key] = channel
        return channel

    def _write(
        self,
        channel: Channel,
        operation: str,
        tensor: Any,
        caller: FrameType | None,
        equal_sizes: bool,
        signature: int = 0,
    ) -> Call:
        tracker, words = self.tracker, self.words
        if tracker.on_host:
            tracker.free_finished()
        where, thread = self._lines.find(caller), get_ident()
        if not where:
            where, thread = self._backward[0], self._backward[1] or thread
        serial, now = next(self._serials), monotonic_ns()
        words[channel.word] = number = words[channel.word] + 1
        word = FIRST_RECORD + serial % RECORDS * RECORD_WORDS
        tracker.pending[serial] = call = Call(tracker, channel, serial, word, number, now)
        elements, dtype = 0, b""
        if tensor is not None:
            elements, (dtype, itemsize) = tensor.numel(), _describe(tensor.dtype)
            signature = elements * itemsize if equal_sizes else 0
            if not tensor.is_cpu:
                call.on_device = True
                call.device = tensor.device if channel.on_stream else None
        call.fields = fields = (
            serial, ENTERED, 0, 0, channel.timeout_ms, serial, 0, now, channel.id, number,
            elements, signature, thread, self._expected_until, operation.encode(), dtype, where,
        )  # fmt: skip
        RECORD.pack_into(self._memory, 8 * call.word, *fields)
        words[PROGRESS] = now
        handled = sys.exception()
        if isinstance(handled, Exception):
            note = stack.describe_exception(handled, self.script_folder)
            call_log.write_note(self._memory, serial, note)
        return call

    def _write_again(self, call: Call) -> None:
        """Give a new record to a call whose own was overwritten, such as an early `irecv`."""
        self.tracker.pending.pop(call.serial, None)
        call.serial, call.parts = next(self._serials), ()
        call.word = call_log.first_word(call.serial)
        fields = call.serial, call_log.ISSUED, call.awaited, *call.fields[3:]
        RECORD.pack_into(self._memory, 8 * call.word, *fields)
        self.tracker.pending[call.serial] = call


def _current_device() -> tuple[str, int]:
    accelerator = torch.accelerator.current_accelerator()
    assert accelerator
    return accelerator.type, torch.accelerator.current_device_index()


@cache
def _describe(dtype: torch.dtype) -> tuple[bytes, int]:
    return str(dtype).removeprefix("torch.").encode(), dtype.itemsize
