"""Intercepts waits, batches and backward passes, none of which goes through a c10d operator.

pybind11 recognizes a Python subclass's call to its base method by the calling function's name and
first argument. The wrappers of methods must therefore keep those names.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from meshcore._torch.compat import uses_private_names
from meshcore._torch.intercept import recording
from meshcore._torch.intercept.patches import Patches
from meshcore._torch.intercept.recording import blocking


@uses_private_names
def install(patches: Patches) -> None:
    patches.wrap(dist.Work, "wait", _wait)
    patches.wrap(dist.Work, "get_future", _get_future)
    patches.wrap(dist.ProcessGroup, "_start_coalescing", _start_coalescing)
    patches.wrap(dist.ProcessGroup, "_end_coalescing", _end_coalescing)
    patches.wrap(dist.ProcessGroup, "monitored_barrier", _monitored_barrier)
    for store in (dist.TCPStore, dist.FileStore, dist.PrefixStore):
        for name in ("wait", "get"):
            patches.wrap(store, name, partial(_store_call, f"Store.{name}"))
    patches.wrap(torch.autograd, "_engine_run_backward", _backward, compiles_callees=True)


def _wait(original: Any) -> Callable[..., Any]:
    def wait(self: Any, *arguments: Any, **keywords: Any) -> Any:
        recorder = recording.recorder
        call = recorder.begin_wait(self) if recorder else None
        if recorder is None or call is None:
            return original(self, *arguments, **keywords)
        try:
            result = original(self, *arguments, **keywords)
        except BaseException as error:
            recorder.end_wait(call, error)
            raise
        recorder.end_wait(call, None)
        return result

    return wait


def _get_future(original: Any) -> Callable[..., Any]:
    def get_future(self: Any) -> Any:
        if recorder := recording.recorder:
            recorder.assume_wait(self)
        return original(self)

    return get_future


def _start_coalescing(original: Any) -> Callable[..., Any]:
    def start_coalescing(self: Any, *arguments: Any, **keywords: Any) -> None:
        original(self, *arguments, **keywords)
        if recorder := recording.recorder:
            recorder.begin_batch(id(self))

    return start_coalescing


def _end_coalescing(original: Any) -> Callable[..., Any]:
    def end_coalescing(self: Any, *arguments: Any, **keywords: Any) -> Any:
        batch = recording.recorder.end_batch(id(self)) if recording.recorder else None
        try:
            work = original(self, *arguments, **keywords)
        except BaseException as error:
            if batch:
                batch.failed(error)
            raise
        if batch:
            batch.returned(work)
        return work

    return end_coalescing


def _monitored_barrier(original: Any) -> Callable[..., Any]:
    def monitored_barrier(self: Any, *arguments: Any, **keywords: Any) -> Any:
        recorder, caller = recording.recorder, sys._getframe()
        call = recorder.enter(id(self), "monitored_barrier", None, -1, caller) if recorder else None
        with blocking(call):
            return original(self, *arguments, **keywords)

    return monitored_barrier


def _store_call(operation: str, original: Any) -> Callable[..., Any]:
    def store_call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        recorder = recording.recorder
        call = recorder.enter_store(operation, arguments[0]) if recorder and arguments else None
        with blocking(call):
            return original(self, *arguments, **keywords)

    return store_call


def _backward(original: Any) -> Callable[..., Any]:
    def run_backward(*arguments: Any, **keywords: Any) -> Any:
        recorder = recording.recorder
        if recorder is None:
            return original(*arguments, **keywords)
        token = recorder.begin_backward(sys._getframe())
        try:
            return original(*arguments, **keywords)
        finally:
            recorder.end_backward(token)

    return run_backward
