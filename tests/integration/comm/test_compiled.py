"""A communicator's calls under torch.compile, compared with the same code in eager mode."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import meshcore
from meshcore import ClosedError, MeshcoreError, World, init_device_mesh
from support.ranks import on_ranks, run

pytestmark = pytest.mark.bridge


def compiled(function, **how):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **how})


def every_call(comm, x, async_op):
    """`x` has two dimensions. No call depends on another's data, only on its order."""
    how, rank, peer, rows = {"async_op": async_op}, comm.rank, 1 - comm.rank, x.shape[0]
    parts = [x.clone() for _ in range(9)]
    wholes = [x.new_zeros(comm.size * rows, x.shape[1]) for _ in range(3)]
    uneven, both = x.new_zeros(2 * (rank + 1), x.shape[1]), torch.cat([x, x + 1])
    works = [
        comm.all_reduce(parts[0], **how),
        comm.all_reduce(parts[1].t(), dist.ReduceOp.MAX, **how),
        comm.all_reduce(parts[2][1:], dist.ReduceOp.MIN, **how),
        comm.reduce(parts[3], 1, "avg", **how),
        comm.barrier(**how),
        comm.broadcast(parts[4], 1, **how),
        comm.all_gather(wholes[0], x, **how),
        comm.reduce_scatter(parts[5], both, **how),
        comm.all_to_all(wholes[1], both, **how),
        comm.all_to_all(uneven, x[:3], [rank + 1] * 2, [1, 2], **how),
        comm.gather(wholes[2] if rank == 0 else None, x, 0, **how),
        comm.scatter(parts[6], both if rank == 1 else None, 1, **how),
        comm.sendrecv(parts[7], x, peer, peer, **how),
    ]
    if rank == 0:
        works += [comm.send(x.clone(), 1, **how), comm.send(both[rows:], 1, **how)]
    else:
        works += [comm.recv(x.clone(), 0, **how), comm.recv(parts[8], 0, **how)]
    for work in reversed(works):
        if async_op:
            work.wait()
            work.wait()
    return [*parts, *wholes, uneven]


def check_every_call(rank, lengths, async_op, **how):
    comm = init_device_mesh("cpu", (2,), timeout=150).comm()

    def calls(x):
        return every_call(comm, x, async_op)

    traced = compiled(calls, **how)
    for rows in lengths:
        x = torch.arange(rows * 2.0).view(rows, 2) * (1 - 3 * rank)
        torch.testing.assert_close(traced(x), calls(x), rtol=0, atol=0)
        torch.compiler.set_stance("fail_on_recompile")


@pytest.mark.slow
def test_every_blocking_call_with_dynamic_shapes():
    run(2, lambda rank: check_every_call(rank, (5, 7), False, dynamic=True), deadline=200)


@pytest.mark.slow
@pytest.mark.shm
def test_every_asynchronous_call_on_inductor(tmp_path):
    # These would take the C++ compiler longer than the kernels do.
    options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    run(
        2,
        lambda rank: check_every_call(rank, (4,), True, backend="inductor", options=options),
        env=lambda rank: {"TORCHINDUCTOR_CACHE_DIR": tmp_path, "ATEN_CPU_CAPABILITY": "default"},
        deadline=280,
    )


class Layer(torch.nn.Module):
    def __init__(self, comm):
        super().__init__()
        self.comm, self.weight = comm, torch.nn.Parameter(torch.full((3,), comm.rank + 1.0))

    def forward(self, x):
        self.comm.broadcast(self.weight, 1)
        hidden = x * self.weight
        self.comm.all_reduce(hidden)
        return hidden.square().sum()


class SumsGradients(torch.autograd.Function):
    @staticmethod
    def forward(context, x, comm):
        context.comm, y = comm, x.clone()
        comm.all_reduce(y, "max")
        return y

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        context.comm.all_reduce(gradient)
        return gradient, None


@pytest.mark.slow
@on_ranks(2, deadline=200)
def test_gradients_are_those_of_eager_mode(rank):
    comm = init_device_mesh("cpu", (2,), timeout=150).comm()

    def gradients(wrap):
        layer, x = Layer(comm), (torch.arange(3.0) + rank).requires_grad_()
        loss = wrap(layer)(x) + wrap(lambda x: SumsGradients.apply(x * x, comm).sin().sum())(x)
        made = x * 2
        wrap(lambda t: comm.all_reduce(t))(made)
        (loss + made.square().sum()).backward()
        return loss, layer.weight, layer.weight.grad, x.grad

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = gradients(compiled)
        (warning,) = [w for w in caught if "Gradients do not flow" in str(w.message)]
    assert (warning.filename, warning.lineno) == (
        __file__,
        Layer.forward.__code__.co_firstlineno + 3,
    )
    torch.testing.assert_close(found, gradients(lambda function: function))


@on_ranks(2, deadline=200)
def test_code_with_graph_breaks(rank):
    comm = init_device_mesh("cpu", (2,), timeout=150).comm()

    def broken(x):
        first, second = x.detach() + 1, x.detach() + 2
        work = comm.all_reduce(first, async_op=True)
        ranks = comm.all_gather_object(rank)
        work.wait()
        return first + sum(ranks) + x * x, second, comm.all_reduce(second, async_op=True)

    def results(function):
        x = torch.full((2,), rank + 1.0, requires_grad=True)
        total, second, work = function(x)
        assert isinstance(work, meshcore.Work)
        work.wait()
        total.sum().backward()
        return total, second, x.grad

    torch.testing.assert_close(results(compiled(broken, fullgraph=False)), results(broken))


@on_ranks(2, deadline=200)
def test_a_checkpoint_repeats_no_call(rank):
    comm = init_device_mesh("cpu", (2,), timeout=150).comm()

    def block(x):
        y = x * x
        comm.broadcast(y, 0)  # Only rank 1's backward pass needs its result.
        return y.sin()

    def gradient(function, **how):
        x = torch.full((2,), rank + 1.0, requires_grad=True)
        function(lambda x: checkpoint(block, x, use_reentrant=False, **how))(x).sum().backward()
        return x.grad

    selective = partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE
    )
    for how in ({}, {"context_fn": selective}):
        torch.testing.assert_close(gradient(compiled, **how), gradient(lambda function: function))


BAD_CALLS = [
    lambda c, x: c.all_reduce(x, "mean"),
    lambda c, x: c.all_reduce(x, dist.ReduceOp.BOR),
    lambda c, x: c.all_reduce(x, "band", async_op=True).wait(),
    lambda c, x: c.all_reduce(x[:1].expand(3)),
    lambda c, x: c.all_reduce([x]),
    lambda c, x: c.broadcast(x, 4),
    lambda c, x: c.send(x, True),
    lambda c, x: c.gather(None, x, 0),
    lambda c, x: c.all_gather(x.new_empty(7), x),
    lambda c, x: c.all_to_all(x.clone(), x, [1, 2], [1, 1]),
]


@on_ranks(1, deadline=200)
def test_errors_are_those_of_eager_mode(rank):
    mesh = init_device_mesh("cpu", (1,))

    def error_of(function):
        with pytest.raises(MeshcoreError) as caught:
            function(mesh.comm(), torch.ones(2))
        return caught.type, str(caught.value)

    for call in BAD_CALLS:
        assert error_of(compiled(call)) == error_of(call)

    def misnamed(_, x):
        mesh.comm("tp").all_reduce(x)

    assert error_of(compiled(misnamed, fullgraph=False)) == error_of(misnamed)


@pytest.mark.slow
@on_ranks(2, deadline=200)
def test_a_call_never_runs_on_another_group(rank):
    @compiled
    def given(comm, x):
        comm.all_reduce(x)

    @compiled
    def looked_up(mesh, x):
        mesh.comm("dp").all_reduce(x)
        mesh["tp"].comm().all_reduce(x)
        mesh.comm().all_reduce(x)
        return x + mesh.comm("dp").size

    for shape in ((2, 1), (2, 1), (1, 2)):  # The second world's groups have the first's names.
        meshcore.shutdown()
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"), timeout=150)
        assert looked_up(mesh, torch.ones(1)).item() == 4 + shape[0]
        for dim, size in zip(("dp", "tp"), shape, strict=True):
            x = torch.ones(1)
            given(mesh.comm(dim), x)
            assert x.item() == size
    comm = mesh.comm("tp")
    mesh.abort()
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(ClosedError, match="tp"):
        given(comm, x)


@on_ranks(1, deadline=200)
def test_equal_meshes_with_other_flattened_dimensions(rank):
    world = World.simulated(6)
    world.install()
    size_of = compiled(lambda mesh, x: x + mesh.comm("part").size)
    for dims, size in ((("a", "b"), 2), (("b", "c"), 3)):
        mesh = init_device_mesh("cpu", (2, 1, 3), mesh_dim_names=("a", "b", "c"), world=world)
        mesh[dims].flatten("part")
        assert size_of(mesh, torch.zeros(1)).item() == size
