"""Reads from a rank's call log how far it has come in each group, and what it waits in."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from meshcore._diagnosis.call_log import (
    ENTERED,
    FAILED,
    FINISHED,
    ISSUED,
    REJECTED,
    SUPPOSED,
    Record,
    text,
)
from meshcore._diagnosis.status import Call, Collective, GroupStatus, Health
from meshcore._diagnosis.stragglers import Series
from meshcore._watchdog.messages import ChannelOpened

#: By id.
Channels = Mapping[int, ChannelOpened]

_RECENT_BEFORE, _RECENT_AFTER = 8, 2
_SMALL_TENSOR = 16  # Elements.
# A backend's timer may start a little before the record's time.
_NEAR_TIMEOUT = 0.9
#: A call with no known timeout that fails after this many milliseconds has timed out.
_SHORTEST_TIMEOUT = 1000


@dataclass(frozen=True)
class Progress:
    groups: dict[str, GroupStatus] = field(default_factory=dict)
    #: The id of the group in which the rank waits or has failed, and the line of that call.
    waits_in: str | None = None
    where: str | None = None
    last_call: tuple[str, int] | None = None
    #: When a call last failed.
    failed_at: int | None = None
    #: When the last call that succeeded began, and when one last ended.
    succeeded: tuple[int, int] = 0, 0
    #: A device's wait for a call from an `expected_wait` outlasts that block, up to this time.
    expected_until: int = 0
    #: Whether the call in `waits_in` runs on a device's stream.
    is_on_stream: bool = False


def read_progress(
    records: Sequence[Record],
    channels: Channels,
    counts: Mapping[int, int],
    *,
    gone_at: int | None = None,
    with_failure: bool = True,
) -> Progress:
    """`counts` has each channel's number of calls. `gone_at` is when the process ended."""
    records = [record for record in records if record.channel in channels]
    failures = [record for record in records if _has_failed(record, channels)]
    succeeded = _last_success(records, failures)
    unrecovered = (record for record in failures if record.ended > succeeded[0])
    failure = next(unrecovered, None) if with_failure else None
    if failure and gone_at is None and _is_harmless(failure, channels):
        failure = None
    records = [r for r in records if r.state != REJECTED or r is failure]
    unfinished = [record for record in records if record.state in (ENTERED, ISSUED)]
    queued, wait = _find_wait(unfinished, channels)
    current = failure or wait
    if failure:
        queued = [record for record in records if record.began > failure.began]
        queued = [record for record in queued if record.batch != failure.batch]
        counts = {**counts, failure.channel: max(counts[failure.channel], failure.number)}
    groups = _count(channels, counts, queued)
    for record in reversed(unfinished):
        if (channel := channels[record.channel]).on_stream and channel.has_collectives:
            groups[channel.group_id] = replace(groups[channel.group_id], on_device=record.number)
    collectives = [r for r in records if _is_comparable(r, channels)]
    if failure:
        collectives = [record for record in collectives if record.began <= failure.began]
    last_call = _add_recent_calls(groups, collectives, current, channels)
    failed_at = max((r.ended for r in failures if r.state != REJECTED), default=None)
    progress = Progress(groups, last_call=last_call, failed_at=failed_at, succeeded=succeeded)
    if current is None:
        return progress
    group_id = channels[current.channel].group_id
    groups[group_id] = _with_current_call(groups[group_id], current, records, channels, gone_at)
    on_stream = channels[current.channel].on_stream
    until = current.expected_until if on_stream else 0
    where = text(current.where) or None
    return replace(
        progress, waits_in=group_id, where=where, expected_until=until, is_on_stream=on_stream
    )


def last_thread(records: Sequence[Record], channels: Channels) -> int:
    """The thread that made the rank's last call, or 0."""
    return next((record.thread for record in reversed(records) if record.channel in channels), 0)


def read_series(records: Sequence[Record], channels: Channels, to_wall_clock: int) -> list[Series]:
    """When the rank made each recurring collective, for finding stragglers."""
    found: dict[object, Series] = {}
    for record in records:
        channel = channels.get(record.channel)
        if channel and channel.has_collectives and channel.label:
            new = Series(channel.group_id, record.elements <= _SMALL_TENSOR, [], [])
            series = found.setdefault((channel.group_id, record.operation, record.elements), new)
            series.numbers.append(record.number)
            series.microseconds.append((record.began + to_wall_clock) // 1000)
    return list(found.values())


def _is_harmless(failure: Record, channels: Channels) -> bool:
    """Scripts poll the store with short timeouts, and catch errors of calls that never began."""
    return failure.state == REJECTED or channels[failure.channel].group_id == "store"


def _add_recent_calls(
    groups: dict[str, GroupStatus],
    collectives: list[Record],
    current: Record | None,
    channels: Channels,
) -> tuple[str, int] | None:
    """Fill in each group's `recent`. Returns the group id and number of the last collective."""
    for record in _recent(collectives, current):
        groups[channels[record.channel].group_id].recent[record.number] = _collective(record)
    last = next((r for r in reversed(collectives) if channels[r.channel].label), None)
    if last is None:
        return None
    group_id = channels[last.channel].group_id
    groups[group_id].recent[last.number] = _collective(last)
    return group_id, last.number


def _with_current_call(
    group: GroupStatus,
    current: Record,
    records: Sequence[Record],
    channels: Channels,
    gone_at: int | None,
) -> GroupStatus:
    batch = [r for r in records if r.batch == current.batch and r is not current]
    messages = [_call(r, channels) for r in batch if not channels[r.channel].has_collectives]
    return replace(
        group,
        call=_call(current, channels),
        batch=tuple(messages),
        health=_health(current, channels, gone_at),
        timeout=current.timeout_ms / 1000 or None,
        may_have_ended=current.awaited == SUPPOSED,
    )


def _find_wait(unfinished: list[Record], channels: Channels) -> tuple[list[Record], Record | None]:
    """The calls that a device has yet to begin, and the call that the rank waits in.

    On a device, a call is queued behind an earlier one of its communicator, and behind one that its
    stream was already waiting for.
    """
    queued: list[Record] = []
    waits: list[tuple[bool, int, Record]] = []
    heads: dict[object, Record] = {}
    blockers: dict[int, Record] = {}
    for record in unfinished:
        channel, head = channels[record.channel], record
        if channel.on_stream and record.state == ISSUED:
            peer = channel.src if channel.dst is None else channel.dst
            head = heads.setdefault((channel.group_id, peer), record)
            blocker = blockers.get(record.stream)
            blocked = blocker and blocker.batch != record.batch and blocker.awaited <= record.began
            if head.batch != record.batch or blocked:
                queued.append(record)
            if record.awaited > 0 and (blocker is None or record.awaited < blocker.awaited):
                blockers[record.stream] = record
        if record.state == ENTERED or record.awaited:
            since = record.awaited if record.awaited > 0 else record.began
            # Calls on no group can nest. The innermost one is the most informative.
            waits.append((not channel.label, since if channel.label else -since, head))
    return queued, min(waits)[2] if waits else None


def _lasted_ms(record: Record, channels: Channels, end: int) -> float:
    """On the CPU, the timeout of a send or a receive runs from the wait, not from the call."""
    channel = channels[record.channel]
    from_wait = record.awaited > 0 and not (channel.has_collectives or channel.on_stream)
    return (end - (record.awaited if from_wait else record.began)) / 1e6


def _has_failed(record: Record, channels: Channels) -> bool:
    """On a device, a call that ends at its timeout was aborted, although it looks finished."""
    if record.state == FINISHED and record.timeout_ms and channels[record.channel].on_stream:
        return _lasted_ms(record, channels, record.ended) >= record.timeout_ms
    return record.state in (FAILED, REJECTED)


def _last_success(records: Sequence[Record], failures: list[Record]) -> tuple[int, int]:
    """When a call that succeeded last began, and when one last ended."""
    failed = {record.serial for record in failures}
    good = [r for r in records if r.state == FINISHED and r.serial not in failed]
    return max((r.began for r in good), default=0), max((r.ended for r in good), default=0)


def _health(record: Record, channels: Channels, gone_at: int | None) -> Health:
    failed = _has_failed(record, channels)
    end = record.ended if failed else gone_at
    if end is None or not (failed or record.timeout_ms):
        return Health.HEALTHY
    timeout_ms = record.timeout_ms or _SHORTEST_TIMEOUT
    if _lasted_ms(record, channels, end) >= _NEAR_TIMEOUT * timeout_ms:
        return Health.TIMED_OUT
    return Health.BROKEN if failed else Health.HEALTHY


def _count(
    channels: Channels, counts: Mapping[int, int], queued: list[Record]
) -> dict[str, GroupStatus]:
    """Each group's counts of calls. Calls that are still queued on a device do not count."""
    made = dict(counts)
    for record in queued:
        made[record.channel] = min(made[record.channel], record.number - 1)
    by_group = defaultdict(list)
    for channel in channels.values():
        by_group[channel.group_id].append(channel)
    return {
        group_id: GroupStatus(
            own[0].label,
            own[0].members,
            sum(made[channel.id] for channel in own if channel.has_collectives),
            {channel.dst: made[channel.id] for channel in own if channel.dst is not None},
            {channel.src: made[channel.id] for channel in own if channel.src is not None},
            from_any=sum(
                made[c.id] for c in own if not c.has_collectives and c.dst is c.src is None
            ),
        )
        for group_id, own in by_group.items()
    }


def _is_comparable(record: Record, channels: Channels) -> bool:
    """Calls on no group are compared only while they run: the job may survive a failed one."""
    channel = channels[record.channel]
    return channel.has_collectives and bool(channel.label or record.state == ENTERED)


def _recent(collectives: list[Record], current: Record | None) -> list[Record]:
    """The collectives around the current call. On a device, that may be far behind the last."""
    if current is None:
        return collectives[-_RECENT_BEFORE:]
    before = [record for record in collectives if record.began <= current.began]
    after = collectives[len(before) :]
    return before[-_RECENT_BEFORE:] + after[:_RECENT_AFTER]


def describe_size(record: Record) -> str:
    return f"{record.elements:,} x {text(record.dtype)}" if text(record.dtype) else ""


def _collective(record: Record) -> Collective:
    where, handling = text(record.where) or None, text(record.note) or None
    return Collective(
        text(record.operation), describe_size(record), record.signature, where, handling
    )


def _call(record: Record, channels: Channels) -> Call:
    channel, operation = channels[record.channel], text(record.operation)
    if channel.group_id == "store":
        operation += f" for {text(record.note)}"
    return operation, record.number if channel.has_collectives else 0, channel.dst, channel.src
