"""What a communicator needs from any kind of backend."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from datetime import timedelta
from typing import Any

import torch

from meshcore._comm.connections.cpu_side import CpuSide
from meshcore._comm.staging import Staging
from meshcore._diagnosis.status import Call
from meshcore._util.threads import is_own_thread
from meshcore.backend import Backend, GroupSpec, Transport

#: What `Transport.by_address` returns. On a native backend, tensors stand for the addresses.
Direct = Callable[[Any, Any, int, float], None]


class Connection(ABC):
    uses_addresses = False
    #: What `direct` may be asked for.
    direct_operations = Transport.operations_by_address
    #: Whether messages match by tag, and can be received from any member.
    matches_tags = False
    #: Whether calls return before they have run, and waiting for one orders the current stream.
    on_stream = False
    #: Whether each further stream that waits for a call is ordered too.
    waits_repeat = False
    #: Whether it is for meshcore to end such a call at the timeout.
    aborts_at_timeout = False
    #: As in `Transport`.
    compares_calls = False
    #: The first call that failed in the background, and why. Later calls would read its leftovers.
    failure: tuple[Call, BaseException] | None = None
    cpu_side: CpuSide | None = None

    def __init__(self, backend: Backend, spec: GroupSpec) -> None:
        self.backend = backend
        self.spec = spec
        self.timeout, self.seconds = spec.timeout, spec.timeout.total_seconds()
        #: While this is not empty, a collective must go through `start`, to queue.
        self.backlog: Sized = ()
        on_cpu = [torch.device("cpu")] if "cpu" in backend.device_types else []
        #: Where the tensors may be. None if anywhere.
        self.devices = None if "meta" in backend.device_types else {spec.device, *on_cpu}
        #: Operations that take CPU tensors only.
        self.cpu_only: frozenset[str] = frozenset()

    def bind_own_thread(self) -> None:
        """The current device is per thread, and the user's threads keep theirs."""
        if self.spec.device.index is not None and is_own_thread():
            self.backend.bind_device(self.spec.device)

    def holds(self, dtype: torch.dtype) -> bool:
        return self.backend.dtypes is None or dtype in self.backend.dtypes

    @abstractmethod
    def is_native(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        """Whether the backend's own code does this, with nothing derived."""

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        """Whether a step may ask for this."""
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
        """A quicker way than `start` to make one kind of blocking call, if there is one.

        `current` gives the call while it is made.
        """
        return None

    @abstractmethod
    def process_group(self, group: Any) -> Any:
        """A torch `ProcessGroup` for the `Group` that has this connection."""

    def become_default(self) -> None:  # noqa: B027
        """Its `process_group` is to be torch's default group."""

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

    def queued_collective(self) -> Call | None:
        """The oldest in the `backlog`."""
        return None

    def device_backlog(self) -> tuple[Sequence[Call], Sequence[Call]]:
        """If it is known: the calls that the device is in, and those that it has yet to begin."""
        return (), ()

    def poll(self) -> tuple[Call, Exception] | None:
        """A call that has failed since it returned, and why."""
        return None

    def drain(self) -> None:  # noqa: B027
        """Wait until the device has finished the calls that have returned, or until `abort`."""

    @abstractmethod
    def shutdown(self) -> None:
        """Finish what is in flight, and stop."""

    @abstractmethod
    def abort(self) -> None:
        """Fail what is in flight, here and on the peers, without waiting for any. Repeatable."""

    def close(self) -> None:
        """After `shutdown` or `abort`: join the threads, and let go of the backend's objects."""
        self.spec = dataclasses.replace(self.spec, store=None, split_from=None)
        self.cpu_side = None
