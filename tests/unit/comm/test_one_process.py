"""Communicators that need no second process: one rank, or a simulated world."""

import math
from contextlib import closing
from datetime import timedelta
from fractions import Fraction

import numpy as np
import pytest
import torch

import meshcore
from meshcore import MeshError, World, init_device_mesh
from meshcore._comm.builtin_backends import LocalBackend
from meshcore._comm.group import Group
from meshcore._transports.connect import connect_transport
from meshcore_gloo import GlooOptions
from meshcore_nccl import NcclOptions

pytestmark = pytest.mark.bridge


def test_in_a_simulated_world_every_member_has_this_ranks_object():
    with World.simulated(4, rank=1) as world:
        comm = init_device_mesh("cpu", (4,), world=world).comm()
        assert comm.all_gather_object([1]) == [[1]] * 4
        assert [comm.broadcast_object([1], src) for src in (0, 1)] == [[1]] * 2


@pytest.mark.parametrize(
    "timeout",
    [np.int64(30), np.float32(30), torch.tensor(30), Fraction(30), np.timedelta64(30, "s")],
)
def test_any_kind_of_number_is_a_timeout(timeout):
    for how in ({"timeout": timeout}, {"backend": meshcore.Options(timeout=timeout)}):
        assert init_device_mesh("cpu", (1,), **how).comm().timeout == timedelta(seconds=30)


@pytest.mark.parametrize("timeout", [np.True_, np.float64(math.nan), torch.ones(2), "30"])
def test_other_values_are_rejected_as_timeouts(timeout):
    with pytest.raises(MeshError, match="timeout must be a number of seconds"):
        init_device_mesh("cpu", (1,), timeout=timeout)


def test_options_accept_numpy_integers():
    mesh = init_device_mesh("cpu", (1,), backend=GlooOptions(threads=np.int64(3)))
    assert mesh.get_group()._get_backend(torch.device("cpu")).options._threads == 3
    assert NcclOptions(max_ctas=np.int32(4)) == NcclOptions(max_ctas=4)


class _Counting(meshcore.Transport):
    """A transport for one rank, which counts the calls of each form of all_reduce."""

    send = recv = close = lambda *_: None

    def __init__(self):
        self.by_method = self.on_addresses = 0

    def all_reduce(self, t, op, timeout):
        self.by_method += 1

    def by_address(self, operation, dtype, op):
        def all_reduce(address, _, nbytes, timeout):
            self.on_addresses += 1

        return all_reduce


@pytest.mark.parametrize(("declared", "expected"), [(False, (1, 0)), (True, (0, 1))])
def test_by_address_serves_only_the_declared_operations(declared, expected):
    transport = _Counting()
    if declared:
        transport.operations_by_address = frozenset({"all_reduce"})

    class Backend(LocalBackend):
        def connect(self, spec):
            return transport

    spec = meshcore.GroupSpec(
        ranks=(0,),
        rank=0,
        device=torch.device("cpu"),
        options=meshcore.Options(),
        timeout=timedelta(seconds=30),
        store=None,
        name="counting",
        description="counting",
        one_host=True,
    )
    with closing(Group(connect_transport(Backend(), spec), "counting", "the test")) as group:
        group.communicator.all_reduce(torch.ones(2))
    assert (transport.by_method, transport.on_addresses) == expected
