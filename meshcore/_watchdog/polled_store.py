"""A torch store that is not a TCPStore, such as a `FileStore`, for a `Channel`."""

import socket
from collections.abc import Sequence
from typing import Any

from meshcore._control.store import peek
from meshcore._util.sockets import readable


class PolledStore:
    def __init__(self, store: Any) -> None:
        self._store = store

    def set_many(self, keys: Sequence[str], value: bytes) -> None:
        for key in keys:
            self._open().set(key, value)

    def append(self, key: str, value: bytes) -> None:
        self._open().append(key, value)

    def add(self, key: str, amount: int) -> int:
        return int(self._open().add(key, amount))

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        return bytes(self._open().compare_set(key, expected, value))

    def delete_key(self, key: str) -> None:
        self._open().delete_key(key)

    def get_many(self, keys: Sequence[str]) -> list[bytes]:
        return [peek(self._open(), key) for key in keys]

    def wait(self, key: str, seconds: float, interrupt: socket.socket | None) -> bool:
        readable([interrupt], seconds)
        return bool(self._open().check([key]))

    def close(self) -> None:
        """A `FileStore` removes its file only when all references to it are gone."""
        self._store = None

    def _open(self) -> Any:
        if self._store is None:
            raise ConnectionAbortedError("the default group was destroyed")
        return self._store
