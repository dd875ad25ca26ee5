"""How far a rank has come in each group, from the flight recorder's entries."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from meshcore._control.identity import RankSet
from meshcore._diagnosis.status import GroupStatus
from meshcore._diagnosis.stragglers import Series
from meshcore._torch.flight_recorder import Entry

RECENT_CALLS = 8
SMALL_TENSOR = 16  # Elements.


@dataclass(frozen=True)
class TorchGroup:
    #: The same on all members.
    id: str
    label: str
    ranks: tuple[int, ...]
    members: RankSet
    timeout: float | None = None
    #: The backends whose calls run on a device's stream.
    on_streams: frozenset[str] = frozenset()

    def in_message(self, operation: str, dsts: Sequence[int], srcs: Sequence[int]) -> GroupStatus:
        """No count of messages is kept, so a peer is behind unless it is in the matching call."""
        call = operation, 0, next(iter(dsts), None), next(iter(srcs), None)
        counts = dict.fromkeys(dsts, 1), dict.fromkeys(srcs, 1)
        return GroupStatus(self.label, self.members, 0, *counts, call=call, timeout=self.timeout)


@dataclass
class Progress:
    groups: dict[str, GroupStatus] = field(default_factory=dict)
    #: The groups of the oldest unfinished calls. The host may have gone on from its own.
    pending_on_host: str | None = None
    pending_on_device: str | None = None
    last_call: tuple[str, int] | None = None


def read_progress(entries: Sequence[Entry], groups: Mapping[str, TorchGroup]) -> Progress:
    """`groups` are by name. On a stream, a call that is queued behind another has not been made."""
    progress, unfinished = Progress(), dict[str, list[Entry]]()
    for key, own in _by_group(entries, groups).items():
        group, collectives = groups[own[0].group_name], [entry for entry in own if entry.number]
        on_stream = own[0].backend in group.on_streams
        if pending := _unfinished_on_stream(own) if on_stream else _unfinished(collectives):
            unfinished[key] = pending
        recent = [entry for entry in collectives if entry.finished][-RECENT_CALLS:] + pending
        progress.groups[key] = GroupStatus(
            group.label,
            group.members,
            collectives[-1].number if collectives else 0,
            recent={
                e.number: (e.operation, _size(e)) for e in recent[: 2 * RECENT_CALLS] if e.number
            },
            timeout=group.timeout,
        )
    for key, pending in sorted(unfinished.items(), key=lambda item: item[1][0].created_ns):
        first, status = pending[0], progress.groups[key]
        group = groups[first.group_name]
        call = (first.operation, first.number, None, None) if first.number else None
        if first.backend not in group.on_streams:
            progress.groups[key] = replace(status, call=call)
            progress.pending_on_host = progress.pending_on_host or key
            continue
        running = progress.pending_on_device is None
        queued = [
            entry.number for entry in pending[running:] if entry.number > running * first.number
        ]
        made = queued[0] - 1 if queued else status.collectives
        progress.groups[key] = replace(status, collectives=made, call=call)
        if running and call:
            progress.pending_on_device = key
        elif running:
            progress.pending_on_device = f"{group.id}/messages"
            progress.groups[progress.pending_on_device] = _messages(pending, group)
    if last := next((e for e in reversed(entries) if e.number and e.group_name in groups), None):
        progress.last_call = _key(last, groups), last.number
    return progress


def read_series(entries: Sequence[Entry], groups: Mapping[str, TorchGroup]) -> list[Series]:
    found: dict[object, Series] = {}
    for key, own in _by_group(entries, groups).items():
        for entry in (entry for entry in own if entry.number):
            new = Series(key, entry.elements <= SMALL_TENSOR, [], [])
            series = found.setdefault((key, entry.operation, entry.elements), new)
            series.numbers.append(entry.number)
            series.microseconds.append(entry.created_ns // 1000)
    return list(found.values())


def _key(entry: Entry, groups: Mapping[str, TorchGroup]) -> str:
    """A group with a backend for each of two device types has two counts."""
    return f"{groups[entry.group_name].id}/{entry.backend}"


def _by_group(entries: Sequence[Entry], groups: Mapping[str, TorchGroup]) -> dict[str, list[Entry]]:
    found: dict[str, list[Entry]] = defaultdict(list)
    for entry in (entry for entry in entries if entry.group_name in groups):
        own = found[_key(entry, groups)]
        if own and own[-1].group_serial != entry.group_serial:
            own.clear()
        own.append(entry)
    return found


def _unfinished(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.finished]


def _unfinished_on_stream(entries: list[Entry]) -> list[Entry]:
    """The parts of a batch are never marked as finished, but the batch's own entry follows them."""
    done = max((index for index, entry in enumerate(entries) if entry.finished), default=-1)
    return entries[done + 1 :]


def _messages(pending: Sequence[Entry], group: TorchGroup) -> GroupStatus:
    peers: dict[str, list[int]] = {"send": [], "recv": []}
    for entry in pending:
        if entry.peer is None or entry.operation not in peers:
            break
        peers[entry.operation].append(group.ranks[entry.peer])
    return group.in_message(pending[0].operation, peers["send"], peers["recv"])


def _size(entry: Entry) -> str:
    return f"{entry.elements:,} x {entry.dtype}" if entry.dtype else ""
