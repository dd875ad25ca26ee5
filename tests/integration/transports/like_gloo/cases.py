"""A form is one way to call torch.distributed. A case is a form with seeded arguments."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as differentiable

OWNERS = {"dist": dist, "group": dist.ProcessGroup, "funcol": funcol, "nn": differentiable}
#: How long a rank waits for a peer. A case that fails on one rank takes this long.
TIMEOUT = timedelta(seconds=4)

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *INTEGERS, torch.bool, torch.complex64)
WITH_ROWS = ((1,), (7,), (2, 3), (3, 1, 2), (0,), (2, 0), (40, 33), (70_001,))
SHAPES = ((), *WITH_ROWS)
DENSE = ("contiguous", "offset", "transposed")
LAYOUTS = (*DENSE, "strided")
ENDINGS = ("blocking", "awaited", "future", "polled", "unawaited", "dropped")
CONTEXTS = ("plain", "inference", "requires_grad", "no_grad")
#: Gloo cannot gather tensors that require grad into one tensor.
UNRECORDED = ("plain", "inference", "no_grad")


@dataclass(frozen=True)
class Form:
    name: str
    function: Callable
    #: What it calls, as in "dist.all_reduce".
    covers: tuple[str, ...]
    draws: int = 12
    dtypes: tuple = DTYPES
    shapes: tuple = SHAPES
    layouts: tuple = DENSE[:2]
    endings: tuple = ENDINGS
    contexts: tuple = CONTEXTS
    sizes: tuple = (2, 3)
    #: Gloo has no such form, so the function returns what it found and what it expected.
    computed: bool = False


def exists(name):
    owner, attribute = name.split(".")
    return hasattr(OWNERS[owner], attribute)


class Forms(list):
    def __init__(self, **defaults):
        self._defaults = defaults

    def calling(self, *names, **limits):
        """Add `function(c, call)` once for each of `names` that this torch has."""

        def add(function):
            for name in filter(exists, names):
                title = f"{name} ({function.__name__})"
                self._add(title, lambda c, n=name: function(c, c.find(n)), (name,), limits)
            return function

        return add

    def scenario(self, *covers, **limits):
        """Add `function(c)`, if this torch has all that it `covers`."""

        def add(function):
            if all(map(exists, covers)):
                self._add(function.__name__, function, covers, limits)
            return function

        return add

    def _add(self, name, function, covers, limits):
        self.append(Form(name, function, covers, **{**self._defaults, **limits}))


@dataclass(frozen=True)
class Case:
    form: Form
    seed: str
    dtype: torch.dtype
    shape: tuple
    layout: str
    ending: str
    context: str
    op: str

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        drawn = (dtype, list(self.shape), self.layout, self.op, self.ending, self.context)
        return " ".join(map(str, drawn))


def reductions(dtype):
    if dtype.is_complex:
        return ("SUM",)
    bitwise = ("BAND", "BOR", "BXOR") if dtype in INTEGERS else ()
    return ("SUM", "PRODUCT", "MIN", "MAX", *bitwise)


def draw(form, seed):
    """Random cases, in which each of a form's choices occurs once before any occurs twice."""
    rng = random.Random(f"{seed} {form.name}")

    def deck(choices):
        while True:
            yield from rng.sample(choices, len(choices))

    decks = map(deck, (form.dtypes, form.shapes, form.layouts, form.endings, form.contexts))
    ops = {dtype: deck(reductions(dtype)) for dtype in form.dtypes}
    return [
        Case(form, f"{seed} {form.name} {index}", dtype, *rest, next(ops[dtype]))
        for index, dtype, *rest in zip(range(form.draws), *decks, strict=False)
    ]
