"""`Observer`: whether this rank makes progress, and if not, what it waits for."""

import contextlib
import sys
import threading
import time
from dataclasses import dataclass, replace
from datetime import timedelta
from types import FrameType
from typing import Any

import torch

from meshcore._control.identity import Process, RankSet, digest
from meshcore._diagnosis import stack
from meshcore._diagnosis.status import AgreementStatus, GroupStatus, Status
from meshcore._diagnosis.stragglers import Series
from meshcore._torch import flight_recorder, native_group, tables, waits
from meshcore._torch.flight_recorder import Counters, Entry
from meshcore._util.threads import NAME_PREFIX
from meshcore._watchdog.observing import own_groups
from meshcore._watchdog.observing.own_groups import OwnGroup
from meshcore._watchdog.observing.progress import (
    RECENT_CALLS,
    SMALL_TENSOR,
    Progress,
    TorchGroup,
    read_progress,
    read_series,
)
from meshcore.errors import CommError

# A process that was suspended has not been waiting meanwhile.
_LONGEST_STEP = 1.0
_COLLECTIVES = ("all_", "reduce", "broadcast", "barrier", "gather", "scatter")


@dataclass(frozen=True)
class _Known:
    group: TorchGroup
    #: Of torch's object, whose name may be given out again.
    identity: int
    backends: frozenset[str]


class Observer:
    """It keeps no reference to a torch group, whose sockets and store must end when torch says."""

    def __init__(self, process: Process, thread: threading.Thread) -> None:
        self.process = process
        #: Changes with every call that begins, or is seen to end.
        self.serial = 0
        #: Seconds since then.
        self.idle = 0.0
        self._thread = thread
        self._known: dict[str, _Known] = {}
        self._issued: dict[str, int | None] = {}
        self._signs: object = None
        self._sampled = time.monotonic()
        #: The recorder's, if they were read since the signs changed, and `idle` at that time.
        self._counters: list[Counters] | None = None
        self._counters_read = 0.0
        self._entries: tuple[int, list[Entry]] = -1, []

    def sample(self, patience: float = 0.0) -> None:
        """This is all that a healthy job pays for.

        The flight recorder is left alone until the rank has been idle for `patience` seconds.
        """
        if tables.default_group() is None:  # A last verdict needs the groups that were known.
            self._issued = dict.fromkeys(self._issued)
        else:
            with contextlib.suppress(KeyError):  # A group is being destroyed.
                self._count(tables.groups())
        own = [(g.collectives, g.messages(), g.call, g.queued_collective()) for g in self._own()]
        agreement = own_groups.diagnoser and own_groups.diagnoser.wait
        frame = sys._current_frames().get(self._main_thread())
        polling = agreement or any(group.call for group in self._own())
        blocked: object = bool(polling or (frame and _is_in_wait(frame)))
        if frame and None in self._issued.values() and waits.in_c10d(frame):
            blocked = frame  # With no counts, only this tells one call from the next.
        signs = self._issued, own, agreement, blocked
        now = time.monotonic()
        if signs == self._signs:
            self.idle += min(now - self._sampled, _LONGEST_STEP)
        else:
            self._signs, self._counters = signs, None
            self._note_progress()
        self._sampled = now
        pending = any(group.completed != group.enqueued for group in self._counters or ())
        if pending or None in self._issued.values() or self.idle - self._counters_read >= patience:
            self._read_counters()

    def _read_counters(self) -> None:
        """They show calls that end, and those of a backend that keeps no count."""
        before, self._counters = self._counters, flight_recorder.counters(self._backends())
        if before is None:
            self._entries = -1, []
        elif before != self._counters:
            self._note_progress()
        self._counters_read = self.idle

    def _note_progress(self) -> None:
        self.serial, self.idle, self._counters_read = self.serial + 1, 0.0, 0.0

    def status(self, settled: float) -> Status:
        """A wait that is younger than `settled` seconds does not count."""
        self.sample()
        progress, frames = self._progress(), stack.frames_of(self._main_thread())
        status = self._status(progress, frames)
        if self.idle < settled:
            return status
        if agreement := _agreement():
            return replace(status, agreement=agreement)
        if waiting := self._in_own_call(status) or self._in_message(status, frames):
            return waiting
        if progress.pending_on_device:
            return replace(status, waits_in=progress.pending_on_device)
        if progress.pending_on_host and (waiter := self._waiting_frames(frames)):
            return replace(status, waits_in=progress.pending_on_host, where=stack.locate(waiter))
        return replace(status, hidden_wait=self._hidden_wait(frames, progress))

    def status_after(self, error: BaseException, *, in_call: bool) -> Status:
        """Where `error` was raised, and with `in_call`, the call that it came out of."""
        self.sample()
        progress, frames = self._progress(), stack.frames_in(error)
        status = self._status(progress, frames)
        if not in_call:
            return status
        if waiting := self._in_message(status, frames):
            return waiting
        hidden = self._hidden_wait(frames, progress)
        if status.last_call is None or (hidden and not hidden.startswith(_COLLECTIVES)):
            return replace(status, hidden_wait=hidden)
        key, number = status.last_call
        group = status.groups[key]
        call = group.call or (group.recent.get(number, ("a call",))[0], number, None, None)
        return replace(
            status, groups={**status.groups, key: replace(group, call=call)}, waits_in=key
        )

    def series(self, count: int) -> list[Series]:
        """The last `count` collectives."""
        found = read_series(self._read_entries()[-count:], self._recorded_groups())
        for group in (group for group in self._own() if not group.is_native):
            kinds: dict[object, Series] = {}
            for call, size, made in list(group.history)[-count:]:
                new = Series(group.id, size <= 8 * SMALL_TENSOR, [], [])
                series = kinds.setdefault((call[0], size), new)
                series.numbers.append(call[1])
                series.microseconds.append(made // 1000)
            found += kinds.values()
        return found

    def _main_thread(self) -> int:
        return (self._thread if self._thread.is_alive() else threading.main_thread()).ident or 0

    def _own(self) -> list[OwnGroup]:
        found = (own_groups.find(name) for name in self._known)
        return [group for group in found if group is not None and not group.failed]

    def _backends(self) -> list[str]:
        return sorted({name for known in self._known.values() for name in known.backends})

    def _count(self, groups: dict[str, Any]) -> None:
        known = self._known
        self._known = {
            name: known[name]
            if name in known and known[name].identity == id(g)
            else _learn(name, g)
            for name, g in groups.items()
        }
        self._issued = {
            name: native_group.calls_issued(group)
            for name, group in groups.items()
            if _is_recorded(name)
        }

    def _recorded_groups(self) -> dict[str, TorchGroup]:
        """One that has made no call may have the entries of an earlier group of its name."""
        names = (name for name, issued in self._issued.items() if issued != 0)
        return {name: self._known[name].group for name in names if name in self._known}

    def _read_entries(self) -> list[Entry]:
        if self._entries[0] != self.serial:
            self._entries = self.serial, flight_recorder.entries(self._backends())
        return self._entries[1]

    def _progress(self) -> Progress:
        entries = self._read_entries()
        progress = read_progress(entries, self._recorded_groups())
        recorded, latest = {e.group_name for e in entries}, entries[-1].created_ns if entries else 0
        for name, known in self._known.items():
            group = own_groups.find(name)
            if group is None or (group.is_native and name in recorded):
                continue
            progress.groups[group.id] = status = _own_status(group, known.group)
            if status.call and not group.failed:
                if group.on_stream:
                    progress.pending_on_device = progress.pending_on_device or group.id
                else:
                    progress.pending_on_host = progress.pending_on_host or group.id
            if group.history and (last := group.history[-1])[2] > latest:
                progress.last_call, latest = (group.id, last[0][1]), last[2]
        return progress

    def _status(self, progress: Progress, frames: stack.Frames) -> Status:
        return Status(
            self.process,
            groups=progress.groups,
            where=stack.locate(frames),
            waited=self.idle,
            last_call=progress.last_call,
        )

    def _in_own_call(self, status: Status) -> Status | None:
        for name, known in self._known.items():
            group = own_groups.find(name)
            if group is None or group.failed or not (call := group.call):
                continue
            if group.on_stream and not group.is_native:
                continue  # What the device is in counts.
            if not group.is_native or (call[1] and group.id in status.groups):
                return replace(status, waits_in=group.id)
            if not call[1]:
                dsts, srcs = ([] if r is None else [known.group.ranks[r]] for r in call[2:])
                return _with_message(status, known.group, call[0], dsts, srcs)
        return None

    def _in_message(self, status: Status, frames: stack.Frames) -> Status | None:
        message = waits.message_of(frames[0][0]) if frames else None
        if message is None or message[0] not in self._known:
            return None
        group, peers = self._known[message[0]].group, [message[1]]
        if frames[0][0].f_code.co_name == "send":
            return _with_message(status, group, "send", peers, [])
        return _with_message(status, group, "recv", [], peers)

    def _waiting_frames(self, main: stack.Frames) -> stack.Frames | None:
        """A thread that may be waiting for a collective. Compiled code waits in any operator."""
        if main and (waits.in_torch(main[0][0]) or _is_in_wait(main[0][0])):
            return main
        if any(group.call for group in self._own()):
            return main
        for thread in threading.enumerate():
            frames = (
                [] if thread.name.startswith(NAME_PREFIX) else stack.frames_of(thread.ident or 0)
            )
            if frames and (waits.in_communicating_code(frames[0][0]) or _is_in_wait(frames[0][0])):
                return frames
        return None

    def _hidden_wait(self, frames: stack.Frames, progress: Progress) -> str | None:
        if not frames:
            return None
        if waits.in_c10d(frames[0][0]):
            return [frame for frame, _ in frames if waits.in_c10d(frame)][-1].f_code.co_name
        # Other libraries have methods called `wait` too.
        certain = waits.in_communicating_code(frames[0][0]) or self._has_sent(progress.groups)
        return "Work.wait" if certain and stack.is_calling_wait(frames[0][0]) else None

    def _has_sent(self, groups: dict[str, GroupStatus]) -> bool:
        """Gloo counts sends and receives among its calls."""
        issued = sum(count or 0 for count in self._issued.values())
        own = {group.id for group in self._own() if not group.is_native}
        return issued > sum(status.collectives for key, status in groups.items() if key not in own)


def _is_recorded(name: str) -> bool:
    group = own_groups.find(name)
    return group is None or group.is_native


def _is_in_wait(frame: FrameType) -> bool:
    return waits.in_c10d(frame) or stack.is_calling_wait(frame)


def _learn(name: str, group: Any) -> _Known:
    ranks, by_device = tables.members_and_backends(group)
    backends: set[str] = set()
    on_streams: set[str] = set()
    timeouts: list[timedelta] = []
    for device_type, backend in by_device.items():
        native = native_group.backend_of(group, torch.device(device_type))
        names = {backend, native_group.name_of(native) or backend}
        backends |= names
        on_streams |= names - {"gloo"} if device_type != "cpu" and _is_recorded(name) else set()
        timeouts += filter(None, [tables.timeout_of(native)])
    description = getattr(group, "group_desc", "")
    label = f"group {name}" if description in ("", "undefined") else description
    timeout = max(timeouts).total_seconds() if timeouts else None
    found = TorchGroup(
        f"{name}/{digest(ranks)}", label, ranks, RankSet.of(ranks), timeout, frozenset(on_streams)
    )
    return _Known(found, id(group), frozenset(backends))


def _own_status(group: OwnGroup, known: TorchGroup) -> GroupStatus:
    status, history = group.status(), list(group.history)
    call = status.call or group.queued_collective()
    end = len(history) - (history[-1][0][1] - call[1] if history and call and call[1] else 0)
    recent = {
        made[1]: (made[0], f"{size:,} bytes" if size else "")
        for made, size, _ in history[max(end - RECENT_CALLS, 0) : end]
    }
    return replace(status, label=known.label, call=call, recent=recent, timeout=group.seconds)


def _with_message(
    status: Status, group: TorchGroup, operation: str, dsts: list[int], srcs: list[int]
) -> Status:
    key, message = f"{group.id}/messages", group.in_message(operation, dsts, srcs)
    return replace(status, groups={**status.groups, key: message}, waits_in=key)


def _agreement() -> AgreementStatus | None:
    diagnoser = own_groups.diagnoser
    if diagnoser and diagnoser.wait and diagnoser.client:
        with contextlib.suppress(CommError):
            return diagnoser.client.call(diagnoser.agreement_status)
    return None
