"""Where a mesh's timeout comes from."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import meshcore
from meshcore import init_device_mesh
from support.ranks import run

pytestmark = pytest.mark.bridge


def seconds_of(mesh):
    """The timeout that meshcore reports, which must be the one that Gloo has."""
    native = mesh.get_group()._get_backend(torch.device("cpu"))
    assert native.options._timeout == mesh.comm().timeout
    return mesh.comm().timeout.total_seconds()


@pytest.mark.parametrize(
    ("torchs", "variable", "argument", "expected"),
    [
        (None, None, None, 1800),
        (7200, None, None, 7200),
        (90, None, None, 90),
        (7200, 50, None, 50),
        (7200, 50, 60, 60),
    ],
)
def test_the_order_of_precedence(torchs, variable, argument, expected):
    def main(rank):
        if torchs:
            dist.init_process_group("gloo", timeout=timedelta(seconds=torchs))
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"), timeout=argument)
        return seconds_of(mesh["a"]), seconds_of(mesh.flatten()), mesh.world.timeout.total_seconds()

    assert run(2, main, env=lambda _: {"MESHCORE_TIMEOUT": variable}) == [(expected,) * 3] * 2


@pytest.mark.shm
def test_a_default_group_on_a_transport_passes_its_timeout_on():
    def main(rank):
        meshcore.register_with_torch()
        dist.init_process_group("shm", timeout=timedelta(hours=2))
        return init_device_mesh("cpu", (2,)).comm().timeout

    assert run(2, main, env=lambda _: {"MESHCORE_TIMEOUT": None}) == [timedelta(hours=2)] * 2


def test_with_none_given_it_is_torchs_for_the_device():
    with meshcore.World.simulated(2) as world:
        timeouts = [init_device_mesh(d, (2,), world=world).comm().timeout for d in ("cpu", "cuda")]
    assert timeouts == [dist.constants.default_pg_timeout, timedelta(minutes=10)]
