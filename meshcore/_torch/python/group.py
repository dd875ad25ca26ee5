"""The objects that torch knows a transport's group by."""

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from meshcore._torch import stores, tables
from meshcore._torch.compat import RELEASE, c10d, uses_private_names
from meshcore._torch.native_group import Part, assemble, attach_backends, checks_for_nan
from meshcore._torch.python import callers
from meshcore._torch.python.operations import Operations, Served
from meshcore.backend import GroupSpec
from meshcore.errors import UnsupportedError

_c10d = c10d()

_TAKE_TENSORS = [
    name
    for name in vars(Operations)
    if name.strip("_").startswith(
        ("all", "broadcast", "reduce", "gather", "scatter", "send", "recv")
    )
]


def _by_device(
    on_device: Callable[..., Any], on_cpu: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    first: Any = next(given for given in arguments if isinstance(given, Tensor) or given)
    while not isinstance(first, Tensor):
        first = first[0]
    return (on_cpu if first.is_cpu else on_device)(*arguments, **keywords)


class _Backend(Operations, torch._C._distributed_c10d.Backend):  # type: ignore[misc,unused-ignore]
    """From 2.14, c10d's `Backend` can be subclassed, and so all of C++ can call it.

    A `Work` that comes back that way can only be awaited: it has no `is_completed` and no sender.
    """

    def __init__(self, served: Served, spec: GroupSpec) -> None:
        torch._C._distributed_c10d.Backend.__init__(self, served.calls.rank, served.calls.size)
        self.serve(served, spec)


class _Group(Operations, _c10d.ProcessGroup):  # type: ignore[name-defined,misc]
    """Calls from Python do not pass through C++."""

    def __init__(self, served: Served, spec: GroupSpec) -> None:
        _c10d.ProcessGroup.__init__(self, served.calls.rank, served.calls.size)
        self.serve(served, spec)
        self._spec = spec
        self._splits = itertools.count()

    def get_group_store(self) -> Any:
        """A subclass cannot pass one to the constructor."""
        return self._spec.store

    @uses_private_names
    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> Any:
        """The members connect afresh, as for `new_group`."""
        spec, number = self._spec, next(self._splits)
        if not self.supports_splitting:
            raise UnsupportedError("A transport is split only on the CPU. Use dist.new_group.")
        if spec.rank not in ranks:
            return None
        name = group_name or f"{spec.name}:split:{list(ranks)}"
        request = SimpleNamespace(
            store=stores.prefixed(f"split/{name}/{list(ranks)}", spec.store),
            group_rank=list(ranks).index(spec.rank),
            group_size=len(ranks),
            timeout=timeout or spec.timeout,
            group_id=name,
            global_ranks_in_group=[spec.ranks[member] for member in ranks],
        )
        part = tables.creator_of(self._calls.backend)(request, None)
        part._set_group_desc(group_desc or f"{self.group_desc}:split:{number}")
        return part

    def route_cpu_tensors(self, group: Any) -> None:
        """Do by hand what c10d's dispatcher does for a group with two backends."""
        for name in _TAKE_TENSORS:
            if theirs := getattr(group, name, None):
                setattr(self, name, partial(_by_device, getattr(self, name), theirs))
        self.monitored_barrier = group.monitored_barrier  # type: ignore[method-assign]


class _GroupWithBackend(_Group):
    """From 2.14."""

    def __init__(self, served: Served, parts: list[Part], spec: GroupSpec) -> None:
        super().__init__(served, spec)
        attach_backends(self, parts, spec, bind=False)
        self._ordinary = assemble(parts, spec, bind=False)

    def _add_hook(self, register: str, *arguments: Any) -> Any:
        """Hooks are called in C++, so from here on every call goes that way."""
        for name in (*_TAKE_TENSORS, "barrier", "unregister_pre_hook", "unregister_post_hook"):
            if theirs := getattr(self._ordinary, name, None):
                setattr(self, name, theirs)
        return getattr(self._ordinary, register)(*arguments)

    def register_pre_hook(self, *arguments: Any) -> Any:
        return self._add_hook("register_pre_hook", *arguments)

    def register_post_hook(self, *arguments: Any) -> Any:
        return self._add_hook("register_post_hook", *arguments)


class _GroupAlone(_Group):
    """Before 2.14 it has no backend, and stands in for one."""

    def __init__(self, served: Served, device_types: Sequence[str], spec: GroupSpec) -> None:
        super().__init__(served, spec)
        self._devices = list(map(torch.device, device_types))
        self._name = spec.name
        self._description = spec.description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")] if callers.sets_timeout() else self._devices

    def _get_backend(self, device: torch.device) -> Any:
        return _TimeoutSetter(self.set_timeout) if callers.sets_timeout() else self

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description


class _TimeoutSetter:
    """`_set_pg_timeout` passes over any backend that is not Gloo or NCCL."""

    __class__: Any = getattr(_c10d, "ProcessGroupGloo", object)

    def __init__(self, set_timeout: Callable[..., None]) -> None:
        self._set_default_timeout = set_timeout


@uses_private_names
def for_c10d(served: Served, device_types: Sequence[str], spec: GroupSpec) -> Any:
    """What a creator function given to `Backend.register_backend` must return.

    If that is a whole group, torch adds no other backend to it.
    """
    if RELEASE >= (2, 14) and (checks_for_nan() or not callers.asks_for_one_backend()):
        return _Backend(served, spec)
    return process_group(served, device_types, spec, None)


@uses_private_names
def process_group(
    served: Served, device_types: Sequence[str], spec: GroupSpec, cpu: Part | None
) -> Any:
    group: _Group
    if RELEASE >= (2, 14):
        parts = [Part("custom", device_types, _Backend(served, spec)), *filter(None, [cpu])]
        if checks_for_nan():
            return assemble(parts, spec, bind=False)
        group = _GroupWithBackend(served, parts, spec)
    else:
        group = _GroupAlone(served, [*device_types, *["cpu"] * bool(cpu)], spec)
    if cpu:
        group.route_cpu_tensors(assemble([cpu], spec, bind=False))
    return group
