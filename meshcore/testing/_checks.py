"""The list of checks, and the function that runs them on a rank."""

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
    min_ranks: int = 1
    #: Whether it runs at every rank count, or only at the largest.
    every_size: bool = False
    #: Whether it leaves the world unusable.
    destructive: bool = False
    #: Whether the check kills the last rank.
    kills: bool = False
    #: Seconds that the check may spend computing, in addition to waiting for the backend.
    compute_seconds: float = 20.0


CHECKS = (
    *(
        Check(
            name,
            partial(_operations.check_operation, name),
            min_ranks=2 if name == "send" else 1,
            every_size=True,
            compute_seconds=120,
        )
        for name in _operations.OPERATIONS
    ),
    Check("barrier", _behaviour.check_barrier, every_size=True),
    Check("same bits", _behaviour.check_same_bits, every_size=True),
    Check("async order", _behaviour.check_async_order, every_size=True),
    Check("message order", _behaviour.check_message_order, 2, every_size=True),
    Check("calls do not block", _behaviour.check_calls_do_not_block, 2),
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
    Check("torch.compile", _tools.check_compile, compute_seconds=180),
    Check("timeouts", _failures.check_timeouts, 2, destructive=True, compute_seconds=10),
    Check("close unblocks", _failures.check_close_unblocks, 2, destructive=True, compute_seconds=0),
    Check(
        "dead peer", _failures.check_dead_peer, 2, destructive=True, kills=True, compute_seconds=0
    ),
)


def run_on_rank(
    backend: str,
    device_type: str,
    plugins: Sequence[str],
    names: Sequence[str],
    folder: Path,
) -> None:
    """Run the checks in order, and append each outcome to this process's notes file."""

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
            check = next(check for check in CHECKS if check.name == name)
            check.run(trial)
            tally = {kind: count for kind, count in trial.tally.items() if count}
            note(check=name, rank=rank, tally=tally or {"passed": 1})
    except Exception as error:
        plain = isinstance(error, BrokenContractError | meshcore.MeshcoreError)
        text = str(error) if plain else traceback.format_exc(limit=-6)
        if isinstance(error.__cause__, AttributeError | LookupError | TypeError | ValueError):
            text += "\n" + "".join(traceback.format_exception(error.__cause__, limit=-3))
        # A `CommError` usually just follows from another rank's failure, which explains more.
        secondary = isinstance(error, meshcore.CommError)
        note(check=name, rank=rank, failure=text, secondary=secondary)
        raise
