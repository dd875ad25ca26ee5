"""`Connection`: a monitor's connection to the job's store, which is reopened when it breaks."""

import contextlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future

from meshcore._diagnosis.status import Status
from meshcore._store.identity import Process
from meshcore._store.liveness import Liveness
from meshcore._util.threads import ThreadPool
from meshcore._watchdog.bus import Bus
from meshcore._watchdog.messages import StoreAddress
from meshcore._watchdog.monitor.host import Host
from meshcore._watchdog.timeouts import TIMEOUTS


class Connection:
    """Connecting runs on a thread, because a DNS lookup can block for a long time."""

    def __init__(self, host: Host) -> None:
        self.bus: Bus | None = None
        #: Marks this monitor's own messages.
        self.sender_id = os.urandom(8).hex()
        #: When the connection went down, and the last error.
        self.down_since = time.monotonic()
        self.error: BaseException | None = None
        #: Whether the store was ever reached.
        self.was_up = False
        #: Equal on all hosts that have reached the store.
        self.token: str | None = None
        self._registered: set[Process] = set()
        self._host = host
        self._address: StoreAddress | None = None
        self._attempt: Future[Bus] | None = None
        self._next_attempt = 0.0
        self._threads = ThreadPool("connect")

    @property
    def is_pending(self) -> bool:
        """Whether the first attempt to connect is still running."""
        return self._host.store is not None and self.bus is None and self.error is None

    def maintain(self) -> None:
        """Start or finish an attempt to connect, if one is needed. This does not block."""
        address, now = self._host.store, time.monotonic()
        if address != self._address:
            self.drop(None)
            self._address, self._attempt, self._next_attempt = address, None, 0
        if self._attempt and self._attempt.done():
            attempt, self._attempt = self._attempt, None
            self.error = attempt.exception()
            if self.error is None:
                self.bus, self.was_up, self._registered = attempt.result(), True, set()
            pause = TIMEOUTS.shortest_reconnect + (now - self.down_since) / 4
            self._next_attempt = now + min(pause, TIMEOUTS.longest_reconnect)
        if address and not (self.bus or self._attempt) and now >= self._next_attempt:
            self._attempt = self._threads.submit(lambda: self._connect(address))
            self._attempt.add_done_callback(lambda _: self._host.wake())
        if self.bus and not self._host.is_whole_job:
            self._register_ranks(self.bus)

    def drop(self, error: OSError | None) -> None:
        if self.bus:
            self.bus.close()
            self.down_since = time.monotonic()
        self.bus, self.error = None, error

    @contextlib.contextmanager
    def dropped_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.drop(error)

    def _register_ranks(self, bus: Bus) -> None:
        if new := [rank for rank in self._host.all() if rank.process not in self._registered]:
            bus.register_ranks(
                Status(rank.process, silence=Liveness.NO_ANSWER, node=rank.hello.identity.node)
                for rank in new
            )
            self._registered.update(rank.process for rank in new)

    def _connect(self, address: StoreAddress) -> Bus:
        bus = Bus(address.host, address.port, address.scope)
        try:
            bus.subscribe()
            self.token = bus.job_token()
            bus.withdraw_final_statuses(
                rank.process.rank for rank in self._host.all() if rank.is_active
            )
            bus.announce_job(self._host.hello.size, address, has_rank_zero=0 in self._host.ranks)
        except BaseException:
            bus.close()
            raise
        return bus
