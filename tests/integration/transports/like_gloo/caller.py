"""`Caller`: makes one rank's arguments for one case on one group, and records the results."""

import random
import time

import torch
import torch.distributed as dist

from integration.transports.like_gloo.cases import OWNERS, TIMEOUT
from integration.transports.like_gloo.compare import ANYTHING, snapshot


class Caller:
    """The `c` of every form. `c.rng` gives the same values on all ranks and backends."""

    def __init__(self, case, backend, group, store):
        self.case, self.backend, self.group, self._store = case, backend, group, store
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.rng = random.Random(case.seed)
        self.root = self.rng.randrange(self.size)
        self.is_root = self.rank == self.root
        self.next, self.previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        self.shape, self.op = case.shape, getattr(dist.ReduceOp, case.op)
        self.async_op = case.ending != "blocking"
        #: Cleared on a rank whose tensors the call may leave in any state.
        self.defined = True
        self.groups, self._tensors = [], []

    def find(self, name):
        owner, attribute = name.split(".")
        return getattr(self.group if owner == "group" else OWNERS[owner], attribute)

    def values(self, shape=None, rank=None):
        """Small whole numbers, so that the order of a reduction does not change its result."""
        seed = self.rng.getrandbits(32) + (self.rank if rank is None else rank)
        generator, dtype = torch.Generator().manual_seed(seed), self.case.dtype
        shape = self.shape if shape is None else shape
        if dtype.is_complex:
            pairs = torch.randint(-3, 5, (*shape, 2), generator=generator, dtype=torch.float32)
            return torch.view_as_complex(pairs).clone()
        if dtype == torch.bool:
            low, high = 0, 2
        else:
            low, high = (-3, 5) if dtype.is_signed else (0, 5)
        return torch.randint(low, high, shape, generator=generator, dtype=dtype)

    def tensor(self, shape=None):
        """An input or an output, in the case's layout. Its final state is compared."""
        t = self.laid_out(self.values(shape))
        self._tensors.append(t)
        return t

    def tensors(self, shape=None):
        """One for each rank."""
        return [self.tensor(shape) for _ in range(self.size)]

    def at_root(self):
        tensors = self.tensors()
        return tensors if self.is_root else None

    def joined(self, shape=None):
        """As large as one tensor for each rank, concatenated."""
        rows, *rest = (self.shape if shape is None else shape) or (1,)
        return self.tensor((rows * self.size, *rest))

    def out(self, tensors):
        """Gloo's copies into outputs are seen by autograd, so they may not require grad."""
        if isinstance(tensors, torch.Tensor):
            return tensors.requires_grad_(self.case.context == "no_grad" and tensors.requires_grad)
        return tensors and [self.out(t) for t in tensors]

    def several_shapes(self):
        return [self.shape, *self.rng.sample([(1,), (5,), (2, 3), (4, 1, 2)], 2)]

    def counts(self):
        """How many rows each rank sends to each rank, as `counts[source][destination]`."""
        return [self.rng.choices([0, 1, 2, 5], k=self.size) for _ in range(self.size)]

    def laid_out(self, values):
        layout, t = self.case.layout, values.clone()
        if layout == "offset":
            t = values.new_zeros(values.numel() + 3)[3:].view(values.shape).copy_(values)
        elif layout == "transposed" and values.dim() > 1:
            t = values.transpose(0, -1).contiguous().transpose(0, -1)
        elif layout == "strided":
            t = values.new_zeros(*values.shape, 2)[..., 1].copy_(values)
        wanted = self.case.context in ("requires_grad", "no_grad") and t.is_floating_point()
        return t.detach().requires_grad_(wanted)

    def options(self, kind, **fields):
        options = getattr(torch._C._distributed_c10d, f"{kind}Options")()
        for name, value in {**fields, "asyncOp": self.async_op}.items():
            if hasattr(options, name) or name != "asyncOp":
                setattr(options, name, value)
        return options

    def new_group(self, ranks=None, timeout=TIMEOUT):
        group = dist.new_group(ranks, timeout, self.backend)
        self.groups.append(group)
        return group

    def announce(self, event):
        self._store.set(event, "")

    def wait_for(self, *events):
        """Orders the ranks without using the group under test."""
        self._store.wait(list(events), TIMEOUT)

    def observe(self):
        modes = {"inference": torch.inference_mode, "no_grad": torch.no_grad}
        with modes.get(self.case.context, torch.enable_grad)():
            seen = {"returned": self.case.form.function(self)}
            if isinstance(seen["returned"], dist.Work):
                seen = self._end([seen.pop("returned")])
            if not self.defined:
                return seen.keys() - {"result", "future"}
            return snapshot({**seen, "tensors": self._tensors})

    def finish(self, works):
        """Finish the works as `case.ending` says, for a form that checks its outputs itself."""
        works[:] = filter(None, works)
        while works:
            self._end([works.pop()])

    def _end(self, held):
        """`held` has the only reference to the work, so that it can be dropped."""
        ending, on_gloo = self.case.ending, self.backend == "gloo"
        if ending in ("unawaited", "dropped"):
            if on_gloo:  # Its reduce-scatter fills the output only in wait().
                held[0].wait()
            elif ending == "dropped":
                held.clear()
            dist.barrier(self.group)
            return {}
        (work,) = held
        if ending == "future":
            future = self._if_gloo_can(lambda: snapshot(work.get_future().wait()))
            if future is ANYTHING:
                work.wait()
            return {"future": future}
        if ending == "polled":
            if on_gloo:  # Its reduce-scatter never reports that it has completed.
                work.wait()
            while not on_gloo and not work.is_completed():
                time.sleep(0.0002)
            return {}
        return {
            "wait": work.wait(),
            "is_completed": work.is_completed() or (on_gloo and ANYTHING),
            "result": self._if_gloo_can(work.result),
        }

    def _if_gloo_can(self, ask):
        try:
            return ask()
        except RuntimeError:
            if self.backend != "gloo":
                raise
            return ANYTHING
