"""Connections to c10d backends whose calls run on a device's stream, such as NCCL."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from meshcore._comm.connections.base import Direct
from meshcore._comm.connections.in_flight import InFlight, Mark, block_until
from meshcore._comm.connections.native import NativeConnection
from meshcore._comm.staging import Staging
from meshcore._diagnosis.status import UNKNOWN_CALL, Call
from meshcore._util.threads import ThreadPool, wait_for_future
from meshcore._util.timeouts import TIMEOUTS
from meshcore.backend import GroupSpec, NativeBackend

_MARKS_KEPT = 32


class NativeStreamConnection(NativeConnection):
    """Waiting for a call makes the current stream wait, and records a `Mark` on that stream.

    The first call that needs a peer blocks the host while the backend connects to that peer. No
    backend has a timeout for that, so the `StreamMonitor` aborts the group to end it.
    """

    on_stream = True

    def __init__(
        self, backend: NativeBackend, spec: GroupSpec, group: Any, native: Any, *, owned: bool
    ) -> None:
        super().__init__(backend, spec, group, native, owned=owned)
        self.aborts_at_timeout = owned and not backend.has_watchdog
        self._in_flight = InFlight(self.bind_own_thread)
        self._is_lazy = backend.connects_lazily(spec.options if owned else None)
        #: The `dst` and `src` of each call so far, if the group is lazy. Collectives have neither.
        self._peers_used: set[tuple[int | None, int | None]] = set()

    def direct(
        self, operation: str, dtype: torch.dtype, op: str | None, current: Callable[[], Any]
    ) -> Direct:
        issue = self._issuer(operation, op)

        def direct(first: Any, second: Any, nbytes: int, timeout: float) -> None:
            call, issued = current(), time.monotonic()
            self.wait(call, (self._launch(call, issued, issue, first, second), None, issued))

        return direct

    def start(self, call: Call, staging: Staging, async_op: bool) -> Any:
        issued = time.monotonic()
        return staging.run(partial(self._launch, call, issued, self._issue)), staging, issued

    def _issue(self, operation: str, *arguments: Any) -> Any:
        if operation == "barrier":
            # A rank whose values are wrong must not let its peers pass the barrier.
            block_until(self._is_healthy)
            # c10d's own barrier blocks the host and ignores Ctrl-C and our timeout.
            return super()._issue("all_reduce", torch.zeros(1, device=self.spec.device), "sum")
        return super()._issue(operation, *arguments)

    def _launch(self, call: Call, issued: float, issue: Callable[..., Any], *arguments: Any) -> Any:
        self.issuing_since = issued
        try:
            if self._is_lazy and call[2:] not in self._peers_used:
                self._peers_used.add(call[2:])
                work = self._issue_on_thread(partial(issue, *arguments))
            else:
                work = issue(*arguments)
            self._require_not_aborted()
        except (RuntimeError, ConnectionAbortedError) as error:
            self.reraise(error, issued, self.seconds)
        finally:
            self.issuing_since = None
        return work

    def _issue_on_thread(self, issue: Callable[[], Any]) -> Any:
        """An abort cannot interrupt a communicator's creation, so use a thread for it."""
        stream = torch.accelerator.current_stream(self.spec.device)
        inference = torch.is_inference_mode_enabled()

        def issue_as_caller() -> Any:
            self.bind_own_thread()
            with stream, torch.inference_mode(inference):
                return issue()

        with contextlib.closing(ThreadPool("connect")) as threads:
            issuing = threads.submit(issue_as_caller)
            if wait_for_future(issuing, self.seconds, lambda: self._aborted):
                return issuing.result()
        self._require_not_aborted()
        raise TimeoutError

    def wait(self, call: Call, pending: Any) -> None:
        work, staging, issued = pending
        if work is not None:
            try:
                work.wait()
            except RuntimeError as error:
                self.reraise(error, issued, self.seconds)
            if finished := self.backend.mark_stream(work, self.spec.device):
                if len(self._in_flight) >= _MARKS_KEPT:
                    self._in_flight.oldest()
                # The timeout counts from now, since the mark follows all work queued so far.
                self._in_flight.add(Mark((call,), time.monotonic(), finished))
                if call[0] == "barrier":
                    block_until(lambda: self._has_succeeded(finished, issued))
        if staging is not None:
            staging.keep_step_for_current_stream()
            staging.finish()

    def _has_succeeded(self, finished: Callable[[], bool], issued: float) -> bool:
        if finished():
            return self._is_healthy()  # An aborted call also counts as finished.
        self._require_not_aborted()
        lead = 0.0
        if self.backend.has_watchdog:
            lead = min(self.seconds / 2, TIMEOUTS.barrier_lead)
        if time.monotonic() - issued >= self.seconds - lead and not self.aborts_at_timeout:
            raise TimeoutError
        return False

    def _is_healthy(self) -> bool:
        """False if a backend on this device has failed. Raises once this group is aborted."""
        failed = self.device_has_failed()
        self._require_not_aborted()
        return not failed

    def _require_not_aborted(self) -> None:
        if self._aborted:
            raise ConnectionAbortedError("the group was aborted")

    def poll(self) -> tuple[Call, Exception] | None:
        native = self.native
        error = None if native is None else self.backend.failure(native)
        if error is None:
            return None
        # The backend's own abort may have finished the call, so its event proves nothing.
        mark = self._in_flight.first()
        return (mark.calls[0] if mark else UNKNOWN_CALL), error

    def unfinished_call(self, older_than: float) -> Call | None:
        mark = self._in_flight.oldest(older_than)
        return mark.calls[0] if mark else None

    def drain(self) -> None:
        """NCCL's shutdown waits for its kernels too, but no abort can end that wait."""
        block_until(lambda: self._aborted or self._in_flight.oldest() is None)

    def close(self) -> None:
        self._in_flight.clear()
        super().close()
