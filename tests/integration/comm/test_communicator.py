"""What the conformance kit leaves out: Gloo's known faults, aliasing, and bad arguments."""

import copy
import os
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses.fake_tensor import FakeTensorMode

import meshcore
from meshcore import MeshError, UnsupportedError
from support.ranks import TIMEOUT, on_ranks

pytestmark = [pytest.mark.bridge, pytest.mark.usefixtures("backend")]


@on_ranks(2)
def test_inputs_that_raw_gloo_gets_wrong(rank):
    comm = meshcore.init_device_mesh("cpu", (2,)).comm()

    m = torch.arange(6.0).view(3, 2) + 10 * rank
    comm.all_reduce(m[:, 0])
    assert m.tolist() == [[10, 1 + 10 * rank], [14, 3 + 10 * rank], [18, 5 + 10 * rank]]

    for shape in ((2, 3), (6,)):
        out = torch.empty(shape)
        comm.all_gather(out, torch.full((3,), float(rank)))
        assert out.flatten().tolist() == [0, 0, 0, 1, 1, 1]

    flags = torch.tensor([True, rank == 0, False])
    comm.all_reduce(flags)
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]

    large = torch.full((2,), 60000, dtype=torch.float16)
    comm.all_reduce(large, "avg")
    assert large.tolist() == [60000, 60000]

    conjugate = torch.tensor([1 + 2j]).conj()
    comm.all_reduce(conjugate)
    assert conjugate.tolist() == [2 - 4j]


@on_ranks(2)
def test_ways_to_name_a_reduction(rank):
    comm = meshcore.init_device_mesh("cpu", (2,)).comm()
    ops = [" Max ", dist.ReduceOp.PRODUCT, dist.ReduceOp(dist.ReduceOp.AVG)]
    for op, expected in zip([*ops, dist._make_nccl_premul_sum(2.0)], [3, 6, 2.5, 10], strict=True):
        t = torch.tensor(rank + 2.0)
        comm.all_reduce(t, op)
        assert t.item() == expected


@on_ranks(2)
def test_an_input_may_be_the_output(rank):
    comm = meshcore.init_device_mesh("cpu", (2,)).comm()
    t = torch.tensor([0.0, 1]) + 10 * rank
    comm.all_to_all(t, t)
    assert t.tolist() == [rank, 10 + rank]
    comm.sendrecv(t, t, 1 - rank, 1 - rank)
    assert t.tolist() == [1 - rank, 11 - rank]
    comm.all_gather(t, t[rank : rank + 1])
    assert t.tolist() == [1, 10]
    comm.reduce_scatter(t[:1], t)
    assert t.tolist() == [[2, 20][rank], 10]


@on_ranks(2)
def test_parameters_inference_tensors_and_dropped_work(rank):
    comm = meshcore.init_device_mesh("cpu", (2,)).comm()
    weight = torch.nn.Parameter(torch.full((2, 2), float(rank)))
    comm.broadcast(weight.T, 1)
    assert weight.tolist() == [[1, 1], [1, 1]]
    with torch.inference_mode():
        out = torch.empty(2, 2)[:, 0]
        work = comm.all_gather(out, torch.tensor(float(rank)), async_op=True)
    work.wait()
    assert out.tolist() == [0, 1]
    if rank == 0:
        comm.send(torch.full((2,), 7.0), 1, async_op=True)
    comm.barrier()
    if rank == 1:
        comm.recv(weight[0], 0)
        assert weight[0].tolist() == [7, 7]
    comm.barrier()


@on_ranks(2)
def test_tensors_that_wrap_others(rank):
    mesh = meshcore.init_device_mesh("cpu", (2,))
    comm, group = mesh.comm(), mesh.get_group()

    def pending(*values):
        return functional.all_reduce(torch.tensor(values), "sum", group)

    t = pending(1.0, 2.0)
    comm.all_reduce(t)
    assert type(t) is not torch.Tensor
    assert t.tolist() == [4, 8]
    out = pending(0.0, 0.0)
    comm.all_gather(out, pending(0.0, 1.0)[1:] + rank)
    assert out.tolist() == [2, 3]
    part = pending(0.0)
    comm.reduce_scatter(part, pending(1.0, 2.0))
    assert part.tolist() == [4 * (rank + 1)]


def _freed_tensor():
    t = torch.ones(2)
    t.untyped_storage().resize_(0)
    return t


def _inference_tensor():
    with torch.inference_mode():
        return torch.ones(2)


ones = torch.ones
BAD_CALLS = [
    (lambda c: c.all_reduce([1.0]), MeshError, "t must be a tensor, got list"),
    (lambda c: c.all_reduce(ones(2), "mean"), MeshError, "op must be one of 'sum', 'avg'"),
    (lambda c: c.all_reduce(ones(2), []), MeshError, "op must be one of"),
    (lambda c: c.all_reduce(ones(2).long(), "avg"), UnsupportedError, "'avg'.*torch.int64"),
    (lambda c: c.all_reduce(ones(2), "band"), UnsupportedError, "'band'.*torch.float32"),
    (lambda c: c.all_reduce(ones(2).cfloat(), "max"), UnsupportedError, "complex64"),
    (lambda c: c.all_reduce(ones(2, device="meta")), MeshError, "on meta.*tensors on cpu"),
    (lambda c: c.all_reduce(ones(2).to_sparse()), MeshError, "dense"),
    (lambda c: c.all_reduce(_freed_tensor()), MeshError, "holds no values"),
    (lambda c: c.all_reduce(FakeTensorMode().from_tensor(ones(2))), MeshError, "it is fake"),
    (lambda c: c.all_reduce(ones(1).expand(2)), MeshError, "expanded"),
    (lambda c: c.broadcast(ones(2), 3), MeshError, "from 0 to 1, got 3. Global rank 3 is src=1"),
    (lambda c: c.broadcast(ones(2), -1), MeshError, "src must be a rank in the group"),
    (lambda c: c.reduce(ones(2), "0"), MeshError, "dst must be an integer"),
    (lambda c: c.all_gather(ones(5), ones(3)), MeshError, r"\(2, 3\) or \(6,\), got \(5,\)"),
    (lambda c: c.all_gather(ones(3, 2), ones(3)), MeshError, r"got \(3, 2\)"),
    (lambda c: c.all_gather(ones(4).double(), ones(2)), MeshError, "float64 and torch.float32"),
    (lambda c: c.reduce_scatter(ones(2), ones(5)), MeshError, "t must have the shape"),
    (lambda c: c.gather(None, ones(2), 0), MeshError, "out must be a tensor, got NoneType"),
    (lambda c: c.scatter(ones(2), None, 0), MeshError, "t must be a tensor, got NoneType"),
    (lambda c: c.all_to_all(ones(3), ones(3)), MeshError, "3 rows, which 2 ranks cannot share"),
    (lambda c: c.all_to_all(ones(3), ones(3), [1, 2], [1, 1]), MeshError, "in_splits must be 2"),
    (lambda c: c.all_to_all(ones(4), ones(2)), MeshError, "sends itself 1 elements"),
    (lambda c: c.send(ones(2), 0), MeshError, "dst=0 is this rank itself"),
]


@on_ranks(4)
def test_bad_arguments_are_rejected_before_anything_is_sent(rank):
    mesh = meshcore.init_device_mesh("cpu", (2, 2))
    comm = mesh.comm(0)
    if rank == 1:
        for call, kind, message in BAD_CALLS:
            with pytest.raises(kind, match=message):
                call(comm)
    t = torch.ones(1)
    comm.all_reduce(t)
    assert t.item() == 2
    assert (comm.rank, comm.size, comm.ranks) == (rank // 2, 2, (rank % 2, rank % 2 + 2))
    expected = "gloo" if "MESHCORE_SHM" in os.environ else "shm"
    assert (comm.backend, comm.timeout) == (expected, timedelta(seconds=TIMEOUT))
    assert copy.deepcopy(comm) is comm
    with pytest.raises(MeshError, match="layout"):
        pickle.dumps(comm)
