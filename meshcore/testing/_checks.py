"""The list of checks, and what a rank does to run some of them."""

import json
import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import meshcore
from meshcore.testing import _behaviour, _failures, _operations, _tools, _torch_forms
from meshcore.testing._trial import BrokenContractError, Trial

OPERATION_TIMEOUT = 20.0


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Trial], None]
    fewest_ranks: int = 1
    #: Whether it runs at every rank count, or only at the largest.
    every_size: bool = False
    #: Whether it leaves the world unusable.
    destructive: bool = False
    #: Whether the last rank dies in it.
    kills: bool = False
    #: Seconds that it may compute for, besides waiting on the backend.
    computes: float = 20.0


CHECKS = (
    *(
        Check(
            name,
            partial(_operations.check_operation, name),
            1 + (name == "send"),
            True,
            computes=120,
        )
        for name in _operations.OPERATIONS
    ),
    Check("barrier", _behaviour.check_barrier, every_size=True),
    Check("same bits", _behaviour.check_same_bits, every_size=True),
    Check("async order", _behaviour.check_async_order, every_size=True),
    Check("message order", _behaviour.check_message_order, 2, every_size=True),
    Check("calls do not block", _behaviour.check_host_goes_on, 2),
    Check("permuted and overlapping groups", _behaviour.check_groups, 2),
    Check("close and leaks", _behaviour.check_close),
    Check("tags", _torch_forms.check_tags, 2),
    Check("receives from any rank", _torch_forms.check_any_source, 2),
    Check("uneven lists", _torch_forms.check_lists),
    Check("coalesced calls", _torch_forms.check_coalescing),
    Check("sparse tensors", _torch_forms.check_sparse),
    Check("DDP", _tools.check_ddp),
    Check("DDP with join", _tools.check_ddp_join, 2),
    Check("FSDP2", _tools.check_fsdp),
    Check("PREMUL_SUM", _tools.check_premul_sum),
    Check("FSDP2 with TP", _tools.check_fsdp_with_tp),
    Check("DTensor", _tools.check_dtensor),
    Check("pipelining", _tools.check_pipelining, 2),
    Check("batched messages", _tools.check_batched_messages, 2),
    Check("object collectives", _tools.check_objects),
    Check("checkpoint", _tools.check_checkpoint),
    Check("async checkpoint", _tools.check_async_checkpoint),
    Check("torch.compile", _tools.check_compile, computes=180),
    Check("timeouts", _failures.check_timeouts, 2, destructive=True, computes=10),
    Check("close unblocks", _failures.check_close_unblocks, 2, destructive=True, computes=0),
    Check("dead peer", _failures.check_dead_peer, 2, destructive=True, kills=True, computes=0),
)


def run_on_rank(
    backend: str,
    device_type: str,
    plugins: Sequence[str],
    names: Sequence[str],
    folder: Path,
) -> None:
    """Run checks in order, and note each one's outcome in this process's file."""

    def note(**facts: Any) -> None:
        with (folder / f"{os.getpid()}.notes").open("a") as notes:
            notes.write(json.dumps(facts) + "\n")

    name, rank = names[0], None
    try:
        for plugin in plugins:
            meshcore.register_plugin(import_module(plugin))
        world = meshcore.init(device=device_type, backend=backend, timeout=OPERATION_TIMEOUT)
        meshcore.get_backend(backend).start()
        rank = world.rank
        note(check=None)  # Tells the runner that start-up is over.
        for name in names:
            trial = Trial(backend, world, folder)
            next(check for check in CHECKS if check.name == name).run(trial)
            note(check=name, rank=rank, tally=+trial.tally or {"passed": 1})
    except Exception as error:
        plain = isinstance(error, BrokenContractError | meshcore.MeshcoreError)
        text = str(error) if plain else traceback.format_exc(limit=-6)
        if isinstance(error.__cause__, AttributeError | LookupError | TypeError | ValueError):
            text += "\n" + "".join(traceback.format_exception(error.__cause__, limit=-3))
        # A rank that only lost its peer says less about the fault than the one that saw it.
        echo = isinstance(error, meshcore.CommError)
        note(check=name, rank=rank, failure=text, echo=echo)
        raise
