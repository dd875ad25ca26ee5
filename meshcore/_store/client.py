"""`StoreClient`: a world's connections to its store. None of its calls can block for ever."""

import contextlib
import copy
import time
from collections.abc import Callable
from concurrent.futures import Future
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

from meshcore._store.codec import decode_lines
from meshcore._store.interface import Store
from meshcore._store.server import StoreServer
from meshcore._store.socket_store import SocketStore
from meshcore._store.torch_store import TorchStore
from meshcore._torch import stores
from meshcore._util.formatting import format_error
from meshcore._util.threads import ThreadPool, wait_for_future
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommError

T = TypeVar("T")

#: All of meshcore's keys have this prefix.
PREFIX = "meshcore"
#: A rank appends itself to this key when it closes its world.
DEPARTED = "departed"
# This counts all waiting ranks together. More polls would slow the store, and so prolong the wait.
_MAX_POLLS_PER_SECOND = 2000


class StoreOwner(Enum):
    """Who started the store's server."""

    #: The user made the store, and its server could be anywhere.
    USER = auto()
    #: `dist.init_process_group` did, in rank 0.
    TORCH = auto()
    #: meshcore did, in rank 0. The server ends with the world.
    WORLD = auto()
    #: The launcher did. The server outlives the ranks.
    LAUNCHER = auto()


def poll_interval(size: int) -> float:
    return size / _MAX_POLLS_PER_SECOND


class StoreClient:
    """Runs store calls on threads, where they cannot hold up a timeout or Ctrl-C.

    A torch connection serves one call at a time, so waits need another. With a `socket_store`,
    that takes the calls and the responder's wait, and `torch_store` takes the other waits. Without
    one, `torch_store` takes the calls, and is cloned for the waits.
    """

    def __init__(
        self,
        torch_store: Any,
        owner: StoreOwner = StoreOwner.USER,
        socket_store: SocketStore | None = None,
    ) -> None:
        self.owner = owner
        self.address = stores.network_address(torch_store)
        self.prefix = PREFIX
        #: Set in the process that runs the server for this world.
        self.server: StoreServer | None = None
        #: The least time between this rank's polls while it waits.
        self.poll_interval = 0.0
        #: Set once the store is gone. A store that is only silent may still answer later.
        self.error: CommError | None = None
        #: Whether it is gone because rank 0 came to its end without a failure.
        self.host_finished = False
        #: Set once a shrink has begun. Waits then raise it, but calls may still be made.
        self.interruption: CommError | None = None
        self.threads = ThreadPool("store")
        self._socket_store = socket_store
        self._torch_store: TorchStore | None = TorchStore(torch_store)
        self._for_waiting = self._torch_store if socket_store else None
        #: The last call that timed out, and when the store's silence began.
        self._unanswered: tuple[Future[Any], float] | None = None
        if socket_store:
            socket_store.connection.socket.settimeout(None)  # Each call has its own deadline.

    @classmethod
    def of_server(cls, server: StoreServer) -> "StoreClient":
        """Rank 0's client. Closing it ends the server."""
        client = cls(server.torch_store, StoreOwner.WORLD)
        client.server = server
        return client

    def __str__(self) -> str:
        return "The store at {}:{}".format(*self.address) if self.address else "The store"

    @property
    def is_in_rank_zero(self) -> bool:
        return self.owner in (StoreOwner.TORCH, StoreOwner.WORLD)

    def call(self, request: Callable[[Store], T], timeout: float = 0) -> T:
        """Run store calls that wait for no key.

        The timeout counts from the first call that the store left unanswered.
        """
        store = self._for_calls()
        since = time.monotonic()
        if (earlier := self._unanswered) and not earlier[0].done():
            since = earlier[1]

        def is_too_slow_for_shrink() -> bool:
            waited = time.monotonic() - since
            return self.interruption is not None and waited > TIMEOUTS.store_call_in_shrink

        answer = self.threads.submit(lambda: request(store))
        remaining = since + max(timeout, TIMEOUTS.store_call) - time.monotonic()
        if not wait_for_future(answer, remaining, is_too_slow_for_shrink):
            self._unanswered = answer, since
            self.check_interrupted()
            raise self._gone("it does not answer")
        return self.result(answer)

    def call_in_background(self, request: Callable[[Store], object]) -> None:
        """For calls that only tidy up. Nothing waits for them, and their errors are ignored."""
        with contextlib.suppress(CommError):
            self.threads.submit(partial(request, self._for_calls()))

    def publish(self, key: str, value: str) -> None:
        """Set a key outside the world's prefix, and outside any of torch's or the user's."""
        root = self._socket_store or TorchStore(stores.unprefixed(self._connected().native))
        self.call(lambda _: root.with_prefix(PREFIX).set(key, value))

    def start(self, request: Callable[[Store], T]) -> Future[T]:
        """Start store calls that may wait for keys. Read the outcome with `result`."""
        self._check_connected()
        return self.threads.submit(lambda: request(self.for_waiting()))

    def result(self, outcome: Future[T]) -> T:
        error = outcome.exception()
        if isinstance(error, RuntimeError | OSError):
            self.error = self.error or self._gone(format_error(error))
            self._check_connected()
        return outcome.result()

    def check_interrupted(self) -> None:
        if self.interruption is not None:
            raise copy.copy(self.interruption)

    def departed(self, timeout: float = 0) -> set[int]:
        """The ranks that have closed their world."""
        raw = self.call(lambda store: store.get_if_set(DEPARTED), timeout)
        return set(decode_lines(raw, int))

    def for_waiting(self) -> TorchStore:
        """The connection that agreements and backends wait on."""
        store = self._for_waiting
        if store is None:
            store = self._for_waiting = self._connected().clone() or self._connected()
        return store.with_prefix(self.prefix)

    def abandon_wait(self) -> None:
        """Leave that connection to the call that is stuck on it. The next wait opens another."""
        self._for_waiting = None

    def for_listening(self) -> Store | None:
        """The responder's connection, or None if the store cannot open one."""
        store = self._socket_store or self._connected().clone()
        return store.with_prefix(self.prefix) if store else None

    def close(self) -> None:
        self.error = self.error or self._gone("this world was closed")
        if self._socket_store:
            self._socket_store.close()
        self.threads.close()
        self._torch_store = self._for_waiting = self._unanswered = None
        if self.server:
            self.server.close()

    def _for_calls(self) -> Store:
        self._check_connected()
        return (self._socket_store or self._connected()).with_prefix(self.prefix)

    def _connected(self) -> TorchStore:
        store = self._torch_store
        self._check_connected()
        assert store
        return store

    def _check_connected(self) -> None:
        if self.error is not None:
            raise copy.copy(self.error)

    def _gone(self, how: str) -> CommError:
        host = "rank 0, its host," if self.is_in_rank_zero else "its server"
        return CommError(
            f"{self} is gone ({how}).\n  {host} has died, is frozen or is cut off.\n"
            "Look for the first error in that process's log.",
            ranks=[0] if self.is_in_rank_zero else [],
        )
