"""Checks of each operation's values: every dtype and reduction, and awkward tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from meshcore import Communicator, UnsupportedError
from meshcore._comm.communicator import group_of
from meshcore.testing import _samples
from meshcore.testing._trial import Trial, require, require_same_bits

_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_LARGE = 1_000_003  # Elements: several MiB, and no multiple of a rank count or a chunk size.


@dataclass(frozen=True)
class _Case:
    operation: str
    comm: Communicator
    device: torch.device
    dtype: torch.dtype = torch.float32
    op: str = "sum"
    shape: tuple[int, ...] = (7,)
    strided: bool = False
    async_op: bool = False
    root: int = 0

    def __str__(self) -> str:
        words = [self.operation, *([f"({self.op})"] if self.operation in _REDUCING else [])]
        words += ["of", "strided" * self.strided, str(self.dtype), str(self.shape)]
        words += [f"among {self.comm.size} ranks", "with async_op" * self.async_op]
        return " ".join(filter(None, words))

    def input_of(self, member: int, *about: object, shape: Any = None) -> Tensor:
        make = _samples.operands if self.operation in _REDUCING else _samples.noise
        return make(shape or self.shape, self.dtype, self.operation, member, *about)

    def inputs(self, *about: object) -> list[Tensor]:
        return [self.input_of(member, *about) for member in range(self.comm.size)]

    def place(self, t: Tensor) -> Tensor:
        """A copy on the device. A strided one lies between elements that must stay untouched."""
        if not self.strided:
            return t.to(self.device, copy=True)
        return torch.stack([t, t], dim=-1).to(self.device)[..., 0]

    def blank(self, like: Tensor) -> Tensor:
        return self.place(_samples.noise(like.shape, self.dtype, "blank"))

    def call(self, *arguments: Any) -> None:
        tensors = [t for t in arguments if isinstance(t, Tensor) and self.strided and t.numel()]
        between = [t.as_strided(t.shape, t.stride(), t.storage_offset() + 1) for t in tensors]
        before = [t.clone() for t in between]
        work = getattr(self.comm, self.operation)(*arguments, async_op=self.async_op)
        if self.async_op:
            work.wait()
        for found, expected in zip(between, before, strict=True):
            require_same_bits(found, expected, f"{self}, outside the view")

    def expect(self, found: Tensor, expected: Tensor) -> None:
        if self.operation not in _REDUCING or not (self.op == "avg" or self.dtype.is_complex):
            require_same_bits(found, expected, str(self))
            return
        # Dividing before the sum is as good as after, and rounds otherwise.
        error = (found.cpu().to(torch.complex128) - expected.to(torch.complex128)).abs().max()
        require(error <= 4 * torch.finfo(self.dtype).eps, f"{self}: a value is off by {error:.3g}.")

    def expect_unchanged(self, found: Tensor, original: Tensor) -> None:
        require_same_bits(found, original, f"{self} changed its input")


def _all_reduce(case: _Case) -> None:
    t = case.place(case.input_of(case.comm.rank))
    case.call(t, case.op)
    case.expect(t, _samples.reduced(case.inputs(), case.op))


def _reduce(case: _Case) -> None:
    own = case.input_of(case.comm.rank)
    t = case.place(own)
    case.call(t, case.root, case.op)
    if case.comm.rank == case.root:
        case.expect(t, _samples.reduced(case.inputs(), case.op))
    else:
        case.expect_unchanged(t, own)


def _broadcast(case: _Case) -> None:
    t = case.place(case.input_of(case.comm.rank))
    case.call(t, case.root)
    case.expect(t, case.input_of(case.root))


def _two_sided(case: _Case, own: Tensor | None, expected: Tensor | None, *more: Any) -> None:
    t = None if own is None else case.place(own)
    out = None if expected is None else case.blank(expected)
    case.call(out, t, *more)
    if out is not None and expected is not None:
        case.expect(out, expected)
    if t is not None and own is not None:
        case.expect_unchanged(t, own)


def _all_gather(case: _Case) -> None:
    inputs = case.inputs()
    _two_sided(case, inputs[case.comm.rank], torch.stack(inputs))


def _gather(case: _Case) -> None:
    inputs, rank = case.inputs(), case.comm.rank
    _two_sided(case, inputs[rank], torch.stack(inputs) if rank == case.root else None, case.root)


def _scatter(case: _Case) -> None:
    parts, rank = case.inputs(), case.comm.rank
    _two_sided(case, torch.stack(parts) if rank == case.root else None, parts[rank], case.root)


def _reduce_scatter(case: _Case) -> None:
    rank = case.comm.rank
    own = torch.stack([case.input_of(rank, part) for part in range(case.comm.size)])
    _two_sided(case, own, _samples.reduced(case.inputs(rank), case.op), case.op)


def _all_to_all(case: _Case) -> None:
    rank, members = case.comm.rank, range(case.comm.size)
    own = torch.stack([case.input_of(rank, dst) for dst in members])
    _two_sided(case, own, torch.stack(case.inputs(rank)))

    def uneven(src: int, dst: int) -> Tensor:
        return case.input_of(src, dst, shape=((src + 2 * dst) % 3, *case.shape))

    outgoing, incoming = [uneven(rank, dst) for dst in members], [uneven(s, rank) for s in members]
    splits = [[len(part) for part in parts] for parts in (incoming, outgoing)]
    _two_sided(case, torch.cat(outgoing), torch.cat(incoming), *splits)


def _sendrecv(case: _Case) -> None:
    rank, size = case.comm.rank, case.comm.size
    dst, src = (rank + 1) % size, (rank - 1) % size
    _two_sided(case, case.input_of(rank), case.input_of(src), dst, src)


def _send_and_recv(case: _Case) -> None:
    rank, size = case.comm.rank, case.comm.size
    if rank > 0:
        t = case.blank(case.input_of(rank))
        replace(case, operation="recv").call(t, rank - 1)
        case.expect(t, case.input_of(rank - 1))
    if rank < size - 1:
        case.call(case.place(case.input_of(rank)), rank + 1)


OPERATIONS: dict[str, Callable[[_Case], None]] = {
    "send": _send_and_recv,
    "sendrecv": _sendrecv,
    "broadcast": _broadcast,
    "all_gather": _all_gather,
    "gather": _gather,
    "scatter": _scatter,
    "all_to_all": _all_to_all,
    "all_reduce": _all_reduce,
    "reduce": _reduce,
    "reduce_scatter": _reduce_scatter,
}


def _cases(plain: _Case, *, thorough: bool) -> Iterator[_Case]:
    for shape in ((7,), (), (1,), (0,), (3, 0), (3, 5)):
        for strided in (False, True):
            yield replace(plain, shape=shape, strided=strided, async_op=strided)
    yield replace(plain, shape=(_LARGE,))
    yield replace(plain, shape=(20_011,), strided=True)
    yield replace(plain, async_op=True)
    for dtype in _samples.DTYPES if thorough else ():
        for op in _samples.reductions_of(dtype) if plain.operation in _REDUCING else ["sum"]:
            yield replace(plain, dtype=dtype, op=op)


def check_operation(operation: str, trial: Trial) -> None:
    comm = trial.mesh().comm()
    plain = _Case(operation, comm, trial.device)
    is_native = group_of(comm).connection.is_native
    for index, case in enumerate(_cases(plain, thorough=trial.thorough)):
        try:
            OPERATIONS[operation](replace(case, root=index % comm.size))
        except UnsupportedError:
            trial.tally["unsupported"] += 1
            continue
        if operation in _REDUCING:
            native = is_native(operation, case.dtype, case.op)
        else:
            native = any(is_native(operation, dtype, None) for dtype in (case.dtype, torch.uint8))
        trial.tally["native" if native else "derived"] += 1
