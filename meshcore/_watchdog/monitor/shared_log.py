"""`SharedLog`: the monitor's view of one rank's call log."""

import mmap
import os
import time

from meshcore._diagnosis import call_log
from meshcore._diagnosis.call_log import Record
from meshcore._diagnosis.stragglers import Series
from meshcore._util.formatting import printable
from meshcore._watchdog.messages import ChannelOpened
from meshcore._watchdog.monitor.progress import read_series


class SharedLog:
    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, call_log.SIZE)
        os.close(descriptor)
        self.words = memoryview(self._memory).cast("q")
        self.channels: dict[int, ChannelOpened] = {}

    @property
    def changed_at(self) -> int:
        """When a call last began or ended or, if the device is stuck, when it got stuck."""
        return self.words[call_log.STUCK_SINCE] or self.words[call_log.PROGRESS]

    @property
    def seconds_since_heartbeat(self) -> float:
        return (time.monotonic_ns() - self.words[call_log.HEARTBEAT]) / 1e9

    def read(self) -> tuple[list[Record], dict[int, ChannelOpened], dict[int, int]]:
        """The records, the channels, and each channel's count of calls."""
        channels = dict(self.channels)
        counts = {channel.id: self.words[channel.word] for channel in channels.values()}
        return call_log.read_records(self._memory), channels, counts

    def expected_wait(self, call_until: int) -> tuple[str | None, float | None]:
        """The reason for the open block, and the seconds since the rank was last in one."""
        if not (until := max(self.words[call_log.EXPECTED_UNTIL], call_until)):
            return None, None
        since = max(time.monotonic_ns() - until, 0) / 1e9
        return None if since else printable(call_log.read_reason(self._memory)), since

    def first_nan(self, recovered_at: int) -> tuple[int, str] | None:
        return call_log.read_first_nan(self._memory, recovered_at)

    def series(self, count: int) -> list[Series]:
        """Only the calls since the last `expected_wait`, in which the rank may well be late."""
        records, channels, _ = self.read()
        records = [r for r in records[-count:] if r.began > self.words[call_log.EXPECTED_UNTIL]]
        return read_series(records, channels, time.time_ns() - time.monotonic_ns())
