"""Connections to c10d backends."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from meshcore._comm.connections.base import Connection, Direct
from meshcore._comm.connections.cpu_side import CpuSide
from meshcore._comm.connections.in_flight import InFlight, Mark, block_until
from meshcore._comm.staging import Staging
from meshcore._diagnosis.status import Call
from meshcore._torch import native_group
from meshcore._util.serial_queue import SerialQueue
from meshcore._util.signals import reraise_from_signal_handler
from meshcore._util.threads import WAIT_SLICE
from meshcore._util.wording import name_error
from meshcore.backend import GroupSpec, NativeBackend
from meshcore.errors import UnsupportedError

_SLICE = timedelta(seconds=WAIT_SLICE)
# A backend's own timer starts a little before ours.
_NEAR_TIMEOUT = 0.9
_MARKS_KEPT = 32
# A barrier gives up this many seconds before the backend's watchdog would end the process.
_LEAD_ON_WATCHDOG = 3.0


def connect_native(
    backend: NativeBackend, spec: GroupSpec, cpu_side: CpuSide | None
) -> "NativeConnection":
    native, on_stream = backend.connect(spec), backend.stream_ordered
    checked = (
        native if "meta" in backend.device_types else native_group.with_debug_checks(native, spec)
    )
    parts = [native_group.Part(backend.name, backend.device_types, checked)]
    parts += [cpu_side.part] if cpu_side else []
    group = native_group.assemble(parts, spec, bind=on_stream)
    native_group.attach_monitors(group, parts, spec.ranks, health_check=on_stream)
    backend.prepare_group(group, native, spec)
    return wrap_native(backend, spec, group, native, owned=True)


def wrap_native(
    backend: NativeBackend, spec: GroupSpec, group: Any, native: Any, *, owned: bool
) -> "NativeConnection":
    kind = NativeStreamConnection if backend.stream_ordered else NativeConnection
    return kind(backend, spec, group, native, owned=owned)


class NativeConnection(Connection):
    """A backend whose `Work.wait()` blocks the host. A group that is not `owned` is the user's."""

    backend: NativeBackend

    def __init__(
        self, backend: NativeBackend, spec: GroupSpec, group: Any, native: Any, *, owned: bool
    ) -> None:
        super().__init__(backend, spec)
        self.cpu_only = backend.cpu_only_operations
        self.group = group
        self.native = native
        self._owned = owned
        barrier_device = torch.device("cpu") if "cpu" in backend.device_types else spec.device
        self._calls: Any = native_group.GroupCalls(group, spec.size, barrier_device)
        self._waiter = SerialQueue("waiter")
        self._aborted = False

    def is_native(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        if operation == "sendrecv":
            return self.is_native("send", dtype, op) and self.is_native("recv", dtype, op)
        # Whether NaN wins is left open by Gloo and NCCL, and depends on the rank that holds it.
        loses_nan = dtype.is_floating_point and op in ("min", "max")
        return not loses_nan and self.holds(dtype) and self.backend.supports(operation, dtype, op)

    def _issue(self, operation: str, *arguments: Any) -> Any:
        return getattr(self._calls, operation)(*arguments)

    def start(self, call: Call, staging: Staging, async_op: bool) -> Any:
        return staging.run(self._issue), staging, time.monotonic()

    def process_group(self, group: Any) -> Any:
        return self.group

    def become_default(self) -> None:
        if not self.backend.binds_default_group(self.spec):
            self.group.bound_device_id = None  # The backend keeps its own.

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
        # Hooks that the user, or torch's monitors, have added sit on the group.
        hooked = self.backend.stream_ordered or not self._owned or native_group.has_hooks()
        return native_group.issuer(self.group if hooked else self.native, operation, op)

    def wait(self, call: Call, pending: Any) -> None:
        work, staging, issued = pending
        if work is not None:
            try:
                if call[0] in self.backend.pollable_operations:
                    self._poll(work, time.monotonic())
                else:
                    self._wait_aside(work)
            except RuntimeError as error:
                reraise_from_signal_handler(error)
                if time.monotonic() - issued < _NEAR_TIMEOUT * self.timeout.total_seconds():
                    raise
                raise TimeoutError from error
        if staging:
            staging.finish()

    def _poll(self, work: Any, began: float) -> None:
        while True:
            try:
                work.wait(_SLICE)
            except RuntimeError as error:
                reraise_from_signal_handler(error)
                if work.is_completed():
                    work.wait()  # It failed, or it ended just after the slice did.
                    return
                if time.monotonic() - began >= self.timeout.total_seconds():
                    raise TimeoutError from None
            else:
                return

    def _wait_aside(self, work: Any) -> None:
        waited = self._waiter.submit(work.wait, self.timeout)
        if not waited.ends_within(self.seconds):
            raise TimeoutError
        if waited.error:
            raise waited.error

    def set_timeout(self, timeout: timedelta) -> None:
        try:
            self.backend.set_timeout(self.native, timeout)
        except (RuntimeError, AttributeError) as error:
            raise UnsupportedError(
                f"The backend {self.backend.name!r} cannot change the timeout of a live group "
                f"({name_error(error)}). Pass timeout= when you make the mesh."
            ) from error
        super().set_timeout(timeout)

    def operations_issued(self) -> int | None:
        return native_group.operations_issued(self.group)

    def shutdown(self) -> None:
        if self._owned:
            self.group.shutdown()

    def abort(self) -> None:
        if self._owned and self.native is not None and not self._aborted:
            self._aborted = True
            self.backend.abort(self.native)

    def close(self) -> None:
        if self._owned and self.group is not None:
            native_group.detach_monitors(self.group)
        self._waiter.background.stop()
        self._waiter.background.join(WAIT_SLICE)
        self.group = self.native = self._calls = None
        super().close()


class NativeStreamConnection(NativeConnection):
    """A backend on a device's stream. Waiting orders the stream, and leaves a mark in it."""

    on_stream = True

    def __init__(
        self, backend: NativeBackend, spec: GroupSpec, group: Any, native: Any, *, owned: bool
    ) -> None:
        super().__init__(backend, spec, group, native, owned=owned)
        self.aborts_at_timeout = owned and not backend.has_watchdog
        self._in_flight = InFlight(self.bind_own_thread)

    def direct(
        self, operation: str, dtype: torch.dtype, op: str | None, current: Callable[[], Any]
    ) -> Direct:
        issue = self._issuer(operation, op)

        def direct(first: Any, second: Any, nbytes: int, timeout: float) -> None:
            self.wait(current(), (issue(first, second), None, time.monotonic()))

        return direct

    def _issue(self, operation: str, *arguments: Any) -> Any:
        if operation == "barrier":
            # c10d's own barrier blocks the host where neither Ctrl-C nor our timeout reaches.
            return super()._issue("all_reduce", torch.zeros(1, device=self.spec.device), "sum")
        return super()._issue(operation, *arguments)

    def wait(self, call: Call, pending: Any) -> None:
        work, staging, issued = pending
        if work is not None:
            work.wait()
            if finished := self.backend.mark_stream(work, self.spec.device):
                if len(self._in_flight) >= _MARKS_KEPT:
                    self._in_flight.oldest()
                # It counts from now: the mark lies behind all that was queued since the call.
                self._in_flight.add(Mark((call,), time.monotonic(), finished))
                if call[0] == "barrier":
                    block_until(lambda: self._has_succeeded(finished, issued))
        if staging is not None:
            staging.keep_step_for_current_stream()
            staging.finish()

    def _has_succeeded(self, finished: Callable[[], bool], issued: float) -> bool:
        done = finished()  # An abort ends it too, so this is read first.
        if self._aborted:
            raise ConnectionAbortedError("the group was aborted")
        lead = min(self.seconds / 2, _LEAD_ON_WATCHDOG) * self.backend.has_watchdog
        late = time.monotonic() - issued >= self.seconds - lead
        if late and not (done or self.aborts_at_timeout):
            raise TimeoutError
        return done

    def unfinished_call(self, older_than: float) -> Call | None:
        mark = self._in_flight.oldest(older_than)
        return mark.calls[0] if mark else None

    def drain(self) -> None:
        """NCCL's shutdown waits for its kernels too, but no abort can end that wait."""
        block_until(lambda: self._aborted or self._in_flight.oldest() is None)

    def close(self) -> None:
        self._in_flight.clear()
        super().close()
