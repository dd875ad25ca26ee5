"""`StoreClient`: a rank's connections to a store, with no call that can block it for ever."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from meshcore._control.codec import decode_lines
from meshcore._control.shared_socket import SharedSocket, SocketStore
from meshcore._torch import stores
from meshcore._torch.name_lookups import stop_name_lookups
from meshcore._util.threads import ThreadPool, finishes
from meshcore._util.wording import name_error
from meshcore.errors import CommError

T = TypeVar("T")

#: The least time that a store gets to answer, even when the caller's own has run out.
STORE_PATIENCE = 5.0
_PATIENCE_IN_A_SHRINK = 0.5
#: The ranks that have closed their world append themselves to this key.
DEPARTED = "departed"
#: All keys lie under this.
PREFIX = "meshcore"
# A TCPStore takes time quadratic in the number of keys in one request.
_KEYS_IN_A_BATCH = 50
# From all waiting ranks together. More would slow the one they ask, and so lengthen the very wait.
_MOST_POLLS_A_SECOND = 2000


def poll_interval(size: int) -> float:
    return size / _MOST_POLLS_A_SECOND


def read(store: Any, key: str) -> bytes:
    """The value of a key that exists, in one round trip. `get` waits first, and so takes two."""
    return bytes(store.compare_set(key, "never the value", ""))


def peek(store: Any, key: str) -> bytes:
    """A key's value, or nothing. `read` of a missing key would wake those who wait for it."""
    return read(store, key) if store.check([key]) else b""


def set_many(store: Any, values: Mapping[str, str]) -> None:
    keys = list(values)
    for start in range(0, len(keys), _KEYS_IN_A_BATCH):
        batch = keys[start : start + _KEYS_IN_A_BATCH]
        store.multi_set(batch, [values[key] for key in batch])


def peek_many(store: Any, keys: Sequence[str]) -> list[bytes]:
    values: list[bytes] = []
    for start in range(0, len(keys), _KEYS_IN_A_BATCH):
        batch = keys[start : start + _KEYS_IN_A_BATCH]
        values += store.multi_get(batch) if store.check(batch) else (peek(store, k) for k in batch)
    return values


class StoreClient:
    """A TCPStore connection serves one call at a time, so waits get a connection of their own.

    `host_rank` is the rank whose process holds the server, if that is known. `hosted` says that
    meshcore started the server, which then ends with this world; `outlives_ranks`, that a
    launcher did. `shared` is a connection to `store` that takes the calls and the responder's
    wait. It comes only with a `store` that is meshcore's own, and which then takes the other waits.
    """

    def __init__(
        self,
        store: Any,
        shared: SharedSocket | None = None,
        *,
        host_rank: int | None = None,
        hosted: bool = False,
        outlives_ranks: bool = False,
    ) -> None:
        self.host_rank = host_rank
        self.hosted = hosted
        self.outlives_ranks = outlives_ranks
        self.address = stores.network_address(store)
        if self.address:
            stop_name_lookups()
        self.prefix = PREFIX
        #: The least time between this rank's looks at the store while it waits.
        self.poll_interval = 0.0
        #: Set once the connection has broken. Silence is no loss: the store may answer again.
        self.loss: CommError | None = None
        #: Set once a shrink has begun. Waits then end with it, but the store may still be used.
        self.interruption: CommError | None = None
        #: For whatever waits on the store.
        self.threads = ThreadPool("store")
        self._store, self._shared = store, shared
        self._for_waiting: Any = store if shared else None
        self._unanswered: tuple[Future[Any], float] | None = None

    def __str__(self) -> str:
        return "The store at {}:{}".format(*self.address) if self.address else "The store"

    def call(self, request: Callable[[Any], T], patience: float = 0) -> T:
        """Run store calls that wait for no key. A silence counts from its first unanswered call."""
        self._require_connection()
        store, earlier = (
            self._on_socket() or stores.prefixed(self.prefix, self._store),
            self._unanswered,
        )
        since = earlier[1] if earlier and not earlier[0].done() else time.monotonic()
        answer = self.threads.submit(lambda: request(store))
        left = since + max(patience, STORE_PATIENCE) - time.monotonic()
        if not finishes(answer, left, lambda: self._has_lost_patience(since)):
            self._unanswered = answer, since
            self.require_uninterrupted()
            raise self._gone("it does not answer")
        return self.result(answer)

    def start(self, request: Callable[[Any], T]) -> Future[T]:
        """Start store calls that may wait for keys. Read the outcome with `result`."""
        self._require_connection()
        return self.threads.submit(lambda: request(self.for_waiting()))

    def result(self, outcome: Future[T]) -> T:
        if isinstance(error := outcome.exception(), RuntimeError | OSError):
            self.loss = self.loss or self._gone(name_error(error))
            self._require_connection()
        return outcome.result()

    def require_uninterrupted(self) -> None:
        if self.interruption is not None:
            raise copy.copy(self.interruption)

    def departed(self, patience: float = 0) -> set[int]:
        return set(decode_lines(self.call(lambda store: peek(store, DEPARTED), patience), int))

    def for_waiting(self) -> Any:
        """The connection that agreements and backends wait on."""
        if self._for_waiting is None:
            self._for_waiting = stores.second_connection(self._store) or self._store
        return stores.prefixed(self.prefix, self._for_waiting)

    def abandon_wait(self) -> None:
        """Leave that connection to a call that is stuck on it."""
        self._for_waiting = None

    def for_listening(self) -> Any:
        """The responder's connection, or None if there can be none. Its waits may end early."""
        return self._on_socket() or stores.prefixed(
            self.prefix, stores.second_connection(self._store)
        )

    def close(self) -> None:
        self.loss = self.loss or self._gone("this world was closed")
        if self._shared:
            self._shared.close()
        self.threads.close()
        self._store = self._for_waiting = self._unanswered = None

    def _has_lost_patience(self, since: float) -> bool:
        return bool(self.interruption) and time.monotonic() - since > _PATIENCE_IN_A_SHRINK

    def _on_socket(self) -> SocketStore | None:
        return SocketStore(self.prefix, self._shared) if self._shared else None

    def _require_connection(self) -> None:
        if self.loss is not None:
            raise copy.copy(self.loss)

    def _gone(self, how: str) -> CommError:
        holder = "its server" if self.host_rank is None else f"rank {self.host_rank}, its host,"
        return CommError(
            f"{self} is gone ({how}).\n  {holder} has died, is frozen or is cut off.\n"
            "Look for the first error in that process's log.",
            ranks=[] if self.host_rank is None else [self.host_rank],
        )
