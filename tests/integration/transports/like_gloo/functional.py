"""The forms that return new tensors, and their gradients."""

import torch
import torch.distributed._functional_collectives as funcol

from integration.transports.like_gloo.cases import DTYPES, FLOATS, LAYOUTS, Forms

_SHAPES = ((1,), (7,), (2, 3), (3, 1, 2), (0,), (40, 33))
FORMS = Forms(draws=4, sizes=(2,), shapes=_SHAPES, dtypes=DTYPES[:-1], endings=("awaited",))
form = FORMS.calling
_WITH_GRADIENTS = {"dtypes": FLOATS, "contexts": ("requires_grad",), "draws": 3}
_WITHOUT = {"contexts": ("plain", "inference")}


def _awaited(c, found):
    if isinstance(found, list | tuple):
        return [_awaited(c, t) for t in found]
    # Any use of the result waits for it too.
    return funcol.wait_tensor(found).clone() if c.rng.random() < 0.5 else found.clone()


def _with_gradients(c, inputs, outputs):
    outputs = _awaited(c, outputs if isinstance(outputs, list | tuple) else [outputs])
    torch.autograd.backward(outputs, [c.values(t.shape) for t in outputs])
    return outputs, [None if t.grad is None else t.grad + 0 for t in inputs]


def _splits(c):
    counts = c.counts()
    return [row[c.rank] for row in counts], counts[c.rank]


def _dimension(c):
    """One to scatter along, and a tensor that divides along it."""
    shape = [max(n, 1) for n in c.shape]
    dimension = c.rng.randrange(len(shape))
    shape[dimension] *= c.size
    return dimension, c.tensor(shape)


@form("funcol.broadcast", layouts=LAYOUTS, **_WITHOUT)
def broadcast(c, call):
    return _awaited(c, call(c.tensor(), c.root, c.group))


@form("funcol.all_reduce", layouts=LAYOUTS, draws=12, **_WITHOUT)
def all_reduce(c, call):
    return _awaited(c, call(c.tensor(), c.case.op.lower(), c.group))


@form("funcol.all_reduce", **_WITHOUT)
def never_awaited(c, call):
    call(c.tensor(), "sum", c.group)
    return _awaited(c, call(c.tensor(), "max", c.group))


@form("funcol.all_gather_tensor", "funcol.all_gather_single", layouts=LAYOUTS, **_WITHOUT)
def all_gather(c, call):
    dimension, t = _dimension(c)
    return _awaited(c, call(t, dimension, c.group))


@form("funcol.reduce_scatter_tensor", "funcol.reduce_scatter_single", layouts=LAYOUTS, **_WITHOUT)
def reduce_scatter(c, call):
    dimension, t = _dimension(c)
    return _awaited(c, call(t, c.case.op.lower(), dimension, c.group))


@form("funcol.all_reduce_coalesced", **_WITHOUT)
def all_reduce_coalesced(c, call):
    tensors = [c.tensor(shape) for shape in c.several_shapes()]
    return _awaited(c, call(tensors, c.case.op.lower(), c.group))


@form("funcol.all_gather_into_tensor_coalesced", "funcol.all_gather_single_coalesced", **_WITHOUT)
def all_gather_coalesced(c, call):
    return _awaited(c, call([c.tensor(shape) for shape in c.several_shapes()], c.group))


@form(
    "funcol.reduce_scatter_tensor_coalesced", "funcol.reduce_scatter_single_coalesced", **_WITHOUT
)
def reduce_scatter_coalesced(c, call):
    tensors = [c.joined(shape) for shape in c.several_shapes()]
    return _awaited(c, call(tensors, c.case.op.lower(), [0] * len(tensors), c.group))


@form("funcol.all_to_all_single", **_WITHOUT)
def all_to_all(c, call):
    coming, going = _splits(c)
    uneven = call(c.tensor((sum(going), *c.shape)), coming, going, c.group)
    return _awaited(c, [uneven, call(c.joined(), None, None, c.group)])


@form("funcol.permute_tensor", shapes=((1,), (7,)), **_WITHOUT)
def permute(c, call):
    return _awaited(c, call(c.tensor(), c.rng.sample(range(c.size), c.size), c.group))


@form(
    "funcol.all_gather_tensor_autograd",
    "funcol.all_gather_single_autograd",
    "funcol.all_gather_tensor",
    **_WITH_GRADIENTS,
)
def all_gather_and_back(c, call):
    dimension, t = _dimension(c)
    return _with_gradients(c, [t], call(t, dimension, c.group))


@form(
    "funcol.reduce_scatter_tensor_autograd",
    "funcol.reduce_scatter_single_autograd",
    "funcol.reduce_scatter_tensor",
    **_WITH_GRADIENTS,
)
def reduce_scatter_and_back(c, call):
    dimension, t = _dimension(c)
    return _with_gradients(c, [t], call(t, "sum", dimension, c.group))


@form("funcol.all_to_all_single_autograd", "funcol.all_to_all_single", **_WITH_GRADIENTS)
def all_to_all_and_back(c, call):
    coming, going = _splits(c)
    t = c.tensor((sum(going), *c.shape))
    return _with_gradients(c, [t], call(t, coming, going, c.group))


@form("funcol.all_reduce", **_WITH_GRADIENTS)
def all_reduce_and_back(c, call):
    t = c.tensor()
    return _with_gradients(c, [t], call(t, "sum", c.group))


@form("nn.broadcast", **_WITH_GRADIENTS)
def nn_broadcast(c, call):
    t = c.tensor()
    return _with_gradients(c, [t], call(t, c.root, c.group))


@form("nn.all_reduce", **_WITH_GRADIENTS)
def nn_all_reduce(c, call):
    t = c.tensor()
    return _with_gradients(c, [t], call(t, group=c.group))


@form("nn.reduce", **_WITH_GRADIENTS)
def nn_reduce(c, call):
    t = c.tensor()
    outputs, gradients = _with_gradients(c, [t], call(t, c.root, group=c.group))
    return outputs if c.is_root else None, gradients


@form("nn.all_gather", **_WITH_GRADIENTS)
def nn_all_gather(c, call):
    t = c.tensor()
    return _with_gradients(c, [t], call(t, c.group))


@form("nn.gather", **_WITH_GRADIENTS)
def nn_gather(c, call):
    t = c.tensor()
    return _with_gradients(c, [t], call(t, c.root, c.group))


@form("nn.scatter", **_WITH_GRADIENTS)
def nn_scatter(c, call):
    parts = c.tensors()
    return _with_gradients(c, parts, call(parts, c.root, c.group))


@form("nn.reduce_scatter", **_WITH_GRADIENTS)
def nn_reduce_scatter(c, call):
    parts = c.tensors()
    return _with_gradients(c, parts, call(c.values(), parts, group=c.group))


@form("nn.all_to_all", **_WITH_GRADIENTS)
def nn_all_to_all(c, call):
    parts = c.tensors()
    return _with_gradients(c, parts, call([c.values() for _ in parts], parts, c.group))


@form("nn.all_to_all_single", **_WITH_GRADIENTS)
def nn_all_to_all_single(c, call):
    coming, going = _splits(c)
    out, t = c.values((sum(coming), *c.shape)), c.tensor((sum(going), *c.shape))
    return _with_gradients(c, [t], call(out, t, coming, going, c.group))
