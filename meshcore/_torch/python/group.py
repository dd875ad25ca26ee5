"""The `ProcessGroup` and c10d `Backend` classes that present a transport to torch."""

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

_TENSOR_METHODS = [
    name
    for name in vars(Operations)
    if name.strip("_").startswith(
        ("all", "broadcast", "reduce", "gather", "scatter", "send", "recv")
    )
]


class _SplitRequest(SimpleNamespace):
    """What `split_group` gives a backend's creator function, in place of c10d's options."""


def _by_device(
    on_device: Callable[..., Any], on_cpu: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    first: Any = next(given for given in arguments if isinstance(given, Tensor) or given)
    while not isinstance(first, Tensor):
        first = first[0]
    return (on_cpu if first.is_cpu else on_device)(*arguments, **keywords)


class _Backend(Operations, torch._C._distributed_c10d.Backend):  # type: ignore[misc,unused-ignore]
    """From 2.14, c10d's `Backend` can be subclassed, so any C++ code can call the transport.

    A `Work` that returns through C++ can only be awaited: it has no `is_completed` and no sender.
    """

    def __init__(self, served: Served, spec: GroupSpec) -> None:
        torch._C._distributed_c10d.Backend.__init__(self, served.calls.rank, served.calls.size)
        self.serve(served, spec)


class _Group(Operations, _c10d.ProcessGroup):  # type: ignore[name-defined,misc]
    """A group whose calls from Python do not pass through C++."""

    def __init__(self, served: Served, spec: GroupSpec) -> None:
        _c10d.ProcessGroup.__init__(self, served.calls.rank, served.calls.size)
        self.serve(served, spec)
        self._spec = spec
        self._splits = itertools.count()

    def get_group_store(self) -> Any:
        """A Python subclass cannot pass a store to the constructor."""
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
        """The members make a new connection, as for `new_group`."""
        spec, number = self._spec, next(self._splits)
        if not self.supports_splitting:
            raise UnsupportedError("A transport is split only on the CPU. Use dist.new_group.")
        if spec.rank not in ranks:
            return None
        name = group_name or f"{spec.name}:split:{list(ranks)}"
        request = _SplitRequest(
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
        """Send calls on CPU tensors to `group`, as c10d's dispatcher does with two backends."""
        for name in _TENSOR_METHODS:
            if method := getattr(group, name, None):
                setattr(self, name, partial(_by_device, getattr(self, name), method))
        self.monitored_barrier = group.monitored_barrier  # type: ignore[method-assign]


class _GroupWithBackend(_Group):
    """The group from torch 2.14 on, which also has a c10d backend for callers in C++."""

    def __init__(self, served: Served, parts: list[Part], spec: GroupSpec) -> None:
        super().__init__(served, spec)
        attach_backends(self, parts, spec, bind=False)
        self._ordinary = assemble(parts, spec, bind=False)

    def _add_hook(self, register: str, *arguments: Any) -> Any:
        """Hooks are called in C++, so from now on every call must pass through C++."""
        coalescing = ("_start_coalescing", "_end_coalescing")
        unregistering = ("unregister_pre_hook", "unregister_post_hook")
        for name in (*_TENSOR_METHODS, "barrier", *coalescing, *unregistering):
            if method := getattr(self._ordinary, name, None):
                setattr(self, name, method)
        return getattr(self._ordinary, register)(*arguments)

    def register_pre_hook(self, *arguments: Any) -> Any:
        return self._add_hook("register_pre_hook", *arguments)

    def register_post_hook(self, *arguments: Any) -> Any:
        return self._add_hook("register_post_hook", *arguments)


class _GroupAlone(_Group):
    """The group before torch 2.14, which has no c10d backend and acts as its own."""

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
    """`_set_pg_timeout` ignores any backend that is not an instance of Gloo's or NCCL's."""

    __class__: Any = getattr(_c10d, "ProcessGroupGloo", object)

    def __init__(self, set_timeout: Callable[..., None]) -> None:
        self._set_default_timeout = set_timeout


@uses_private_names
def for_c10d(served: Served, device_types: Sequence[str], spec: GroupSpec, request: object) -> Any:
    """What a creator function given to `Backend.register_backend` must return.

    If that is a whole group, torch adds no other backend to it.
    """
    may_be_part = RELEASE >= (2, 14) and not isinstance(request, _SplitRequest)
    if may_be_part and (checks_for_nan() or not callers.asks_for_one_backend()):
        return _Backend(served, spec)
    return process_group(served, device_types, spec, None)


@uses_private_names
def process_group(
    served: Served, device_types: Sequence[str], spec: GroupSpec, cpu: Part | None
) -> Any:
    group: _Group
    if RELEASE >= (2, 14):
        parts = [Part("custom", device_types, _Backend(served, spec))]
        if cpu:
            parts.append(cpu)
        if checks_for_nan():
            return assemble(parts, spec, bind=False)
        group = _GroupWithBackend(served, parts, spec)
    else:
        group = _GroupAlone(served, [*device_types, "cpu"] if cpu else device_types, spec)
    if cpu:
        group.route_cpu_tensors(assemble([cpu], spec, bind=False))
    return group
