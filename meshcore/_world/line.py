"""`Line`: a world's connections to its store, with no call that can block the caller for ever."""

import json
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from meshcore._threads import finishes, run_aside
from meshcore._torch import stores
from meshcore._torch.name_lookups import stop_name_lookups
from meshcore._wording import name_error
from meshcore.errors import CommError

T = TypeVar("T")

#: How long a store may take over a call that does not wait for a key.
STORE_PATIENCE = 5.0


def read_lines(raw: bytes) -> list[Any]:
    """Values in the store are JSON. A key that ranks append to holds one value on each line."""
    return [json.loads(line) for line in raw.splitlines() if line.strip()]


def as_line(value: object) -> str:
    return json.dumps(value) + "\n"


class Line:
    """A TCPStore connection serves one call at a time, so waits get a connection of their own.

    `keeper` is the rank whose process holds the server, if that is known. `hosted` says that
    meshcore started the server, which then ends with this world; `outlives_ranks`, that a
    launcher did.
    """

    def __init__(
        self,
        store: Any,
        *,
        keeper: int | None = None,
        hosted: bool = False,
        outlives_ranks: bool = False,
    ) -> None:
        self.keeper = keeper
        self.hosted = hosted
        self.outlives_ranks = outlives_ranks
        self.address = stores.network_address(store)
        if self.address:
            stop_name_lookups()
        self.prefix = "meshcore"
        #: Set once the store is known to be gone.
        self.loss: CommError | None = None
        self._store = store
        self._for_waiting: Any = None

    def ask(self, request: Callable[[Any], T], patience: float = STORE_PATIENCE) -> T:
        """Run store calls that do not wait for keys."""
        if self.loss is None:
            store = stores.prefixed(self.prefix, self._store)
            answer = run_aside("store", lambda: request(store))
            if finishes(answer, max(patience, STORE_PATIENCE)):
                return self.result(answer)
        raise self._lose("it does not answer")

    def start(self, request: Callable[[Any], T]) -> "Future[T]":
        """Start store calls that may wait for keys. Read the outcome with `result`."""
        if self.loss is not None:
            raise self._lose("")
        return run_aside("store", lambda: request(self.for_waiting()))

    def result(self, outcome: "Future[T]") -> T:
        try:
            return outcome.result()
        except (RuntimeError, OSError) as error:
            raise self._lose(name_error(error)) from None

    def for_waiting(self) -> Any:
        """The connection that agreements and backends wait on."""
        if self._for_waiting is None:
            self._for_waiting = stores.second_connection(self._store) or self._store
        return stores.prefixed(self.prefix, self._for_waiting)

    def abandon_wait(self) -> None:
        """Leave the connection to a call that is stuck on it."""
        self._for_waiting = None

    def for_listening(self) -> Any:
        """A further connection, or None if the store cannot make one."""
        return stores.prefixed(self.prefix, stores.second_connection(self._store))

    def hang_up(self) -> None:
        self._lose("this world was closed")
        self._store = self._for_waiting = None

    def _lose(self, how: str) -> CommError:
        if self.loss is None:
            where = " at {}:{}".format(*self.address) if self.address else ""
            holder = "its server" if self.keeper is None else f"rank {self.keeper}, its host,"
            self.loss = CommError(
                f"The store{where} is gone ({how}).\n"
                f"  {holder} has died, is frozen or is cut off.\n"
                "Look for the first error in that process's log.",
                ranks=[] if self.keeper is None else [self.keeper],
            )
        return type(self.loss)(str(self.loss), ranks=self.loss.ranks)
