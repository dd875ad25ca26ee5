"""The collectives of torch.distributed. `Caller` finishes a returned work as the case says."""

import torch
import torch.distributed as dist

from integration.transports.like_gloo.cases import (
    DENSE,
    DTYPES,
    LAYOUTS,
    UNRECORDED,
    WITH_ROWS,
    Forms,
)

FORMS = Forms(draws=6)
form = FORMS.calling
_GATHERS = ("dist.all_gather_into_tensor", "dist.all_gather_single")
_SCATTERS = ("dist.reduce_scatter_tensor", "dist.reduce_scatter_single")


@form("dist.barrier", draws=6)
def barrier(c, call):
    return call(c.group, c.async_op)


@form("dist.broadcast", layouts=DENSE, draws=10)
def broadcast(c, call):
    return call(c.tensor(), c.root, c.group, c.async_op)


@form("dist.all_reduce", layouts=DENSE, draws=40)
def all_reduce(c, call):
    return call(c.tensor(), c.op, c.group, c.async_op)


@form("dist.reduce", layouts=DENSE, draws=10)
def reduce(c, call):
    c.defined = c.is_root
    return call(c.tensor(), c.root, c.op, c.group, c.async_op)


@form("dist.all_gather", layouts=LAYOUTS, draws=10)
def all_gather(c, call):
    return call(c.out(c.tensors()), c.tensor(), c.group, c.async_op)


@form(*_GATHERS, "dist._all_gather_base", contexts=UNRECORDED, draws=6)
def concatenated(c, call):
    return call(c.out(c.joined()), c.tensor(c.shape or (1,)), c.group, c.async_op)


@form(_GATHERS[0], shapes=WITH_ROWS, contexts=("plain", "inference"), draws=6)
def from_a_part_of_the_output(c, call):
    whole = c.joined()
    return call(whole, whole.tensor_split(c.size)[c.rank], c.group, c.async_op)


@form("dist.gather", layouts=LAYOUTS, dtypes=DTYPES[:-1])
def gather(c, call):
    return call(c.tensor(), c.out(c.at_root()), c.root, c.group, c.async_op)


@form("dist.scatter")
def scatter(c, call):
    return call(c.tensor(), c.at_root(), c.root, c.group, c.async_op)


@form("dist.reduce_scatter", layouts=DENSE, draws=10)
def reduce_scatter(c, call):
    return call(c.out(c.tensor()), c.tensors(), c.op, c.group, c.async_op)


@form(*_SCATTERS, "dist._reduce_scatter_base", shapes=WITH_ROWS)
def from_concatenated(c, call):
    return call(c.out(c.tensor()), c.joined(), c.op, c.group, c.async_op)


@form(_SCATTERS[0], shapes=WITH_ROWS, contexts=("plain", "inference"), draws=6)
def into_a_part_of_the_input(c, call):
    whole = c.laid_out(c.values((c.size * c.shape[0], *c.shape[1:])))
    part = whole.tensor_split(c.size)[c.rank]
    c.finish([call(part, whole, c.op, c.group, c.async_op)])
    return part


@form("dist.all_to_all_single")
def even(c, call):
    return call(c.joined(), c.joined(), group=c.group, async_op=c.async_op)


@form("dist.all_to_all_single", shapes=((), (1,), (2, 3), (3000,)))
def uneven(c, call):
    counts = c.counts()
    incoming, outgoing = [row[c.rank] for row in counts], counts[c.rank]
    out, t = c.tensor((sum(incoming), *c.shape)), c.tensor((sum(outgoing), *c.shape))
    return call(out, t, incoming, outgoing, c.group, c.async_op)


@form("dist.all_reduce_coalesced", layouts=LAYOUTS)
def all_reduce_coalesced(c, call):
    tensors = c.out([c.tensor(shape) for shape in c.several_shapes()])
    returned = call(tensors, c.op, c.group, c.async_op)
    return returned and returned.wait()


@form("dist.all_gather_coalesced", layouts=LAYOUTS)
def all_gather_coalesced(c, call):
    shapes = c.several_shapes()
    outs = c.out([[c.tensor(shape) for shape in shapes] for _ in range(c.size)])
    returned = call(outs, [c.tensor(shape) for shape in shapes], c.group, c.async_op)
    return returned and returned.wait()


@form("dist._coalescing_manager", shapes=WITH_ROWS, endings=("blocking", "awaited"), draws=10)
def coalescing(c, call):
    add = c.rng.choice(
        [
            lambda shape: dist.all_reduce(c.out(c.tensor(shape)), c.op, c.group),
            lambda shape: dist.all_gather_into_tensor(
                c.out(c.joined(shape)), c.tensor(shape), c.group
            ),
            lambda shape: dist.reduce_scatter_tensor(
                c.out(c.tensor(shape)), c.joined(shape), c.op, c.group
            ),
        ]
    )
    with call(c.group, async_ops=c.async_op) as manager:
        for shape in c.several_shapes():
            add(shape)
    manager.wait()


@form("dist._broadcast_coalesced", layouts=LAYOUTS, contexts=("plain", "inference"), draws=6)
def in_buckets(c, call):
    tensors = [c.tensor(shape) for shape in c.several_shapes()]
    other = torch.full((3,), c.rank, dtype=torch.int32)
    call(c.group, [*tensors, other], c.rng.choice([16, 2**20]), c.root)
    return other


@form("dist._verify_params_across_processes", draws=2)
def equal_parameters(c, call):
    return call(c.group, [c.tensor(shape) for shape in c.several_shapes()], None)


def _sparse(c):
    """With repeated indices, and on some ranks with none."""
    count = c.rng.choices([0, 1, 4, 9], k=c.size)[c.rank]
    sparse_shape = c.rng.choice([(6,), (3, 4)])
    generator = torch.Generator().manual_seed(c.rng.getrandbits(32) + c.rank)
    indices = torch.stack([torch.randint(n, (count,), generator=generator) for n in sparse_shape])
    t = torch.sparse_coo_tensor(indices, c.values((count, *c.shape)), (*sparse_shape, *c.shape))
    return t.coalesce() if c.rng.random() < 0.3 else t


@form("dist.all_reduce", dtypes=(*DTYPES[:2], torch.int64), shapes=((), (3,), (2, 2)), draws=10)
def sparse(c, call):
    t = _sparse(c)
    work = call(t, group=c.group, async_op=c.async_op)
    if c.case.ending == "future":  # Where DDP takes the sum from.
        return work.get_future().wait(), t
    if c.case.ending == "awaited":
        return work.wait(), work.result(), t
    works, work = [work], None
    c.finish(works)
    return t


@FORMS.scenario(endings=("awaited", "unawaited", "dropped"), dtypes=DTYPES[:-1], draws=6)
def many_in_flight_and_a_blocking_one(c):
    starts = [all_reduce, broadcast, all_gather, gather, scatter, even]
    calls = [dist.all_reduce, dist.broadcast, dist.all_gather, dist.gather, dist.scatter]
    pairs = list(zip(starts, [*calls, dist.all_to_all_single], strict=True))
    works = [start(c, call) for start, call in c.rng.choices(pairs, k=6)]
    dist.all_reduce(c.tensor(), c.op, c.group)
    c.finish(works)


@FORMS.scenario(shapes=WITH_ROWS, draws=3)
def with_inputs_that_nobody_keeps(c):
    """The others start late, so that the root's inputs are freed before they are read."""
    if not c.is_root:
        c.wait_for("freed")
    shape = (c.size * c.shape[0], *c.shape[1:])
    dist.all_gather(c.out(c.tensors()), c.values(), c.group, async_op=True)
    dist.all_to_all_single(c.joined(), c.values(shape), group=c.group, async_op=True)
    overwriting = [c.values(), c.values(shape)]
    c.announce("freed")
    dist.barrier(c.group)
    return overwriting


def _object(c):
    choices = [None, "", {"rank": c.rank}, "x" * 5000 * c.rank, [c.rank, torch.arange(c.rank)]]
    return c.rng.choices(choices, k=c.size)[c.rank]


_OF_OBJECTS = {"draws": 3, "endings": ("blocking",)}


@form("dist.all_gather_object", **_OF_OBJECTS)
def all_gather_object(c, call):
    found = [0] * c.size
    return call(found, _object(c), c.group), found


@form("dist.gather_object", **_OF_OBJECTS)
def gather_object(c, call):
    found = [0] * c.size if c.is_root else None
    return call(_object(c), found, c.root, c.group), found


@form("dist.broadcast_object_list", **_OF_OBJECTS)
def broadcast_object_list(c, call):
    found = [_object(c) for _ in range(c.rng.randint(1, 3))]
    return call(found, c.root, c.group), found


@form("dist.scatter_object_list", **_OF_OBJECTS)
def scatter_object_list(c, call):
    found, given = [0], [_object(c) for _ in range(c.size)]
    return call(found, given if c.is_root else None, c.root, c.group), found
