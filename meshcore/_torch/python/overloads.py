"""Converts `ProcessGroup`'s short overloads, such as `broadcast(t, root=0)`, to the long ones."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from meshcore._torch.python.work import FAILURES, add_runtime_error

Method = Callable[..., Any]

_UNSET = timedelta(0)
_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


def collective(options: str, *depths: int, short: str = "") -> Callable[[Method], Method]:
    """Let a method be called in all of torch's forms, and with a timeout of its own."""
    kind = getattr(torch._C._distributed_c10d, f"{options}Options")
    signature = _Signature(kind, depths, short.split())

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(self: Any, *arguments: Any, **named: Any) -> Any:
            if named or not arguments or type(arguments[-1]) is not kind:
                arguments = signature.long_form(arguments, named)
            try:
                timeout = arguments[-1].timeout
                if timeout <= _UNSET:
                    return method(self, *arguments)
                with self.with_timeout(timeout):
                    return method(self, *arguments)
            except FAILURES as failure:
                add_runtime_error(failure)
                raise

        return call

    return decorate


@dataclass(frozen=True)
class _Signature:
    #: The class of the long form's last argument.
    options: type
    #: For each argument before that, how many lists deep its tensors lie. Splits count as 0.
    depths: Sequence[int]
    #: What the short form takes in place of the options, before its timeout.
    settings: Sequence[str] = ()

    def long_form(self, arguments: Sequence[Any], named: dict[str, Any]) -> tuple[Any, ...]:
        count, options = len(self.depths), named.pop("opts", None)
        settings = {name: named.pop(name) for name in _FIELDS if name in named}
        # The forms differ in their names, but outputs come before inputs, and splits last.
        order = sorted(named, key=lambda name: ("split" in name, not name.startswith("out")))
        given = [*arguments, *(named[name] for name in order)]
        if len(given) > count and isinstance(given[-1], self.options):
            options = given.pop()
        names = (*self.settings, "timeout")
        if not count <= len(given) <= count + len(names):
            raise TypeError(f"Expected {count} arguments and then options, got {len(given)}.")
        options = options or self.options()
        settings.update(zip(names, given[count:], strict=False))
        for name, value in settings.items():
            if value is not None:
                setattr(options, _FIELDS[name], value)
        return *map(_nested, given, self.depths), options


def _nested(value: Any, depth: int) -> Any:
    """Wrap `value` in lists until its tensors are `depth` lists deep."""
    inner = value
    while depth and not isinstance(inner, Tensor):
        if not inner:
            return value
        inner, depth = inner[0], depth - 1
    for _ in range(depth):
        value = [value]
    return value
