"""Dataclasses as the JSON that the store holds."""

import json
from typing import TypeVar

import msgspec

T = TypeVar("T")


def encode(value: object) -> str:
    """A dataclass as one line of JSON. Unlike msgspec's, json's encoder takes any file's name."""
    return json.dumps(msgspec.to_builtins(value, str_keys=True)) + "\n"


def decode(raw: bytes, kind: type[T]) -> T:
    return convert(json.loads(raw), kind)


def convert(plain: object, kind: type[T]) -> T:
    """A dataclass from what was decoded as `Any`."""
    return msgspec.convert(plain, kind, str_keys=True)


def decode_lines(raw: bytes, kind: type[T]) -> list[T]:
    """The values that ranks have appended to a key."""
    return decode(b"[%s]" % b",".join(raw.splitlines()), list[kind])  # type: ignore[valid-type]
