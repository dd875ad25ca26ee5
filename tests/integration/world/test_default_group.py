"""What torch's own `init_process_group` provides, and meshcore's default group must too."""

import re
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.distributed_c10d import _resolve_process_group

import meshcore
from meshcore import init_device_mesh
from meshcore._torch.compat import RELEASE
from support.ranks import on_ranks, outcomes, run

pytestmark = pytest.mark.bridge


@on_ranks(2)
def test_it_is_named_as_torch_names_it(rank):
    for _ in range(2):
        init_device_mesh("cpu", (2, 1))
        assert dist.group.WORLD.group_name == "0"
        assert dist.new_group().group_name == "1"
        assert all_reduce(torch.ones(1), "sum", "0").item() == 2
        meshcore.shutdown()


@on_ranks(2)
def test_its_successor_answers_to_that_name(rank):
    for _ in range(2):
        init_device_mesh("cpu", (2,)).abort()
        init_device_mesh("cpu", (2,))
        assert _resolve_process_group("0") is dist.group.WORLD
        assert all_reduce(torch.ones(1), "sum", "0").item() == 2


def test_tracebacks_say_their_rank_once():
    def main(rank):
        for _ in range(2):
            meshcore.shutdown()
            meshcore.init()
        sys.excepthook(KeyError, KeyError("a bad sample"), None)

    for rank, outcome in enumerate(outcomes(2, main)):
        assert re.search(rf"^\[rank{rank}\]: KeyError: 'a bad sample'", outcome.log, re.MULTILINE)


def test_debug_detail_compares_the_ranks_calls():
    def main(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        mesh = init_device_mesh("cpu", (2,))
        mesh.set_timeout(20)
        mesh.comm().all_reduce(t := torch.ones(1))
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(torch.ones(1 + rank))
        with pytest.raises(meshcore.CommError, match="Detected mismatch between collectives"):
            mesh.comm().all_reduce(torch.ones(1 + rank))
        return t.item()

    assert run(2, main) == [2, 2]


@pytest.mark.skipif(RELEASE < (2, 14), reason="torch has no such check")
@on_ranks(2, env=lambda rank: {"TORCH_DIST_NAN_CHECK": 1})
def test_the_nan_check(rank):
    meshcore.init()
    with pytest.raises(RuntimeError, match="NaN"):
        dist.all_reduce(torch.tensor([torch.nan]))


@on_ranks(2)
def test_a_backend_for_each_device_type_on_a_host_with_only_cpus(rank):
    meshcore.init(backend="cpu:gloo,cuda:nccl")
    assert dist.get_backend() == init_device_mesh("auto", (2,)).comm().backend == "gloo"
    assert init_device_mesh("cpu", (2,), backend="cpu: Gloo").get_group() is dist.group.WORLD
    with pytest.raises(meshcore.BackendUnavailableError, match="names no backend for 'cpu'"):
        init_device_mesh("cpu", (2,), backend="cuda:nccl")


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("cpu:gloo,nccl", "one backend for each device type"),
        ("cpu:gloo,cpu:shm", "one backend for each device type"),
        ("cpu:", "one backend for each device type"),
        ("cpu:shm,cuda:nccl", "the CPU's must be 'gloo'"),
    ],
)
def test_a_bad_list_of_backends(backend, message):
    with pytest.raises(meshcore.MeshError, match=message):
        meshcore.init(backend=backend)
