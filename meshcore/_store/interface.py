"""`Store`: the calls that meshcore makes on a key-value store."""

from collections.abc import Mapping, Sequence
from typing import Protocol

#: `compare_set` with this as the expected value reads a key in one round trip.
NEVER_STORED = b"never the value"

Value = str | bytes


class Store(Protocol):
    """`TorchStore` and `SocketStore` implement it.

    A broken connection raises `OSError` or `RuntimeError`. The server does not acknowledge a
    write, but it serves one connection's calls in order.
    """

    def with_prefix(self, prefix: str) -> "Store":
        """The keys under `prefix`, on the same connection."""

    def set(self, key: str, value: Value) -> None: ...

    def set_many(self, values: Mapping[str, Value]) -> None: ...

    def append(self, key: str, value: Value) -> None: ...

    def add(self, key: str, amount: int) -> int: ...

    def compare_set(self, key: str, expected: Value, value: Value) -> bytes:
        """Return the value that the key has afterwards. An empty `expected` means "not set"."""

    def delete(self, keys: Sequence[str]) -> None: ...

    def contains(self, key: str) -> bool: ...

    def get_many(self, keys: Sequence[str]) -> list[bytes]:
        """A missing key gives an empty value. Do not use it on keys that may be deleted."""

    def wait(self, key: str, seconds: float) -> bool:
        """Return whether the key was set in time."""

    def listen(self, key: str) -> None:
        """Wait with no timeout. To let another thread make a call, this may set the key itself."""

    def set_once(self, key: str, value: Value) -> bytes:
        """Set a key unless it is set already. Returns the value that it has afterwards."""
        stored = self.compare_set(key, "", value)
        self.append(key, "")  # Without libuv, TCPStore wakes no waiter for a `compare_set`.
        return stored

    def get(self, key: str) -> bytes:
        """Read a key that is known to be set. On a missing key, it would wake those who wait."""
        value = self.compare_set(key, NEVER_STORED, "")
        return b"" if value == NEVER_STORED else value

    def get_if_set(self, key: str) -> bytes:
        """A missing key gives an empty value."""
        return self.get(key) if self.contains(key) else b""

    def wait_and_get(self, key: str, seconds: float) -> bytes:
        if not self.wait(key, seconds):
            raise TimeoutError(f"the key {key!r} was not set within {seconds:g} s")
        return self.get(key)
