"""`Patches`: removable wrappers around torch's functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def hide_from_compiler(function: Callable[..., Any], *, with_callees: bool) -> None:
    """Stop Dynamo from tracing a function that C++ calls, which would break the graph."""
    frames: Any = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    callees = action.SKIP if with_callees else action.DEFAULT
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(action.SKIP, callees)
    )


class Patches:
    def __init__(self) -> None:
        self._applied: list[tuple[Any, str, Any, Any]] = []

    def wrap(
        self,
        owner: Any,
        name: str,
        make: Callable[[Any], Callable[..., Any]],
        *,
        compiles_callees: bool = False,
    ) -> None:
        """Replace an attribute of a module or a class with `make(original)`."""
        original = getattr(owner, name)
        wrapper = make(original)
        hide_from_compiler(wrapper, with_callees=not compiles_callees)
        functools.update_wrapper(wrapper, original, assigned=["__doc__"], updated=[])
        # Dynamo then breaks the graph at the wrapper, as it does at the original C++ function.
        wrapper._torchdynamo_disable = True  # type: ignore[attr-defined]
        self._applied.append((owner, name, vars(owner).get(name), wrapper))
        setattr(owner, name, wrapper)

    def remove(self) -> None:
        """Restore the originals. A wrapper that was wrapped in turn stays, and only forwards."""
        while self._applied:
            owner, name, own, wrapper = self._applied.pop()
            if vars(owner).get(name) is not wrapper:
                continue
            if own is None:  # It was inherited.
                delattr(owner, name)
            else:
                setattr(owner, name, own)
