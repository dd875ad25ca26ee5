"""The call log's channels. Each counts a group's collectives, or its messages with one peer."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from meshcore._diagnosis import call_log
from meshcore._store.identity import RankSet, digest
from meshcore._torch import native_group, tables
from meshcore._watchdog.messages import ChannelOpened, ChannelsClosed, FromRank

#: Backends whose `Work.is_completed()` is known to work. Others must first be seen to complete.
_REPORT_COMPLETION = ("gloo", "mpi", "nccl", "ucc", "xccl")


@dataclass(slots=True, eq=False)
class Channel:
    id: int
    #: The index of the call log's word that counts this channel's calls.
    word: int
    has_collectives: bool = True
    on_stream: bool = False
    #: Whether the calls run on a meshcore transport.
    is_transport: bool = False
    reports_completion: bool = True
    is_capturing: Callable[[], bool] = bool
    timeout_ms: int = 0
    read_timeout: Callable[[], int] | None = None
    #: The channel's last call, while that holds a `Work` on a stream.
    last: Any = None


@dataclass(eq=False)
class Group:
    """A torch process group. Its ranks are looked up at its first call, once torch has them."""

    name: str
    #: A strong reference would keep its sockets and its store open.
    process_group: weakref.ref[Any]
    #: By the tensors' device type and, for messages, the direction and the peer. None means that
    #: such calls are not recorded.
    channels: dict[object, Channel | None] = field(default_factory=dict)
    #: By group id, direction and peer.
    opened: dict[object, Channel] = field(default_factory=dict)


class Channels:
    def __init__(self, words: Any, generation: int, send: Callable[[FromRank], None]) -> None:
        self._words, self._generation, self._send = words, generation, send
        self._ids = itertools.count(1)
        self._unused = iter(range(call_log.COUNTS, call_log.FIRST_RECORD))
        self._freed: list[int] = []
        self._groupless: dict[str, Channel | None] = {}

    def of_group(
        self, group: Group, device_type: str | None, operation: str, peer: int, *, transport: bool
    ) -> Channel | None:
        """The channel for a call, or None. Without `device_type`, use the backend for barriers."""
        process_group = group.process_group()
        ranks, backends = tables.members_and_backends(process_group)
        if device_type is None:
            device_type = next((kind for kind, name in backends.items() if name != "gloo"), "cpu")
        backend = backends.get(device_type)
        if backend is None or backend in tables.SIMULATED:
            return None
        native = native_group.backend_of(process_group, torch.device(device_type))
        if getattr(native, "is_transport", False) != transport or peer >= len(ranks):
            return None
        is_message = operation in ("send", "recv")
        other = ranks[peer] if is_message and peer >= 0 else None
        group_id = f"{self._generation}/{group.name}/{digest(ranks)}/{backend}"
        key = group_id, operation if is_message else None, other
        if key in group.opened:
            return group.opened[key]
        if (channel := self._new()) is None:
            return None
        channel.has_collectives, channel.is_transport = not is_message, transport
        channel.on_stream = device_type != "cpu" and backend not in ("gloo", "mpi")
        if transport:
            channel.on_stream = native.is_on_stream
        else:
            channel.reports_completion = backend in _REPORT_COMPLETION
            channel.read_timeout = _timeout_reader(group, device_type)
            channel.timeout_ms = channel.read_timeout()
        if channel.on_stream:
            module = torch.get_device_module(device_type)
            channel.is_capturing = getattr(module, "is_current_stream_capturing", bool)
        description = getattr(process_group, "group_desc", "")
        label = f"group {group.name}" if description in ("", "undefined") else description
        dst, src = (other, None) if operation == "send" else (None, other)
        opened = ChannelOpened(
            channel.id,
            channel.word,
            group_id,
            label,
            RankSet.of(ranks),
            dst=dst,
            src=src,
            has_collectives=not is_message,
            on_stream=channel.on_stream,
        )
        self._send(opened)
        group.opened[key] = channel
        return channel

    def without_group(self, kind: str, ranks: Sequence[int]) -> Channel | None:
        """The channel for calls on no group. Each `kind` has one for each set of ranks."""
        members = RankSet.of(ranks)
        group_id = (
            kind if kind in ("init", "store") else f"{self._generation}/{kind}/{digest(members)}"
        )
        if group_id not in self._groupless:
            self._groupless[group_id] = channel = self._new()
            if channel:
                opened = ChannelOpened(
                    channel.id, channel.word, group_id, "", members, has_collectives=kind != "store"
                )
                self._send(opened)
        return self._groupless[group_id]

    def close(self, group: Group) -> None:
        if channels := list(group.opened.values()):
            self._send(ChannelsClosed([channel.id for channel in channels]))
            self._freed += [channel.word for channel in channels]

    def _new(self) -> Channel | None:
        word = self._freed.pop() if self._freed else next(self._unused, None)
        if word is None:
            return None
        self._words[word] = 0
        return Channel(next(self._ids), word)


def _timeout_reader(group: Group, device_type: str) -> Callable[[], int]:
    process_group = group.process_group

    def read() -> int:
        found = process_group()
        native = found and native_group.backend_of(found, torch.device(device_type))
        timeout = tables.timeout_of(native)
        return int(1000 * timeout.total_seconds()) if timeout else 0

    return read
