"""Builds a torch `ProcessGroup` around a c10d backend. Only the group's members take part."""

import contextlib
import importlib
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from meshcore._torch.compat import RELEASE, c10d, uses_private_names
from meshcore.backend import GroupSpec

_REDUCE_OPS = {"prod": "PRODUCT"}
# The flight recorder and NCCL's health check then see only calls that go through the group.
_MONITORS_ARE_HOOKS = RELEASE >= (2, 15)


@dataclass(frozen=True)
class Part:
    """A c10d backend of a group, with the device types whose tensors go to it."""

    name: str
    device_types: Collection[str]
    backend: Any


def configuration(parts: Sequence[Part]) -> str:
    """The backends in torch's notation, such as "cpu:gloo,cuda:nccl"."""
    names = {kind: part.name for part in parts for kind in part.device_types}
    return ",".join(f"{kind}:{name}" for kind, name in sorted(names.items()))


@uses_private_names
def assemble(parts: Sequence[Part], spec: GroupSpec, *, bind: bool) -> Any:
    """Do what c10d does for the backends that it makes itself. The first part is the default."""
    return attach_backends(
        c10d().ProcessGroup(spec.store, spec.rank, spec.size), parts, spec, bind=bind
    )


def attach_backends(group: Any, parts: Sequence[Part], spec: GroupSpec, *, bind: bool) -> Any:
    module = c10d()
    custom = module.ProcessGroup.BackendType.CUSTOM
    kinds = [module.Backend.backend_type_map.get(part.name, custom) for part in parts]
    group._set_default_backend(kinds[0])
    if bind and spec.device.index is not None:
        group.bound_device_id = spec.device
    for kind, part in zip(kinds, parts, strict=True):
        for device_type in part.device_types:
            group._register_backend(torch.device(device_type), kind, part.backend)
    group._set_group_name(spec.name)
    group._set_group_desc(spec.description)
    if checks_for_nan():
        module.NanCheckHook.attach(group)
    return group


@uses_private_names
def with_debug_checks(native: Any, spec: GroupSpec) -> Any:
    """Under `TORCH_DISTRIBUTED_DEBUG=DETAIL` this is collective, and wraps the backend."""
    module = c10d()
    if module.get_debug_level() != module.DebugLevel.DETAIL or not module.is_gloo_available():
        return native
    arguments = spec.name, spec.store, spec.rank, spec.size, spec.timeout
    return module._create_process_group_wrapper(native, *arguments)


def checks_for_nan() -> bool:
    return RELEASE >= (2, 14) and os.environ.get("TORCH_DIST_NAN_CHECK") == "1"


def has_hooks() -> bool:
    """Whether a call that goes straight to a group's backend would bypass torch's checks."""
    module = c10d()
    detail = module.get_debug_level() == module.DebugLevel.DETAIL
    return _MONITORS_ARE_HOOKS or detail or checks_for_nan()


@uses_private_names
def attach_monitors(
    group: Any, parts: Sequence[Part], ranks: Sequence[int], *, health_check: bool
) -> None:
    if _MONITORS_ARE_HOOKS:
        module = c10d()
        if health_check:
            module.HealthCheckHook.attach(group)
        config = module.BackendConfig(configuration(parts))
        module._maybe_attach_flight_recorder(group, config, list(ranks))


@uses_private_names
def detach_monitors(group: Any) -> None:
    if RELEASE >= (2, 16):
        c10d()._remove_flight_recorder_hook(group)
    elif _MONITORS_ARE_HOOKS:
        c10d()._world.pg_flight_recorder_hooks.pop(group, None)


@uses_private_names
def fake_backend(rank: int, size: int) -> Any:
    c10d()
    # The import also teaches `dist.new_group` the name "fake".
    module = importlib.import_module("torch.testing._internal.distributed.fake_pg")
    return module.FakeProcessGroup._create_internal(rank, size, module.FakeProcessGroup.Options())


@uses_private_names
def backend_of(group: Any, device: torch.device) -> Any:
    """The c10d backend that `group` uses for `device`, or None if it has none."""
    types = {served.type for served in group._device_types}
    return group._get_backend(torch.device(device.type)) if device.type in types else None


def await_pending_works(group: Any) -> None:
    with contextlib.suppress(RuntimeError, AttributeError):  # Not every backend has this.
        group._wait_for_pending_works()


def operations_issued(group: Any) -> int | None:
    """c10d's own count, which includes what torch issued directly. None if it keeps none."""
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        return None


def _make_options(kind: str, op: str | None = None, root: int | None = None) -> Any:
    options = getattr(c10d(), kind)()
    if op is not None:
        options.reduceOp = getattr(c10d().ReduceOp, _REDUCE_OPS.get(op, op.upper()))
    if root is not None:
        options.rootRank = root
    return options


@uses_private_names
def issuer(target: Any, operation: str, op: str | None) -> Callable[[Tensor, Any], Any]:
    """A function for all_reduce, broadcast or all_gather on a group or on its c10d backend."""
    if operation == "all_gather":
        return getattr(target, "all_gather_single", None) or target._allgather_base  # type: ignore[no-any-return]
    if operation == "broadcast":
        broadcast = target.broadcast
        options_for = cache(partial(_make_options, "BroadcastOptions", None))
        return lambda t, src: broadcast([t], options_for(src))
    all_reduce, options = target.allreduce, _make_options("AllreduceOptions", op)
    return lambda t, _: all_reduce([t], options)


class GroupCalls:
    """A group's operations under the same names on every release. Each returns c10d's `Work`."""

    @uses_private_names
    def __init__(self, group: Any, size: int, barrier_device: torch.device) -> None:
        self._group = group
        self._size = size
        self._barrier_device = barrier_device
        self._options = cache(_make_options)
        renamed = RELEASE >= (2, 13)
        self.all_gather = group.all_gather_single if renamed else group._allgather_base
        self._reduce_scatter = (
            group.reduce_scatter_single if renamed else group._reduce_scatter_base
        )
        self._all_to_all = group.all_to_all_single if renamed else group.alltoall_base

    def barrier(self) -> Any:
        options = self._options("BarrierOptions")
        options.device = self._barrier_device
        return self._group.barrier(options)

    def broadcast(self, t: Tensor, src: int) -> Any:
        return self._group.broadcast([t], self._options("BroadcastOptions", None, src))

    def all_reduce(self, t: Tensor, op: str) -> Any:
        return self._group.allreduce([t], self._options("AllreduceOptions", op))

    def reduce(self, t: Tensor, dst: int, op: str) -> Any:
        return self._group.reduce([t], self._options("ReduceOptions", op, dst))

    def reduce_scatter(self, out: Tensor, t: Tensor, op: str) -> Any:
        return self._reduce_scatter(out, t, self._options("ReduceScatterOptions", op))

    def all_to_all(
        self, out: Tensor, t: Tensor, out_counts: list[int], in_counts: list[int]
    ) -> Any:
        return self._all_to_all(out, t, out_counts, in_counts, self._options("AllToAllOptions"))

    def gather(self, out: Tensor | None, t: Tensor, dst: int) -> Any:
        return self._group.gather(self._parts(out), [t], self._options("GatherOptions", None, dst))

    def scatter(self, out: Tensor, t: Tensor | None, src: int) -> Any:
        options = self._options("ScatterOptions", None, src)
        return self._group.scatter([out], self._parts(t), options)

    def send(self, t: Tensor, dst: int) -> Any:
        return self._group.send([t], dst, 0)

    def recv(self, t: Tensor, src: int) -> Any:
        return self._group.recv([t], src, 0)

    def sendrecv(self, out: Tensor, t: Tensor, dst: int, src: int) -> Any:
        if not self._group._get_backend(t.device).supports_coalescing:
            return _WorkPair(self.recv(out, src), self.send(t, dst))
        # On a stream, a send and a receive progress together only if they are issued as one.
        self._group._start_coalescing(t.device)
        self.recv(out, src)
        self.send(t, dst)
        return self._group._end_coalescing(t.device)

    def _parts(self, whole: Tensor | None) -> list[list[Tensor]]:
        return [] if whole is None else [list(whole.chunk(self._size))]


class _WorkPair:
    def __init__(self, *works: Any) -> None:
        self._works = works

    def wait(self, *timeout: Any) -> None:
        for work in self._works:
            work.wait(*timeout)
