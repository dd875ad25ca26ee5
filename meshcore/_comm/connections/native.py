"""Connections to c10d backends."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from meshcore._comm.connections.base import Connection, Direct
from meshcore._comm.staging import Staging
from meshcore._diagnosis.status import Call
from meshcore._torch import native_group
from meshcore._util.formatting import format_error
from meshcore._util.signals import reraise_from_signal_handler
from meshcore._util.threads import WAIT_SLICE
from meshcore.backend import GroupSpec, NativeBackend
from meshcore.errors import UnsupportedError

if TYPE_CHECKING:
    from meshcore._util.serial_queue import SerialQueue

_SLICE = timedelta(seconds=WAIT_SLICE)
# A backend's own timer starts a little before ours.
_NEAR_TIMEOUT = 0.9


class NativeConnection(Connection):
    """For a backend whose `Work.wait()` blocks the host. Unless `owned`, the user made it."""

    backend: NativeBackend

    def __init__(
        self, backend: NativeBackend, spec: GroupSpec, group: Any, native: Any, *, owned: bool
    ) -> None:
        super().__init__(backend, spec)
        self.cpu_only = backend.cpu_only_operations
        self.group = group
        self.native = native
        #: A connection to the store that only this group uses, and that has its timeout.
        self.own_store: Any = None
        self._owned = owned
        barrier_device = torch.device("cpu") if "cpu" in backend.device_types else spec.device
        self._calls: Any = native_group.GroupCalls(group, spec.size, barrier_device)
        self._waiter: SerialQueue | None = None
        self._aborted = False

    def is_native(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        if operation == "sendrecv":
            return self.is_native("send", dtype, op) and self.is_native("recv", dtype, op)
        # In Gloo's and NCCL's min and max, whether NaN wins depends on the rank that holds it.
        loses_nan = dtype.is_floating_point and op in ("min", "max")
        return not loses_nan and self.holds(dtype) and self.backend.supports(operation, dtype, op)

    def _issue(self, operation: str, *arguments: Any) -> Any:
        return getattr(self._calls, operation)(*arguments)

    def start(self, call: Call, staging: Staging, async_op: bool) -> Any:
        return staging.run(self._issue), staging, time.monotonic()

    def process_group(self, group: object) -> Any:
        return self.group

    def become_default(self) -> None:
        if not self.backend.binds_default_group(self.spec):
            self.group.bound_device_id = None  # The backend keeps its own bound device.

    def direct(
        self, operation: str, dtype: torch.dtype, op: str | None, current: Callable[[], Any]
    ) -> Direct | None:
        if operation not in self.backend.pollable_operations:
            return None
        issue, clock = self._issuer(operation, op), time.monotonic

        def direct(first: Any, second: Any, nbytes: int, timeout: float) -> None:
            issued = clock()
            work = issue(first, second)
            try:
                if work.wait(_SLICE):
                    return
            except RuntimeError as error:
                reraise_from_signal_handler(error)
            self.wait((operation, 0, None, None), (work, None, issued))

        return direct

    def _issuer(self, operation: str, op: str | None) -> Callable[[Any, Any], Any]:
        # Hooks that the user, or torch's monitors, have added are attached to the group.
        hooked = self.backend.stream_ordered or not self._owned or native_group.has_hooks()
        return native_group.issuer(self.group if hooked else self.native, operation, op)

    def wait(self, call: Call, pending: Any) -> None:
        work, staging, issued = pending
        if work is not None:
            try:
                if call[0] in self.backend.pollable_operations:
                    self._poll(work, time.monotonic())
                else:
                    self._wait_on_thread(work)
            except RuntimeError as error:
                self.reraise(error, issued, self.seconds)
        if staging:
            staging.finish()

    @staticmethod
    def reraise(error: Exception, issued: float, timeout: float) -> NoReturn:
        """A backend's error that comes at the timeout is a timeout, whatever its type."""
        reraise_from_signal_handler(error)
        if time.monotonic() - issued < _NEAR_TIMEOUT * timeout:
            raise error
        raise TimeoutError from error

    def _poll(self, work: Any, began: float) -> None:
        while True:
            try:
                work.wait(_SLICE)
            except RuntimeError as error:
                reraise_from_signal_handler(error)
                if work.is_completed():
                    work.wait()  # The call failed, or it finished just after the timed wait.
                    return
                if time.monotonic() - began >= self.timeout.total_seconds():
                    raise TimeoutError from None
            else:
                return

    def _wait_on_thread(self, work: Any) -> None:
        if self._waiter is None:
            from meshcore._util.serial_queue import SerialQueue

            self._waiter = SerialQueue("waiter")
        self._waiter.submit(work.wait, self.timeout).wait(self.seconds)

    def set_timeout(self, timeout: timedelta) -> None:
        try:
            self.backend.set_timeout(self.native, timeout)
        except (RuntimeError, AttributeError) as error:
            raise UnsupportedError(
                f"The backend {self.backend.name!r} cannot change the timeout of a live group "
                f"({format_error(error)}). Pass timeout= when you make the mesh."
            ) from error
        if self.own_store is not None:
            self.own_store.set_timeout(timeout)
        super().set_timeout(timeout)

    def operations_issued(self) -> int | None:
        return native_group.operations_issued(self.group)

    def shutdown(self) -> None:
        if self._owned:
            self.group.shutdown()

    def abort(self) -> None:
        native = self.native
        aborted_before, self._aborted = self._aborted, True
        if self._owned and native is not None and not aborted_before:
            self.backend.abort(native)

    def close(self) -> None:
        if self._owned and self.group is not None:
            native_group.detach_monitors(self.group)
        if self._waiter:
            self._waiter.background.stop()
            self._waiter.background.join(WAIT_SLICE)
        self.group = self.native = self.own_store = self._calls = None
        super().close()
