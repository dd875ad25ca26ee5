"""The operators that represent a communicator's calls in a graph.

torch can preserve the order only of operators that mutate nothing, so these return a new tensor.
"""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshcore._comm import arguments
from meshcore._comm.calls import Calls
from meshcore._comm.compiled.handles import calls_at
from meshcore._comm.state import GroupState
from meshcore._comm.work import Work
from meshcore._torch.compiler import keep_in_order, never_recomputed
from meshcore.errors import MeshError

_CALL = (
    "Tensor handle, str operation, Tensor? out, Tensor? t, str op, SymInt[] members, "
    "SymInt[]? out_splits, SymInt[]? in_splits"
)
#: These take one tensor. It is passed as `out` on a member that writes it, and otherwise as `t`.
ONE_TENSOR = ("all_reduce", "reduce", "broadcast", "send", "recv")
_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")

_library = torch.library.Library("meshcore", "DEF")
_tickets = itertools.count()
#: The calls that have not been awaited, by ticket.
_started: dict[GroupState, dict[int, tuple[Work, Tensor | None]]] = {}
#: The reductions that are not given by name.
_ops: dict[str, object] = {}


def name_op(op: object) -> str:
    """A string that identifies `op` in this process."""
    name = next((name for name, known in _ops.items() if known is op), f"<op {len(_ops)}>")
    _ops[name] = op
    return name


def _issue(
    async_op: bool,
    calls: Calls,
    operation: str,
    out: Tensor | None,
    t: Tensor | None,
    op: str,
    members: list[int],
    out_splits: list[int] | None,
    in_splits: list[int] | None,
) -> tuple[Any, Tensor | None]:
    """The call's `Work`, and the tensor that takes the place of `out`."""
    one_tensor = operation in ONE_TENSOR
    devices = calls.group.connection.devices
    if out is not None:
        arguments.check_tensor(out, "t" if one_tensor else "out", devices)
        # A simulated world, which has no `devices`, writes nothing, so `out` keeps its values.
        needs_values = (one_tensor and operation in _REDUCTIONS) or devices is None
        out = _copy(out) if needs_values else out.new_empty(out.shape)
    if t is not None and async_op:  # The graph may reuse the memory while the call still runs.
        arguments.check_tensor(t, "t", devices)
        t = _copy(t)
    given: list[Any] = [out, t]
    if one_tensor:
        given = [t if out is None else out]
    given += members
    if operation in _REDUCTIONS:
        given.append(_ops.get(op, op))
    elif operation == "all_to_all":
        given += out_splits, in_splits
    elif operation == "barrier":
        given = []
    return getattr(calls, operation)(*given, async_op=async_op), out


def _copy(t: Tensor) -> Tensor:
    return t.clone(memory_format=torch.contiguous_format)


def _empty_like(handle: Tensor, out: Tensor | None) -> Tensor:
    return handle.new_empty(0) if out is None else out.new_empty(out.shape)


def _call(handle: Tensor, *call: Any) -> Tensor:
    _, result = _issue(False, calls_at(handle), *call)
    return _empty_like(handle, None) if result is None else result


def _start(handle: Tensor, *call: Any) -> Tensor:
    calls = calls_at(handle)
    group, ticket = calls.group, next(_tickets)
    started = _issue(True, calls, *call)
    if group not in _started:
        _started[group] = {}
        group.on_close.append(partial(_started.pop, group, None))
    _started[group][ticket] = started
    return handle.new_full((), ticket)


def _wait(handle: Tensor, ticket: Tensor, out: Tensor | None) -> Tensor:
    group = calls_at(handle).group
    if group not in _started:
        group.check_healthy()
    work, result = _started[group].pop(int(ticket))
    work.wait()
    return _empty_like(handle, None) if result is None else result


def _raise_error(handle: Tensor, message: str) -> Tensor:
    raise MeshError(message)


def _define(name: str, parameters: str, real: Any, fake: Any) -> Any:
    # A CUDA graph would replay only the kernels, and the call would not be counted or watched.
    _library.define(f"{name}({parameters}) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
    _library.impl(name, torch.compiler.disable(real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"meshcore::{name}", never_recomputed(fake), lib=_library)
    operator = getattr(torch.ops.meshcore, name).default
    keep_in_order(operator)
    return operator


call = _define("call", _CALL, _call, lambda handle, _, out, *rest: _empty_like(handle, out))
start = _define("start", _CALL, _start, lambda handle, *rest: handle.new_empty(()))
wait = _define(
    "wait",
    "Tensor handle, Tensor ticket, Tensor? out",
    _wait,
    lambda handle, _, out: _empty_like(handle, out),
)
raise_error = _define(
    "raise_error",
    "Tensor handle, str message",
    _raise_error,
    lambda handle, _: _empty_like(handle, None),
)
