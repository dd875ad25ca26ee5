"""One operation at one size: its tensors, its expected result, and its bus bandwidth factor."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

#: Values repeat after this many elements. It is prime, so a misplaced chunk gives wrong values.
_PERIOD = 61


@dataclass(frozen=True)
class Case:
    """As in nccl-tests, `nbytes` is the size of the larger tensor. Member 0 is the root."""

    operation: str
    nbytes: int
    rank: int
    size: int
    t: Tensor
    out: Tensor

    @classmethod
    def make(
        cls, operation: str, nbytes: int, rank: int, size: int, device: torch.device
    ) -> "Case":
        is_split = operation in ("all_gather", "gather", "reduce_scatter", "scatter", "all_to_all")
        parts = size if is_split else 1
        part = 0 if operation == "barrier" else max(nbytes // 4 // parts, 1)
        whole = part * parts
        t = torch.zeros(part if operation.endswith("gather") else whole, device=device)
        in_place = operation in ("all_reduce", "reduce", "broadcast")
        out = t if in_place else t.new_zeros(part if operation.endswith("scatter") else whole)
        return cls(operation, 4 * whole, rank, size, t, out)

    @property
    def bus_factor(self) -> float:
        """nccl-tests' ratio of bus bandwidth to algorithm bandwidth."""
        others = (self.size - 1) / self.size
        if self.operation in ("broadcast", "reduce", "send", "sendrecv"):
            return 1.0
        return 2 * others if self.operation == "all_reduce" else others

    @property
    def partner(self) -> int:
        """This member's ping-pong peer. In a group of odd size, the last member is its own."""
        return min(self.rank ^ 1, self.size - 1)

    def through(self, comm: Any) -> Callable[[], object]:
        """The call on a `Communicator`."""
        if self.operation == "send":
            return self.ping_pong(comm.send, comm.recv)
        t, out, rank, size = self.t, self.out, self.rank, self.size
        arguments = {
            "barrier": (),
            "all_reduce": (t,),
            **dict.fromkeys(("reduce", "broadcast"), (t, 0)),
            **dict.fromkeys(("gather", "scatter"), (out, t, 0)),
            "sendrecv": (out, t, (rank + 1) % size, (rank - 1) % size),
        }
        return partial(getattr(comm, self.operation), *arguments.get(self.operation, (out, t)))

    def ping_pong(self, send: Any, recv: Any) -> Callable[[], object]:
        if self.partner == self.rank:
            return partial(self.out.copy_, self.t)
        first, second = partial(send, self.t, self.partner), partial(recv, self.out, self.partner)
        if self.rank > self.partner:
            first, second = second, first
        return lambda: (first(), second())

    def count_wrong(self, call: Callable[[], object]) -> int:
        """Make the call on known values, and count the wrong elements on this rank."""
        self.out.fill_(-1)
        self.t.copy_(self._input_of(self.rank))
        call()
        expected = self._expected()
        wrong = 0 if expected is None else int((self.out != expected).sum())
        self.t.zero_()  # Repeated sums then stay finite.
        return wrong

    def _input_of(self, member: int) -> Tensor:
        period = torch.arange(_PERIOD, device=self.t.device).float() + member
        return period.repeat(len(self.t) // _PERIOD + 1)[: len(self.t)]

    def _expected(self) -> Tensor | None:
        operation, rank, size = self.operation, self.rank, self.size
        if operation == "barrier" or (rank and operation in ("reduce", "gather")):
            return None
        first = self._input_of(0)
        if operation in ("reduce_scatter", "scatter", "all_to_all"):
            first = first.chunk(size)[rank]
        if "reduce" in operation:
            return first * size + sum(range(size))
        if operation in ("all_gather", "gather", "all_to_all"):
            return torch.cat([first + member for member in range(size)])
        source = {"send": self.partner, "sendrecv": (rank - 1) % size}.get(operation, 0)
        return first + source
