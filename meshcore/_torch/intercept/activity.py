"""Intercepts the signs of progress that are not calls: optimizers' steps and graphs' replays."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from meshcore._torch.intercept import recording
from meshcore._torch.intercept.patches import Patches, hide_from_compiler


def install(patches: Patches, cleanup: contextlib.ExitStack) -> None:
    for hook in (_before_step, _after_step):
        hide_from_compiler(hook, with_callees=True)
    cleanup.callback(register_optimizer_step_pre_hook(_before_step).remove)
    cleanup.callback(register_optimizer_step_post_hook(_after_step).remove)
    patches.wrap(torch.cuda.CUDAGraph, "replay", _replay)


# Dynamo inlines these hooks into a compiled step. Counting there would break the graph.
def _before_step(optimizer: Any, arguments: Any, keywords: Any) -> None:
    if not is_compiling() and (recorder := recording.recorder):
        recorder.begin_step()


def _after_step(optimizer: Any, arguments: Any, keywords: Any) -> None:
    if not is_compiling() and (recorder := recording.recorder):
        recorder.end_step(id(optimizer))


def _replay(original: Any) -> Callable[..., Any]:
    def replay(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if recorder := recording.recorder:
            recorder.note_activity()
        return original(self, *arguments, **keywords)

    return replay
