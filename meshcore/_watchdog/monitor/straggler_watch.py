"""`StragglerWatch`: the judge's regular search for stragglers, for the report and the metrics."""

import time
from collections import Counter

from meshcore._diagnosis.stragglers import MAX_ARRIVALS, ClockOffset, Straggler, find_stragglers
from meshcore._watchdog.bus import Timing
from meshcore._watchdog.monitor.connection import Connection
from meshcore._watchdog.monitor.host import Host
from meshcore._watchdog.timeouts import TIMEOUTS

#: A straggler is reported once this many searches in a row have found it.
_PERSISTENT = 3
#: The most of a core that the searches may take.
_SHARE_OF_CORE = 0.005
#: So many stragglers at once are one finding, which the worst of them stand for.
_MAX_REPORTED = 8


class StragglerWatch:
    def __init__(self, host: Host, connection: Connection) -> None:
        self._host, self._connection = host, connection
        #: What the last search found.
        self.found: list[Straggler] = []
        self._in_a_row: Counter[int] = Counter()
        self._reported: set[int] = set()
        self._searched_at, self._cost = time.monotonic(), 0.0

    def search_if_due(self, now: float) -> list[Straggler]:
        """Returns the stragglers that are to be reported now."""
        host, settings = self._host, self._host.settings
        usual = min(settings.warn_after, TIMEOUTS.straggler_interval)
        if now < self._searched_at + max(usual, self._cost / _SHARE_OF_CORE):
            return []
        has_moved = all(rank.log.changed_at > self._searched_at * 1e9 for rank in host.all())
        can_ask = host.is_whole_job or self._connection.bus
        if not (has_moved and can_ask and (settings.report or settings.metrics)):
            return []
        began, self._searched_at = time.thread_time(), now
        self.found = self._search()
        self._cost = time.thread_time() - began
        self._in_a_row = Counter({s.rank: self._in_a_row[s.rank] + 1 for s in self.found})
        worst = self.found[:_MAX_REPORTED]
        persistent = [late for late in worst if self._in_a_row[late.rank] >= _PERSISTENT]
        new = [late for late in persistent if late.rank not in self._reported]
        self._reported.update(late.rank for late in new)
        return new

    def _search(self) -> list[Straggler]:
        host, bus = self._host, self._connection.bus
        count = max(MAX_ARRIVALS // host.hello.size, 1)
        if host.is_whole_job or bus is None:
            return find_stragglers(host.arrivals(count, None))
        number = bus.post(Timing(self._connection.sender_id, count))
        assert number is not None
        others = host.hello.size - len(host.ranks)
        # This host shows its clock to the others, and so is exact by that clock.
        arrivals = host.arrivals(count, ClockOffset(0, 0))
        for answer in bus.gather(number, others, TIMEOUTS.answers, bus.show_clock):
            arrivals += answer.arrivals
        return find_stragglers(arrivals)
