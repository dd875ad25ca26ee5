"""`Abort`: the time between an abort's announcement and the ranks' exit.

No rank exits until `on_fault` has returned on all of them, because a launcher kills the whole job
once one rank has exited.
"""

import time

from meshcore._diagnosis import call_log
from meshcore._watchdog.bus import Announcement, Known, Outcome
from meshcore._watchdog.monitor.connection import Connection
from meshcore._watchdog.monitor.host import Host


class Abort:
    def __init__(self, host: Host, connection: Connection, announcement: Announcement) -> None:
        self._host, self._connection, self._announcement = host, connection, announcement
        self._deadline = time.monotonic() + host.settings.abort_grace
        self._is_counted = False

    def is_due(self, now: float) -> bool:
        """Whether this host's ranks must exit now. The last host to be ready tells the others."""
        host, connection, bus = self._host, self._connection, self._connection.bus
        if now >= self._deadline:
            return True
        if any(rank.is_in_callback for rank in host.all()):
            return False
        if host.is_whole_job or (bus is None and host.hello.one_host):
            return True
        if bus is None:  # If ranks here have a callback, those elsewhere may still be in theirs.
            return not any(rank.log.words[call_log.HAS_CALLBACK] for rank in host.all())
        if self._is_counted:
            return False
        self._is_counted = True
        awaited = set(self._announcement.answering)
        if bus.count_saved(self._announcement, len(awaited & host.ranks.keys())) < len(awaited):
            return False
        with connection.dropped_on_error():
            bus.post(Outcome(connection.sender_id, Known(), abort=True))
        return True
