"""Forms that, on some release, only NCCL accepts. Each returns its actual and expected result."""

from functools import reduce

import torch
import torch.distributed as dist

from integration.transports.like_gloo.cases import (
    DTYPES,
    FLOATS,
    INTEGERS,
    LAYOUTS,
    WITH_ROWS,
    Forms,
)

FORMS = Forms(computed=True, draws=8)
form = FORMS.calling
_ROWS = ((), (1,), (2, 3), (3000,))
_COMBINE = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def _of_each_rank(c, shape=None):
    return [c.values(shape, rank) for rank in range(c.size)]


@form("dist.all_gather", shapes=_ROWS, layouts=LAYOUTS)
def uneven_all_gather(c, call):
    given = [c.values((rows, *c.shape), 0) for rows in c.counts()[0]]
    outs = [c.tensor(t.shape) for t in given]
    c.finish([call(outs, c.laid_out(given[c.rank]), c.group, c.async_op)])
    return outs, given


@form("dist.reduce_scatter", shapes=_ROWS, layouts=LAYOUTS, dtypes=(*FLOATS, *INTEGERS))
def uneven_reduce_scatter(c, call):
    given = [_of_each_rank(c, (rows, *c.shape)) for rows in c.counts()[0]]
    out, parts = c.tensor(given[c.rank][0].shape), [c.laid_out(part[c.rank]) for part in given]
    c.finish([call(out, parts, c.op, c.group, c.async_op)])
    return out, reduce(_COMBINE[c.case.op], given[c.rank])


@form("dist.all_gather_into_tensor")
def stacked_all_gather(c, call):
    given, out = _of_each_rank(c), c.tensor((c.size, *c.shape))
    c.finish([call(out, c.laid_out(given[c.rank]), c.group, c.async_op)])
    return out, torch.stack(given)


@form("dist.reduce_scatter_tensor", dtypes=(*FLOATS, *INTEGERS))
def stacked_reduce_scatter(c, call):
    given, out = _of_each_rank(c, (c.size, *c.shape)), c.tensor()
    c.finish([call(out, c.laid_out(given[c.rank]), c.op, c.group, c.async_op)])
    return out, reduce(_COMBINE[c.case.op], given)[c.rank]


@form("dist.gather_single", "dist.gather_into_tensor", dtypes=DTYPES[:-1], draws=6)
def into_one_tensor(c, call):
    given, out = _of_each_rank(c), c.tensor((c.size, *c.shape))
    t = c.laid_out(given[c.rank])
    c.finish([call(t, out if c.is_root else None, c.root, c.group, c.async_op)])
    return (out, torch.stack(given)) if c.is_root else (t, given[c.rank])


@form("group.gather_single", "group.gather_into_tensor", dtypes=DTYPES[:-1], draws=3)
def into_one_tensor_by_the_method(c, call):
    given, out = _of_each_rank(c), c.tensor((c.size if c.is_root else 0, *c.shape))
    t = c.laid_out(given[c.rank])
    c.finish([call(out, t, c.options("Gather", rootRank=c.root))])
    return (out, torch.stack(given)) if c.is_root else (t, given[c.rank])


def _exchange(c, start):
    counts = c.counts() if c.rng.random() < 0.7 else [[2] * c.size] * c.size
    given = [[c.values((rows, *c.shape), 0) for rows in row] for row in counts]
    expected = [row[c.rank] for row in given]
    outs = [c.tensor(t.shape) for t in expected]
    c.finish([start(outs, list(map(c.laid_out, given[c.rank])))])
    return outs, expected


@form("dist.all_to_all", shapes=_ROWS)
def lists(c, call):
    return _exchange(c, lambda outs, parts: call(outs, parts, c.group, c.async_op))


@form("group.alltoall", shapes=_ROWS, dtypes=DTYPES[:-1], draws=6)
def lists_to_the_method(c, call):
    return _exchange(c, call)


def _scaled(c, op, divisor):
    """Multiples of the group's size, so that a mean is exact."""
    given = [t * c.size for t in _of_each_rank(c, (c.size * c.shape[0], *c.shape[1:]))]
    whole, t, out = sum(given) / divisor, c.laid_out(given[c.rank]), c.tensor()
    part, how = whole.tensor_split(c.size)[c.rank], c.rng.randrange(4)
    if how == 0:
        c.finish([dist.all_reduce(t, op, c.group, c.async_op)])
        return t, whole
    if how == 1:
        c.finish([dist.reduce(t, c.root, op, c.group, c.async_op)])
        return (t, whole) if c.is_root else (None, None)
    if how == 2:
        c.finish([dist.reduce_scatter_tensor(out, t, op, c.group, c.async_op)])
    else:
        parts = list(t.tensor_split(c.size))
        c.finish([dist.reduce_scatter(out, parts, op, c.group, c.async_op)])
    return [out, t], [part, given[c.rank]]


@FORMS.scenario(dtypes=FLOATS, shapes=WITH_ROWS, draws=12)
def average(c):
    return _scaled(c, dist.ReduceOp.AVG, c.size)


@FORMS.scenario(dtypes=FLOATS, shapes=WITH_ROWS, draws=12)
def premultiplied_sum(c):
    factor = c.rng.choice([0.5, torch.tensor([0.5], dtype=c.case.dtype)])
    return _scaled(c, dist._make_nccl_premul_sum(factor), 2)
