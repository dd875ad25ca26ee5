"""What the connections over the two kinds of transport have in common."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from typing import Any

import torch

from meshcore._comm.arithmetic import fold_apart
from meshcore._comm.connections.base import Connection
from meshcore._comm.group import Group
from meshcore._comm.reductions import ARITHMETIC
from meshcore._comm.staging import Staging
from meshcore._diagnosis.status import Call, is_from_any
from meshcore._torch.profiling import record_until_ended
from meshcore._transports.algorithms import Derived, Link
from meshcore._transports.sparse import SparseSum
from meshcore._transports.torch_calls import TorchCalls
from meshcore._util.job import Job
from meshcore.backend import Backend, GroupSpec, StreamTransport, Transport


class PythonConnection(Connection):
    """torch's calls on this connection take the same path as those of `comm()`."""

    #: Whether the collectives that the transport lacks are built from sends and receives.
    derives = True

    def __init__(
        self, backend: Backend, spec: GroupSpec, transport: Transport | StreamTransport
    ) -> None:
        super().__init__(backend, spec)
        self._transport: Any = transport
        self._contract = Transport if isinstance(transport, Transport) else StreamTransport
        self._kind, self._supports = type(transport), transport.supports
        self._is_native = cache(self.is_native)

    def is_native(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        if operation in ("send", "recv"):
            return dtype is torch.uint8
        default = getattr(self._contract, operation, None)
        if default is None or getattr(self._kind, operation) is default:
            return False
        return operation == "barrier" or (
            self.holds(dtype) and self._supports(operation, dtype, op)
        )

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        if self.is_native(operation, dtype, op):
            return True
        if operation == "sendrecv":
            return dtype is torch.uint8
        if not self.derives:
            return False
        if op is None:
            return dtype is torch.uint8
        return dtype in ARITHMETIC and op != "avg"

    def start_profiled(self, call: Call, staging: Staging, async_op: bool) -> Any:
        with record_until_ended(f"{self.backend.name}:{_event_name(call, staging)}") as extend:
            pending = self.start(call, staging, async_op)
            if isinstance(pending, Job):
                pending.when_ended(extend())
        return pending

    def _run_or_derive(self, link: Link, last: Any, operation: str, *arguments: Any) -> None:
        """`last` is the last argument of the transport's methods: a timeout, or a stream."""
        dtype = next((a.dtype for a in arguments if isinstance(a, torch.Tensor)), torch.uint8)
        op = next((a for a in arguments if isinstance(a, str)), None)
        if self._is_native(operation, dtype, op):
            getattr(self._transport, operation)(*arguments, last)
        else:
            derived = Derived(link, self.spec.rank, self.spec.size, self.spec.device)
            getattr(derived, operation)(*arguments)

    @contextlib.contextmanager
    def with_timeout(self, timeout: timedelta) -> Iterator[None]:
        """Apply another timeout to the calls that start inside this block."""
        self.seconds = timeout.total_seconds()
        try:
            yield
        finally:
            self.seconds = self.timeout.total_seconds()

    def process_group(self, group: object) -> Any:
        from meshcore._torch.python.group import process_group

        assert isinstance(group, Group)
        cpu = self.cpu_side.part if self.cpu_side else None
        return process_group(self.torch_side(group), self.backend.device_types, self.spec, cpu)

    def torch_side(self, group: Group) -> Any:
        """The parts of the `Group` that its `ProcessGroup` needs."""
        from meshcore._torch.python.operations import Served

        return Served(
            calls=TorchCalls(group, group.fast_path),
            works=self._works(group),
            set_timeout=group.set_timeout,
            with_timeout=self.with_timeout,
            fold=fold_apart,
            shutdown=group.shutdown,
            abort=group.abort,
        )

    @abstractmethod
    def _works(self, group: Group) -> Any:
        """The factory that wraps meshcore's `Work`s in torch's."""


def _event_name(call: Call, staging: Staging) -> str:
    """The name of the call's profiler event, which is the same as on Gloo."""
    if isinstance(staging, SparseSum):
        return "sparse_all_reduce"
    return "recvAnySource" if is_from_any(call) else call[0]
