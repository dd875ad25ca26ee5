"""`Connection`: the interface that a group uses on every kind of backend."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from datetime import timedelta
from typing import Any

import torch

from meshcore._comm.connections.cpu_side import CpuSide
from meshcore._comm.staging import Staging
from meshcore._diagnosis.status import Call
from meshcore._plugins.catalog import driver_of
from meshcore._util.threads import is_own_thread
from meshcore.backend import Backend, GroupSpec

#: What `Transport.by_address` returns. A native backend takes tensors in place of addresses.
Direct = Callable[[Any, Any, int, float], None]


class Connection(ABC):
    #: Whether direct calls take addresses, and not tensors.
    uses_addresses = False
    #: The operations that `direct` may be asked for.
    direct_operations = frozenset({"all_reduce", "broadcast", "all_gather"})
    #: Whether messages match by tag, and can be received from any member.
    matches_tags = False
    #: Whether calls return before they have run, and waiting for one orders the current stream.
    on_stream = False
    #: Whether a second `wait` on a call also orders the stream that is then current.
    waits_repeat = False
    #: Whether meshcore, and not the backend, must abort a call on a stream at its timeout.
    aborts_at_timeout = False
    #: See `Transport.compares_calls`.
    compares_calls = False
    cpu_side: CpuSide | None = None
    #: When the host entered a backend call that should return at once. None outside such a call.
    issuing_since: float | None = None

    def __init__(self, backend: Backend, spec: GroupSpec) -> None:
        self.backend = backend
        self.spec = spec
        self._driver = driver_of(backend, spec.device.type)
        self.timeout, self.seconds = spec.timeout, spec.timeout.total_seconds()
        #: The first call that failed in the background, and why. Later calls could get its data.
        self.failure: tuple[Call, BaseException] | None = None
        #: While this is not empty, a collective must go through `start`, which queues it.
        self.backlog: Sized = ()
        on_cpu = [torch.device("cpu")] if "cpu" in backend.device_types else []
        #: The devices that tensors may be on. None allows any.
        self.devices = None if "meta" in backend.device_types else {spec.device, *on_cpu}
        #: Operations that take CPU tensors only.
        self.cpu_only: frozenset[str] = frozenset()
        #: Whether the `StreamMonitor`, which sets this, is about to abort the device's groups.
        self.device_has_failed: Callable[[], bool] = lambda: False

    def bind_own_thread(self) -> None:
        """Make this rank's device current, if meshcore owns the calling thread."""
        if self.spec.device.index is not None and is_own_thread():
            self._driver.bind_device(self.spec.device)

    def backends(self) -> list[Backend]:
        """The group's own backend, and those of its parts."""
        return [self.backend]

    def holds(self, dtype: torch.dtype) -> bool:
        return self.backend.dtypes is None or dtype in self.backend.dtypes

    @abstractmethod
    def is_native(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        """Whether the backend implements this itself, so that nothing has to be derived."""

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        """Whether a step may use this operation, be it native or derived by the connection."""
        return self.is_native(operation, dtype, op)

    @abstractmethod
    def start(self, call: Call, staging: Staging, async_op: bool) -> Any:
        """Run or schedule a staged step. Returns what to `wait` for, or None if it is complete."""

    def start_profiled(self, call: Call, staging: Staging, async_op: bool) -> Any:
        """`start` under `torch.profiler`. A c10d backend records its own events."""
        return self.start(call, staging, async_op)

    @abstractmethod
    def wait(self, call: Call, pending: Any) -> None:
        """Complete a call. Raises `TimeoutError`, another `OSError`, or `RuntimeError`."""

    def direct(
        self, operation: str, dtype: torch.dtype, op: str | None, current: Callable[[], Any]
    ) -> Direct | None:
        """A faster way than `start` to make one kind of blocking call, if there is one.

        `current` returns the call that is in progress.
        """
        return None

    def unchecked_all_reduce(self) -> Callable[[object, object, float], bool] | None:
        """See `Transport.unchecked_all_reduce`."""
        return None

    @abstractmethod
    def process_group(self, group: object) -> Any:
        """A torch `ProcessGroup` for the `Group` that has this connection."""

    def become_default(self) -> None:  # noqa: B027
        """Prepare for `process_group` to become torch's default group."""

    def set_timeout(self, timeout: timedelta) -> None:
        if self.cpu_side:
            self.cpu_side.backend.set_timeout(self.cpu_side.native, timeout)
        self.timeout, self.seconds = timeout, timeout.total_seconds()

    def operations_issued(self) -> int | None:
        """A count that includes the operations that torch issued directly, if there is one."""
        return None

    def unfinished_call(self, older_than: float) -> Call | None:
        """The oldest call that has returned, but that the device has not finished."""
        return None

    def device_backlog(self) -> tuple[Sequence[Call], Sequence[Call]]:
        """The calls that the device is running, and those that it has not begun, if known."""
        return (), ()

    def poll(self) -> tuple[Call, Exception] | None:
        """A call that has failed since it returned, and why."""
        return None

    def drain(self) -> None:  # noqa: B027
        """Wait until the device has finished the calls that have returned, or until `abort`."""

    @abstractmethod
    def shutdown(self) -> None:
        """Finish the pending calls, and stop."""

    @abstractmethod
    def abort(self) -> None:
        """Fail the pending calls here and on the peers, without waiting. It can be repeated."""

    def close(self) -> None:
        """After `shutdown` or `abort`: join the threads, and release the backend's objects."""
        self.spec = dataclasses.replace(self.spec, store=None, split_from=None)
        self.cpu_side = None
