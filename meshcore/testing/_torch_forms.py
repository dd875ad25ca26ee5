"""Checks of the torch calls that meshcore builds on top of a transport.

They stress it more than the basic operations do, with more threads and with long receives.
"""

from typing import Any

import torch
import torch.distributed as dist

from meshcore._comm.communicator import group_of
from meshcore.testing._trial import Trial, require, require_same_bits

_WITH_SPARSE_TENSORS = ("cpu", "cuda", "xpu")


def _transport_group(trial: Trial, *, blocking_only: bool = False) -> Any:
    """torch's group, or None to skip: for a native backend, and for streams if `blocking_only`."""
    mesh = trial.mesh()
    group = group_of(mesh.comm())
    if group.is_native:
        trial.tally["skipped"] += 1
    elif blocking_only and group.on_stream:
        trial.tally["unsupported"] += 1
    else:
        return mesh.get_group()
    return None


def check_tags(trial: Trial) -> None:
    if (group := _transport_group(trial, blocking_only=True)) is None:
        return
    after, before = (trial.rank + 1) % trial.size, (trial.rank - 1) % trial.size

    def message(rank: int, tag: int) -> torch.Tensor:
        return trial.values(rank, tag).repeat(2**17 if tag == 1 else 1)

    sends = [dist.isend(message(trial.rank, tag), after, group, tag) for tag in (1, 2, 3)]
    for tag in (3, 1, 2):
        buffer = message(-1, tag)
        dist.recv(buffer, before, group, tag)
        require_same_bits(buffer, message(before, tag), f"the message with tag {tag}, out of order")
    for work in filter(None, sends):
        work.wait()
    group.monitored_barrier()


def check_any_source(trial: Trial) -> None:
    """A receive from each peer is blocked in the transport while collectives go on."""
    if (group := _transport_group(trial, blocking_only=True)) is None:
        return
    # Which peer's receive begins first is a race, so each peer sends several times.
    for sender in [*reversed(range(1, trial.size))] * 8:
        buffer = trial.values(-1)
        work = dist.irecv(buffer, group=group) if trial.rank == 0 else None
        total = trial.values(1)
        dist.all_reduce(total, group=group)
        require_same_bits(total, trial.values(trial.size), "all_reduce while a recv is pending")
        if trial.rank == sender:
            dist.send(trial.values(sender), 0, group)
        elif work is not None:
            work.wait()
            require_same_bits(buffer, trial.values(sender), "a receive from any rank")


def check_lists(trial: Trial) -> None:
    """Lists of tensors of different sizes. Only a barrier waits for these calls."""
    if (group := _transport_group(trial)) is None:
        return
    parts = [trial.values(rank + 1).repeat(3 * rank + 2) for rank in range(trial.size)]
    gathered, own = [torch.zeros_like(part) for part in parts], parts[trial.rank]
    dist.all_gather(gathered, own, group, async_op=True)
    reduced = torch.zeros_like(own)
    dist.reduce_scatter(reduced, parts, group=group, async_op=True)
    dist.barrier(group)
    require_same_bits(torch.cat(gathered), torch.cat(parts), "all_gather into an uneven list")
    require_same_bits(reduced, own * trial.size, "reduce_scatter of an uneven list")


def check_coalescing(trial: Trial) -> None:
    if (group := _transport_group(trial)) is None:
        return
    tensors = [trial.values(trial.rank).repeat(count) for count in (1, 5, 1000)]
    group.allreduce_coalesced(tensors).wait()
    expected = trial.values(sum(range(trial.size))).repeat(1006)
    require_same_bits(torch.cat(tensors), expected, "all_reduce_coalesced")


def check_sparse(trial: Trial) -> None:
    if (group := _transport_group(trial)) is None:
        return
    if trial.device.type not in _WITH_SPARSE_TENSORS:
        trial.tally["unsupported"] += 1
        return
    # Rank 0 has no entries, and each later one has a row more.
    dense = [
        (torch.arange(6.0) < rank).outer(torch.arange(1.0, 4)).float() for rank in range(trial.size)
    ]
    t = dense[trial.rank].to_sparse(1).to(trial.device)
    dist.all_reduce(t, group=group)
    require(t.is_sparse, "all_reduce made a sparse tensor dense.")
    require_same_bits(t.to_dense(), torch.stack(dense).sum(0), "all_reduce of a sparse tensor")
