"""Checks each operation's results across dtypes, reductions, sizes and memory layouts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from meshcore import Communicator, UnsupportedError
from meshcore._comm.communicator import group_of
from meshcore.testing import _samples, _streams
from meshcore.testing._trial import (
    BrokenContractError,
    Trial,
    has_same_bits,
    require_same_bits,
    wrong_elements,
)

_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
# In bytes. Libraries change their algorithm with the size.
_MEDIUM, _LARGE, _HUGE = 40 * 2**10, 2 * 2**20, 32 * 2**20
_SMALL = 67  # Elements. This covers both the body and the tail of a vector loop.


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
    #: Whether the kernels that fill its tensors are still queued at the call.
    queued: bool = False

    def __str__(self) -> str:
        words = [self.operation]
        if self.operation in _REDUCING:
            words.append(f"({self.op})")
        words.append("of strided" if self.strided else "of")
        words.append(f"{self.dtype} {self.shape} among {self.comm.size} ranks")
        if self.async_op:
            words.append("with async_op")
        if self.queued:
            words.append("behind queued kernels")
        return " ".join(words)

    def input_of(self, member: int, *about: object, shape: Any = None) -> Tensor:
        shape = self.shape if shape is None else shape
        if self.operation in _REDUCING:
            return _samples.operand(shape, self.dtype, self.op, member, self.comm.size)
        return _samples.noise(shape, self.dtype, member, *about)

    def inputs(self, *about: object) -> list[Tensor]:
        return [self.input_of(member, *about) for member in range(self.comm.size)]

    def reduced(self, shape: Any = None) -> Tensor:
        shape = self.shape if shape is None else shape
        return _samples.reduced(shape, self.dtype, self.op, self.comm.size)

    def place(self, t: Tensor) -> Tensor:
        """A copy on the device. A strided one lies between elements that must stay untouched."""
        if self.strided:
            return torch.stack([t, t], dim=-1).to(self.device)[..., 0]
        placed = t.to(self.device, copy=True)
        return _streams.late_copy(placed, self.comm.rank) if self.queued else placed

    def blank(self, like: Tensor) -> Tensor:
        pattern = torch.full([like.nbytes], 0x5A if like.itemsize > 1 else 1, dtype=torch.uint8)
        return self.place(pattern.view(self.dtype).view(like.shape))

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
        if self.operation not in _REDUCING or self.dtype not in _samples.FLOATS + _samples.COMPLEX:
            require_same_bits(found, expected, str(self))
            return
        if not found.numel() or has_same_bits(found, expected):
            return
        # NaN has many bit patterns. An average may divide before or after the sum, which rounds
        # differently.
        exact = torch.float32 if self.dtype.itemsize == 1 else self.dtype
        got, wanted = (t.cpu().to(exact).reshape(-1) for t in (found, expected))
        right = (got == wanted) | (got.isnan() & wanted.isnan())
        if self.op == "avg":
            right |= (got - wanted).abs() <= 2 * torch.finfo(self.dtype).eps
        wrong = (~right).nonzero()
        if len(wrong):
            raise wrong_elements(got, wanted, wrong, str(self))

    def expect_unchanged(self, found: Tensor, original: Tensor) -> None:
        require_same_bits(found, original, f"{self} changed its input")


def _all_reduce(case: _Case) -> None:
    t = case.place(case.input_of(case.comm.rank))
    case.call(t, case.op)
    case.expect(t, case.reduced())


def _reduce(case: _Case) -> None:
    own = case.input_of(case.comm.rank)
    t = case.place(own)
    case.call(t, case.root, case.op)
    if case.comm.rank == case.root:
        case.expect(t, case.reduced())
    else:
        case.expect_unchanged(t, own)


def _broadcast(case: _Case) -> None:
    t = case.place(case.input_of(case.comm.rank))
    case.call(t, case.root)
    case.expect(t, case.input_of(case.root))


def _call_with_output(case: _Case, own: Tensor | None, expected: Tensor | None, *more: Any) -> None:
    t = None if own is None else case.place(own)
    out = None if expected is None else case.blank(expected)
    case.call(out, t, *more)
    if out is not None and expected is not None:
        case.expect(out, expected)
    if t is not None and own is not None:
        case.expect_unchanged(t, own)


def _all_gather(case: _Case) -> None:
    inputs = case.inputs()
    _call_with_output(case, inputs[case.comm.rank], torch.stack(inputs))


def _gather(case: _Case) -> None:
    inputs, rank = case.inputs(), case.comm.rank
    _call_with_output(
        case, inputs[rank], torch.stack(inputs) if rank == case.root else None, case.root
    )


def _scatter(case: _Case) -> None:
    parts, rank = case.inputs(), case.comm.rank
    _call_with_output(
        case, torch.stack(parts) if rank == case.root else None, parts[rank], case.root
    )


def _reduce_scatter(case: _Case) -> None:
    rank, whole = case.comm.rank, (case.comm.size, *case.shape)
    _call_with_output(case, case.input_of(rank, shape=whole), case.reduced(whole)[rank], case.op)


def _all_to_all(case: _Case) -> None:
    rank, members = case.comm.rank, range(case.comm.size)
    own = torch.stack([case.input_of(rank, dst) for dst in members])
    _call_with_output(case, own, torch.stack(case.inputs(rank)))

    if own[0].nbytes > 2 * _LARGE:
        return

    def uneven(src: int, dst: int) -> Tensor:
        return case.input_of(src, dst, shape=((src + 2 * dst) % 3, *case.shape))

    outgoing, incoming = [uneven(rank, dst) for dst in members], [uneven(s, rank) for s in members]
    splits = [[len(part) for part in parts] for parts in (incoming, outgoing)]
    _call_with_output(case, torch.cat(outgoing), torch.cat(incoming), *splits)


def _sendrecv(case: _Case) -> None:
    rank, size = case.comm.rank, case.comm.size
    dst, src = (rank + 1) % size, (rank - 1) % size
    _call_with_output(case, case.input_of(rank), case.input_of(src), dst, src)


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


def _elements(nbytes: int, dtype: torch.dtype) -> tuple[int]:
    """A shape of just over `nbytes`, whose length is not a multiple of a chunk or a rank count."""
    return (nbytes // dtype.itemsize // 12 * 12 + 13,)


def _cases(plain: _Case, is_native: Callable[[_Case], bool]) -> Iterator[_Case]:
    for shape in ((7,), (), (1,), (0,), (3, 0), (3, 5)):
        for strided in (False, True):
            yield replace(plain, shape=shape, strided=strided, async_op=strided)
    yield replace(plain, shape=(20_011,), strided=True)
    for root in range(plain.comm.size):
        yield replace(plain, async_op=True, root=root)
    if _streams.has_streams(plain.device):
        yield from (replace(plain, queued=True, async_op=flag) for flag in (False, True))
    size = plain.comm.size
    for index, dtype in enumerate(_samples.DTYPES):
        ops = _samples.reductions_of(dtype) if plain.operation in _REDUCING else ["sum"]
        for turn, op in enumerate(ops, index):
            case = replace(plain, dtype=dtype, op=op, root=turn % size)
            yield replace(case, shape=(_SMALL,))
            # The backend sees a derived reduction as other calls, so one for each dtype is enough.
            if is_native(case) or op == ops[size % len(ops)]:
                yield replace(case, shape=_elements(_MEDIUM, dtype), async_op=True)
                yield replace(case, shape=_elements(_LARGE, dtype))
    # With more ranks, the parts add up to that size.
    yield replace(plain, shape=_elements(_HUGE // (1 if size <= 2 else size), plain.dtype))


def check_operation(operation: str, trial: Trial) -> None:
    comm = trial.mesh().comm()
    group = group_of(comm)

    def is_native(case: _Case) -> bool:
        if operation in _REDUCING:
            return group.connection.is_native(operation, case.dtype, case.op)
        dtypes = case.dtype, torch.uint8
        return any(group.connection.is_native(operation, dtype, None) for dtype in dtypes)

    for case in _cases(_Case(operation, comm, trial.device), is_native):
        kind = "native" if is_native(case) else "derived"
        try:
            if trial.supports_dtype(case.dtype):
                with _streams.side_stream(case.device, wanted=case.queued):
                    OPERATIONS[operation](case)
            else:
                kind = "unsupported"
        except BrokenContractError:
            group.check_healthy()  # An abort leaves wrong values, and its error explains more.
            raise
        except UnsupportedError:
            if group.failed:  # The backend raised it, despite declaring support.
                raise
            kind = "unsupported"
        trial.tally[kind] += 1
