"""`TorchStore`: any `torch.distributed.Store` as a `Store`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from meshcore._store.interface import Store, Value
from meshcore._torch import stores
from meshcore._util.settings import LONGEST_TIMEOUT

# A TCPStore's time is quadratic in the number of keys in one request.
_BATCH_SIZE = 50


@dataclass(frozen=True)
class TorchStore(Store):
    #: The object of torch's, which is what backends are given.
    native: Any

    def with_prefix(self, prefix: str) -> "TorchStore":
        return TorchStore(stores.prefixed(prefix, self.native))

    def clone(self) -> "TorchStore | None":
        """Open another connection. Returns None if this kind of store cannot."""
        native = stores.second_connection(self.native)
        return None if native is None else TorchStore(native)

    def set(self, key: str, value: Value) -> None:
        self.native.set(key, value)

    def set_many(self, values: Mapping[str, Value]) -> None:
        for batch in _batches(list(values)):
            self.native.multi_set(batch, [values[key] for key in batch])

    def append(self, key: str, value: Value) -> None:
        self.native.append(key, value)

    def add(self, key: str, amount: int) -> int:
        return int(self.native.add(key, amount))

    def compare_set(self, key: str, expected: Value, value: Value) -> bytes:
        return bytes(self.native.compare_set(key, expected, value))

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.native.delete_key(key)

    def contains(self, key: str) -> bool:
        return bool(self.native.check([key]))

    def get_many(self, keys: Sequence[str]) -> list[bytes]:
        values: list[bytes] = []
        for batch in _batches(keys):
            all_set = self.native.check(batch)
            values += self.native.multi_get(batch) if all_set else map(self.get_if_set, batch)
        return values

    def wait(self, key: str, seconds: float) -> bool:
        began = time.monotonic()
        try:
            self.native.wait([key], timedelta(seconds=seconds))
        except RuntimeError:  # torch raises this type for a timeout and for a broken connection.
            if time.monotonic() - began < seconds / 2:
                raise
            return False
        return True

    def listen(self, key: str) -> None:
        while not self.wait(key, LONGEST_TIMEOUT.total_seconds()):
            pass


def _batches(keys: Sequence[str]) -> list[Sequence[str]]:
    return [keys[start : start + _BATCH_SIZE] for start in range(0, len(keys), _BATCH_SIZE)]
