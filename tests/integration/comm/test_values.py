"""Unusual values and tensors behave the same on every backend, and on the fast and general path."""

import itertools
import warnings

import pytest
import torch

from meshcore import MeshError, init_device_mesh
from support.ranks import on_ranks
from support.values import check_min_and_max

pytestmark = pytest.mark.bridge


@pytest.mark.usefixtures("backend")
@on_ranks(3)
def test_min_and_max_propagate_nan(rank):
    check_min_and_max(init_device_mesh("cpu", (3,)).comm())


def shrunk(view, nbytes):
    t = view(torch.ones(8))
    t.untyped_storage().resize_(nbytes)
    return t


def nested():
    with warnings.catch_warnings(action="ignore"):
        return torch.nested.nested_tensor([torch.ones(2), torch.ones(2)])


def calls(comm, t, **how):
    """Calls that each use `t`, which has 4 elements, as an input or as an output."""
    return [
        lambda: comm.all_reduce(t, **how),
        lambda: comm.broadcast(t, 0, **how),
        lambda: comm.all_gather(t, torch.ones(2), **how),
        lambda: comm.all_gather(torch.ones(8), t, **how),
        lambda: comm.reduce_scatter(t, torch.ones(8), **how),
        lambda: comm.all_to_all(t, torch.ones(4), **how),
        lambda: comm.sendrecv(t, torch.ones(4), 1 - comm.rank, 1 - comm.rank, **how),
    ]


@pytest.mark.usefixtures("backend")
@on_ranks(2)
def test_every_path_rejects_the_same_tensors(rank):
    comm = init_device_mesh("cpu", (2,)).comm()
    for t, message in [
        (shrunk(lambda t: t[4:], 0), "storage was freed"),
        (shrunk(lambda t: t[4:], 16), "storage was freed"),
        (shrunk(lambda t: t[:4], 12), "storage was freed"),
        (shrunk(lambda t: t[::2], 24), "storage was freed"),
        (nested(), "dense"),
        (torch.ones(4).to_sparse(), "dense"),
        (torch.ones(4, device="meta"), "on meta"),
    ]:
        for call in calls(comm, t) + calls(comm, t, async_op=True):
            with pytest.raises(MeshError, match=message):
                call()
    t = shrunk(lambda t: t[2:6], 24)
    comm.all_reduce(t)
    assert t.tolist() == [2] * 4


@pytest.mark.usefixtures("backend")
@on_ranks(2)
def test_every_path_accepts_the_same_tensors(rank):
    comm = init_device_mesh("cpu", (2,)).comm()
    forms = [
        lambda t: t,
        lambda t: t.repeat_interleave(2)[::2],
        lambda t: torch._neg_view(-t),
        lambda t: t.requires_grad_(),
    ]
    flags = (False, True)
    cases = itertools.product(forms, flags, flags, flags, range(7))
    for form, made_inside, called_inside, async_op, index in cases:
        expected = torch.arange(4.0) + rank
        calls(comm, expected)[index]()
        with torch.inference_mode(made_inside):
            t = form(torch.arange(4.0) + rank)
        with torch.inference_mode(called_inside):
            work = calls(comm, t, async_op=async_op)[index]()
        if async_op:
            work.wait()
        assert t.tolist() == expected.tolist()
