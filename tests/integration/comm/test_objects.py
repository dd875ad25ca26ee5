"""Collectives of Python objects, and of tensors whose lengths differ."""

import threading

import pytest
import torch

from meshcore import ClosedError, MeshError, MismatchError, init_device_mesh
from support.expect import assert_all_raise
from support.plugins import OtherGloo, register
from support.ranks import on_ranks, outcomes, run


def exchange_objects(comm):
    def own(rank):
        return {"rank": rank, "text": "x" * 70_000 * rank, "t": torch.ones(rank).tolist()}

    last = comm.size - 1
    assert comm.all_gather_object(own(comm.rank)) == [own(rank) for rank in range(comm.size)]
    assert comm.broadcast_object(own(last) if comm.rank == last else lambda: 0, last) == own(last)
    obj = threading.Lock() if comm.rank == last else None
    for call in (lambda: comm.all_gather_object(obj), lambda: comm.broadcast_object(obj, last)):
        with pytest.raises(MeshError, match=rf"that of rank {last} cannot \(TypeError.*lock"):
            call()
    with pytest.raises(MeshError, match="src must be a rank in the group"):
        comm.broadcast_object(None, comm.size)
    with torch.inference_mode(), torch.device("meta"):
        assert comm.all_gather_object(None) == [None] * comm.size


@pytest.mark.parametrize("checked", [0, 1])
def test_objects(backend, checked):
    run(
        3,
        lambda rank: exchange_objects(init_device_mesh("cpu", (3,)).comm()),
        env=lambda rank: {"MESHCORE_CHECK": checked},
    )


@on_ranks(2)
def test_objects_on_a_backend_with_no_int64(rank):
    register(OtherGloo(dtypes=frozenset({torch.uint8, torch.float32})))
    exchange_objects(init_device_mesh("cpu", (2,), backend="other").comm())


def test_objects_on_one_rank():
    mesh = init_device_mesh("cpu", (1,), backend="local")
    comm, obj = mesh.comm(), []
    exchange_objects(comm)
    assert comm.broadcast_object(obj, 0) is obj
    mesh.abort()
    with pytest.raises(ClosedError):
        comm.all_gather_object(0)


@pytest.mark.shm
@pytest.mark.parametrize(
    ("out_length", "kind", "checked"),
    [
        (lambda own: 7, MeshError, 0),
        (lambda own: 2 * own, MismatchError, 0),
        (lambda own: 2 * own, MismatchError, 1),
    ],
)
def test_all_gather_says_that_lengths_differ(out_length, kind, checked):
    def gather(rank):
        t = torch.ones(2 + 3 * rank)
        init_device_mesh("cpu", (2,)).comm().all_gather(torch.empty(out_length(len(t))), t)

    found = outcomes(2, gather, env=lambda rank: {"MESHCORE_CHECK": checked})
    assert_all_raise(found, kind, "lengths differ.*all_gather_object.*all_gather with a list")
