"""The methods of ProcessGroup, in each overload."""

from integration.transports.like_gloo.cases import DTYPES, TIMEOUT, UNRECORDED, WITH_ROWS, Forms

# torch.distributed views complex tensors as real ones before it calls these.
FORMS = Forms(draws=6, sizes=(3,), dtypes=DTYPES[:-1])
form = FORMS.calling


def _timeout(c):
    return c.rng.choice([{}, {"timeout": TIMEOUT}])


@form("group.barrier")
def barrier(c, call):
    return call(c.options("Barrier")) if c.rng.random() < 0.5 else call(**_timeout(c))


@form("group.broadcast")
def broadcast_with_options(c, call):
    return call([c.tensor()], c.options("Broadcast", rootRank=c.root))


@form("group.broadcast", draws=3, contexts=("plain", "inference"))
def broadcast_from_the_second_tensor(c, call):
    return call([c.tensor(), c.tensor()], c.options("Broadcast", rootRank=c.root, rootTensor=1))


@form("group.broadcast")
def broadcast_a_tensor(c, call):
    return call(c.tensor(), root=c.root, **_timeout(c))


@form("group.allreduce")
def allreduce_with_options(c, call):
    return call([c.tensor()], c.options("Allreduce", reduceOp=c.op, timeout=TIMEOUT))


@form("group.allreduce", draws=3)
def allreduce_with_defaults(c, call):
    return call(c.rng.choice([lambda t: t, lambda t: [t]])(c.tensor()))


@form("group.allreduce")
def allreduce_a_list(c, call):
    return call([c.tensor()], c.op, **_timeout(c))


@form("group.allreduce", draws=3, shapes=((1,), (2, 3)), dtypes=DTYPES[4:6])
def allreduce_across_two_tensors_of_each_rank(c, call):
    return call([c.tensor(), c.tensor()])


@form("group.allreduce")
def allreduce_a_tensor(c, call):
    return call(c.tensor(), op=c.op, **_timeout(c))


@form("group.allreduce_coalesced")
def allreduce_coalesced(c, call):
    tensors = c.out([c.tensor(shape) for shape in c.several_shapes()])
    return call(tensors, c.options("AllreduceCoalesced", reduceOp=c.op))


@form("group.reduce")
def reduce_with_options(c, call):
    c.defined = c.is_root
    return call([c.tensor()], c.options("Reduce", reduceOp=c.op, rootRank=c.root))


@form("group.reduce")
def reduce_a_tensor(c, call):
    c.defined = c.is_root
    return call(c.tensor(), c.root, c.op, **_timeout(c))


@form("group.allgather")
def allgather_with_options(c, call):
    return call([c.out(c.tensors())], [c.tensor()], c.options("Allgather"))


@form("group.allgather")
def allgather_a_tensor(c, call):
    return call(c.out(c.tensors()), c.tensor(), **_timeout(c))


@form("group._allgather_base", "group.all_gather_single", shapes=WITH_ROWS, contexts=UNRECORDED)
def concatenated(c, call):
    return call(c.out(c.joined()), c.tensor())


@form("group.allgather_coalesced")
def allgather_coalesced(c, call):
    shapes = c.several_shapes()
    outs = [[c.tensor(shape) for shape in shapes] for _ in range(c.size)]
    return call(c.out(outs), [c.tensor(shape) for shape in shapes])


@form(
    "group.allgather_into_tensor_coalesced", "group.all_gather_single_coalesced", shapes=WITH_ROWS
)
def several_concatenated(c, call):
    shapes = c.several_shapes()
    return call(c.out([c.joined(s) for s in shapes]), [c.tensor(s) for s in shapes])


@form("group.gather")
def gather_with_options(c, call):
    outs = c.out(c.at_root())
    return call([outs] if outs else [], [c.tensor()], c.options("Gather", rootRank=c.root))


@form("group.gather")
def gather_a_tensor(c, call):
    return call(c.out(c.at_root()) or [], c.tensor(), c.root, **_timeout(c))


@form("group.scatter")
def scatter_with_options(c, call):
    parts = c.at_root()
    return call([c.tensor()], [parts] if parts else [], c.options("Scatter", rootRank=c.root))


@form("group.scatter")
def scatter_to_a_tensor(c, call):
    return call(c.tensor(), c.at_root() or [], c.root, **_timeout(c))


@form("group.reduce_scatter")
def reduce_scatter_with_options(c, call):
    return call([c.out(c.tensor())], [c.tensors()], c.options("ReduceScatter", reduceOp=c.op))


@form("group.reduce_scatter")
def reduce_scatter_to_a_tensor(c, call):
    return call(c.out(c.tensor()), c.tensors(), c.op, **_timeout(c))


@form("group._reduce_scatter_base", "group.reduce_scatter_single", shapes=WITH_ROWS)
def from_concatenated(c, call):
    return call(c.out(c.tensor()), c.joined(), c.options("ReduceScatter", reduceOp=c.op))


@form(
    "group.reduce_scatter_tensor_coalesced",
    "group.reduce_scatter_single_coalesced",
    shapes=WITH_ROWS,
)
def from_several_concatenated(c, call):
    shapes, options = c.several_shapes(), c.options("ReduceScatter", reduceOp=c.op)
    return call(c.out([c.tensor(s) for s in shapes]), [c.joined(s) for s in shapes], options)


@form("group.alltoall_base", "group.all_to_all_single")
def even_with_options(c, call):
    return call(c.joined(), c.joined(), [], [], c.options("AllToAll"))


@form("group.alltoall_base", "group.all_to_all_single", shapes=((), (2, 3)))
def uneven(c, call):
    counts = c.counts()
    coming, going = [row[c.rank] for row in counts], counts[c.rank]
    out, t = c.tensor((sum(coming), *c.shape)), c.tensor((sum(going), *c.shape))
    return call(out, t, coming, going, **_timeout(c))
