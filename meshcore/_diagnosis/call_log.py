"""The call log: shared memory that a rank writes and its monitor reads, also after a crash.

It has a header, a count of calls for each channel, and a ring of the last records. A channel is a
group's collectives, or its messages to or from one peer. Under torch's check for NaN, a second ring
has the inputs that were checked. Times are `time.monotonic_ns()`.
"""

import mmap
import struct
from typing import NamedTuple

RECORDS, CHANNELS = 2048, 32_768

#: The header's words. The first changes with every record that is written or changed.
PROGRESS, HEARTBEAT = 0, 1
#: Set by the monitor while it wants the rank to wait for it at exit.
ATTENTION = 2
#: Since when a device has waited in a call with no call ending, or 0. The CPU may still run ahead.
STUCK_SINCE = 3
#: The steps that the rank has finished, and a count of those and of graphs' replays.
STEPS, ACTIVITY = 4, 5
#: Until when waits are expected, or 0. It is in the past once the last such block has ended.
EXPECTED_UNTIL = 6
#: How many report lines the rank has received, whether it has an `on_fault`, and how many calls of
#: that are running.
NOTICES, HAS_CALLBACK, CALLBACKS = 7, 8, 9
#: Whether the job can go on without a rank.
IS_ELASTIC = 10
_REASON, COUNTS = 16, 32

#: A record's states. A call is entered before the backend gets it, and issued when that returns.
ENTERED, ISSUED, FINISHED, FAILED = 1, 2, 3, 4
#: The call was issued, and its end will not be recorded.
UNTRACKED = 5
#: The call raised before it was issued, and the next call takes its number.
REJECTED = 6

#: The words of a record that change after it is written.
STATE, AWAITED, ENDED, TIMEOUT, BATCH, STREAM = range(1, 7)
#: For `AWAITED`: only C++ code or a future can wait for it, and those waits are not recorded.
ASSUMED = -1
#: The same, on a backend whose `Work` has so far never reported its completion.
SUPPOSED = -2

WHERE_BYTES, NOTE_BYTES = 176, 176
RECORD_WORDS = 64
FIRST_RECORD = COUNTS + CHANNELS
_RECORDS_END = 8 * (FIRST_RECORD + RECORDS * RECORD_WORDS)

#: Slot 0 has the last CPU tensor that held NaN, and the others a device's inputs. Each has a byte
#: that is set if it held NaN. Those bytes begin a page, since they get pinned.
NAN_SLOTS = 4096
NAN_FLAGS = -(-_RECORDS_END // mmap.PAGESIZE) * mmap.PAGESIZE
_CHECK = struct.Struct(f"=2q{WHERE_BYTES}s")
_FIRST_CHECK = NAN_FLAGS + NAN_SLOTS
SIZE = _FIRST_CHECK + NAN_SLOTS * _CHECK.size

#: A record without its note. Packing it clears the note's first byte.
RECORD = struct.Struct(f"=14q32s16s{WHERE_BYTES}sx")
_WHOLE_RECORD = struct.Struct(f"=14q32s16s{WHERE_BYTES}s{NOTE_BYTES}s")
_NOTE = struct.Struct(f"={NOTE_BYTES}s")
_REASON_TEXT = struct.Struct(f"={8 * (COUNTS - _REASON)}s")
assert _WHOLE_RECORD.size == 8 * RECORD_WORDS


class Record(NamedTuple):
    #: The position among the rank's calls, from 1.
    serial: int
    state: int
    #: When a wait for the call began, or 0.
    awaited: int
    ended: int
    timeout_ms: int
    #: The serial of the first of the calls that end together.
    batch: int
    stream: int
    began: int
    channel: int
    #: The position among the channel's calls, from 1.
    number: int
    elements: int
    #: What must be equal on all members, or 0.
    signature: int
    thread: int
    #: If it was made inside `expected_wait`: when that block's timeout passes.
    expected_until: int
    operation: bytes
    dtype: bytes
    where: bytes
    #: The exception that was being handled, or the key that a wait is for.
    note: bytes


def first_word(serial: int) -> int:
    return FIRST_RECORD + serial % RECORDS * RECORD_WORDS


def write_note(memory: mmap.mmap, serial: int, note: str) -> None:
    offset = 8 * (first_word(serial) + RECORD_WORDS) - NOTE_BYTES
    _NOTE.pack_into(memory, offset, note.encode(errors="backslashreplace"))


def write_reason(memory: mmap.mmap, reason: str) -> None:
    """The reason for an expected wait."""
    _REASON_TEXT.pack_into(memory, 8 * _REASON, reason.encode(errors="backslashreplace"))


def read_reason(memory: mmap.mmap) -> str:
    return text(_REASON_TEXT.unpack_from(memory, 8 * _REASON)[0])


def write_check(memory: mmap.mmap, slot: int, time: int, step: int, where: bytes) -> None:
    _CHECK.pack_into(memory, _FIRST_CHECK + slot * _CHECK.size, time, step, where)


def read_first_nan(memory: mmap.mmap, recovered_at: int) -> tuple[int, str] | None:
    """Its step and line. A script can recover from NaN in a CPU tensor, but not on a device."""
    flags = memory[NAN_FLAGS:_FIRST_CHECK].rstrip(b"\0")
    slots = (slot for slot, flag in enumerate(flags) if flag)
    checks = {slot: _CHECK.unpack_from(memory, _FIRST_CHECK + slot * _CHECK.size) for slot in slots}
    found = [check for slot, check in checks.items() if slot or check[0] > recovered_at]
    if not found:
        return None
    _, step, where = min(found)
    return step, text(where)


def read_records(memory: mmap.mmap) -> list[Record]:
    """Return the records, oldest first."""
    rows = _WHOLE_RECORD.iter_unpack(memory[8 * FIRST_RECORD : _RECORDS_END])
    return sorted((Record._make(row) for row in rows if row[0]), key=lambda record: record.began)


def text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="ignore")
