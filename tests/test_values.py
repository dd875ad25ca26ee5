"""Odd values and odd tensors mean the same on every backend, and on every path."""

import itertools
import math
import warnings
from datetime import timedelta
from fractions import Fraction

import numpy as np
import pytest
import torch

import meshcore
from meshcore import MeshError, init_device_mesh
from meshcore_gloo import GlooOptions
from meshcore_nccl import NcclOptions
from support.ranks import on_ranks
from support.values import check_min_and_max

pytestmark = pytest.mark.bridge


@pytest.mark.usefixtures("backend")
@on_ranks(3)
def test_nan_wins_min_and_max(rank):
    check_min_and_max(init_device_mesh("cpu", (3,)).comm())


def shrunk(view, nbytes):
    t = view(torch.ones(8))
    t.untyped_storage().resize_(nbytes)
    return t


def nested():
    with warnings.catch_warnings(action="ignore"):
        return torch.nested.nested_tensor([torch.ones(2), torch.ones(2)])


def calls(comm, t, **how):
    """Each has `t` of 4 elements in one role."""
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
def test_every_path_refuses_the_same_tensors(rank):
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
    comm.all_reduce(t := shrunk(lambda t: t[2:6], 24))
    assert t.tolist() == [2] * 4


@pytest.mark.usefixtures("backend")
@on_ranks(2)
def test_every_path_takes_the_same_tensors(rank):
    comm = init_device_mesh("cpu", (2,)).comm()
    forms = [
        lambda t: t,
        lambda t: t.repeat_interleave(2)[::2],
        lambda t: torch._neg_view(-t),
        lambda t: t.requires_grad_(),
    ]
    cases = itertools.product(forms, *[(False, True)] * 3, range(7))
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


@pytest.mark.parametrize(
    "timeout",
    [np.int64(30), np.float32(30), torch.tensor(30), Fraction(30), np.timedelta64(30, "s")],
)
def test_any_kind_of_number_is_a_timeout(timeout):
    for how in ({"timeout": timeout}, {"backend": meshcore.Options(timeout=timeout)}):
        assert init_device_mesh("cpu", (1,), **how).comm().timeout == timedelta(seconds=30)


@pytest.mark.parametrize("timeout", [np.True_, np.float64(math.nan), torch.ones(2), "30"])
def test_what_is_no_timeout(timeout):
    with pytest.raises(MeshError, match="timeout must be a number of seconds"):
        init_device_mesh("cpu", (1,), timeout=timeout)


def test_numpys_integers_in_options():
    mesh = init_device_mesh("cpu", (1,), backend=GlooOptions(threads=np.int64(3)))
    assert mesh.get_group()._get_backend(torch.device("cpu")).options._threads == 3
    assert NcclOptions(max_ctas=np.int32(4)) == NcclOptions(max_ctas=4)
