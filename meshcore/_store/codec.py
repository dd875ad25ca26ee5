"""Dataclasses as the JSON that the store holds."""

import json
from typing import TypeVar

import msgspec

T = TypeVar("T")


def encode(value: object) -> str:
    """One line of JSON. json's encoder takes any file name, and msgspec's does not."""
    return json.dumps(msgspec.to_builtins(value, str_keys=True)) + "\n"


def decode(raw: bytes, kind: type[T]) -> T:
    return convert(json.loads(raw), kind)


def convert(plain: object, kind: type[T]) -> T:
    """Make a dataclass of a value that was decoded as `Any`."""
    return msgspec.convert(plain, kind, str_keys=True)


def decode_lines(raw: bytes, kind: type[T]) -> list[T]:
    """Decode the values that ranks have appended to a key."""
    return decode(b"[%s]" % b",".join(raw.splitlines()), list[kind])  # type: ignore[valid-type]
