"""One host's part of the evidence, from its ranks' call logs and stacks."""

import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from meshcore._diagnosis import call_log
from meshcore._diagnosis.call_log import Record, text
from meshcore._store.identity import RankSet
from meshcore._util.formatting import printable
from meshcore._watchdog import evidence_file
from meshcore._watchdog.evidence_file import Call, CallState, Channel, EvidenceFile, RankCalls
from meshcore._watchdog.messages import ChannelOpened, Thread
from meshcore._watchdog.monitor.progress import describe_size
from meshcore._watchdog.monitor.rank import Rank

#: The whole job's evidence holds about this many calls, within these bounds for each rank.
_CALLS, _FEWEST_CALLS, _MOST_CALLS = 2**18, 16, 256
_STATES: dict[int, CallState] = {
    call_log.ENTERED: "unfinished",
    call_log.ISSUED: "unfinished",
    call_log.FINISHED: "finished",
    call_log.FAILED: "failed",
    call_log.UNTRACKED: "issued",
}


def of_ranks(ranks: Sequence[Rank], native: Collection[int], seconds: float) -> EvidenceFile:
    """`native` has the ranks whose native stacks are read, which may take `seconds`."""
    now, watched = time.time_ns() // 1000, [rank for rank in ranks if rank.is_watched]
    # All logs are read before any rank is paused, so that they show the same moment.
    parts = {rank: _calls_of(rank, now) for rank in watched}

    def add_stacks(rank: Rank) -> None:
        number, threads = rank.process.rank, rank.threads()
        native_threads = rank.native_threads(seconds) if number in native else ()
        parts[rank].stacks.extend(_stack(number, thread, False) for thread in threads)
        parts[rank].stacks.extend(_stack(number, thread, True) for thread in native_threads)

    with ThreadPoolExecutor(len(watched) or 1) as pool:
        list(pool.map(add_stacks, watched))
    return evidence_file.merge(parts.values())


def _stack(rank: int, thread: Thread, is_native: bool) -> evidence_file.Stack:
    frames = tuple((printable(file), line, printable(name)) for file, line, name in thread.frames)
    return evidence_file.Stack([rank], printable(thread.name), thread.is_main, is_native, frames)


def _calls_of(rank: Rank, now: int) -> EvidenceFile:
    process, size = rank.process, rank.hello.size
    records, opened, counts = rank.log.read()
    named = {number: _name(channel, process.rank) for number, channel in opened.items()}
    records = [r for r in records if r.channel in opened and r.state in _STATES]
    count = min(max(_CALLS // size, _FEWEST_CALLS), _MOST_CALLS)
    to_wall_clock = time.time_ns() - time.monotonic_ns()
    calls = [
        _call(record, named[record.channel][0], opened[record.channel], to_wall_clock)
        for record in _select(records, count)
    ]
    made = {named[number][0]: total for number, total in counts.items()}
    steps = rank.log.words[call_log.STEPS]
    own = RankCalls(process.rank, printable(process.host), process.pid, steps, made, calls)
    return EvidenceFile(evidence_file.FORMAT, now, size, dict(named.values()), [own], [])


def _select(records: list[Record], count: int) -> list[Record]:
    """The last calls, and those around the first unfinished one: the host may be far ahead."""
    is_open = (_STATES[record.state] == "unfinished" for record in records)
    stuck = next((index for index, found in enumerate(is_open) if found), len(records))
    if stuck >= len(records) - count // 2:
        return records[-count:]
    end = stuck + count // 4
    return records[max(end - 3 * count // 4, 0) : end] + records[-(count // 4) :]


def _name(channel: ChannelOpened, rank: int) -> tuple[str, Channel]:
    """A name that the channel's members share. Sends and their receives make one channel."""
    name = printable(channel.group_id)
    if channel.has_collectives:
        return name, Channel(channel.label or "start-up", _spans(channel.members))
    if channel.dst is None and channel.src is None:
        label = f"{channel.label}, from any rank" if channel.label else "the store"
        return f"{name}/{rank}", Channel(label, _spans(RankSet((rank,))))
    src, dst = (rank if end is None else end for end in (channel.src, channel.dst))
    label = f"{channel.label}, from rank {src} to rank {dst}"
    return f"{name}/{src}>{dst}", Channel(label, _spans(RankSet.of({src, dst})))


def _spans(ranks: RankSet) -> list[tuple[int, int, int]]:
    return [(rank, rank + 1, 1) for rank in ranks.listed] or [ranks.spaced]


def _call(record: Record, name: str, channel: ChannelOpened, to_wall_clock: int) -> Call:
    operation = text(record.operation)
    return Call(
        name,
        record.number,
        operation,
        describe_size(record),
        f"{operation}/{record.signature}" if channel.has_collectives else "",
        text(record.where),
        _STATES[record.state],
        (record.began + to_wall_clock) // 1000,
        record.ended and (record.ended + to_wall_clock) // 1000,
    )
