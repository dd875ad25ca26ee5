"""Connections over a `Transport`, whose blocking calls become ordered asynchronous ones."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any

import torch

from meshcore._comm.algorithms import Derived
from meshcore._comm.connection import Connection, Direct, Job
from meshcore._comm.framing import MESSAGE, Framing
from meshcore._comm.ledger import Call, Ledger
from meshcore._comm.reductions import ARITHMETIC
from meshcore._comm.staging import Staging
from meshcore._lane import Lane
from meshcore._threads import WAIT_SLICE, finishes
from meshcore.backend import Backend, GroupSpec, Transport

# With these, `lowering` can do the rest, and collectives never need the pairs' message streams.
_SELF_SUFFICIENT = (
    ("barrier", torch.uint8, None),
    ("broadcast", torch.uint8, None),
    ("all_gather", torch.uint8, None),
    ("all_to_all", torch.uint8, None),
    ("all_reduce", torch.float32, "sum"),
)


class TransportConnection(Connection):
    uses_addresses = True

    def __init__(self, backend: Backend, spec: GroupSpec, transport: Transport) -> None:
        super().__init__(backend, spec)
        self._transport = transport
        self.compares_calls = transport.compares_calls
        self._is_native = cache(self.is_native)
        whole = all(self.is_native(*needed) for needed in _SELF_SUFFICIENT)
        self._framing = None if whole else Framing(transport, spec.size)
        self._collectives = Lane("collectives")
        self.backlog = self._collectives.unfinished
        # A lane for each direction of each pair, so that no message waits behind another pair's.
        self._sends: dict[int, Lane] = defaultdict(lambda: Lane("send"))
        self._receives: dict[int, Lane] = defaultdict(lambda: Lane("recv"))
        self._ended = False

    def is_native(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        if operation in ("send", "recv"):
            return dtype is torch.uint8
        default = getattr(Transport, operation, None)
        if default is None or getattr(type(self._transport), operation) is default:
            return False
        return operation == "barrier" or self._transport.supports(operation, dtype, op)

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        if self.is_native(operation, dtype, op):
            return True
        if operation == "sendrecv":
            return dtype is torch.uint8
        if self._framing is None:
            return False
        return dtype is torch.uint8 if op is None else dtype in ARITHMETIC and op != "avg"

    def issue(self, operation: str, *arguments: Any) -> None:
        seconds = self.seconds
        if self._framing is None:
            getattr(self._transport, operation)(*arguments, seconds)
            return
        deadline = time.monotonic() + seconds
        if operation in ("send", "recv"):
            getattr(self._framing, operation)(MESSAGE, *arguments, deadline)
            return
        dtype = next((a.dtype for a in arguments if isinstance(a, torch.Tensor)), torch.uint8)
        op = next((a for a in arguments if isinstance(a, str)), None)
        if self._is_native(operation, dtype, op):
            getattr(self._transport, operation)(*arguments, seconds)
        else:
            spec = self.spec
            derived = Derived(self._framing, spec.rank, spec.size, spec.device, deadline)
            getattr(derived, operation)(*arguments)

    def start(self, call: Call, job: Job, async_op: bool) -> "Future[None] | None":
        if self.failure:
            raise self.failure[1]
        lane = self._lane_of(call)
        if async_op or lane.unfinished:
            return lane.submit(self._for_another_thread(call, job))
        _run(job)
        return None

    def direct(
        self, operation: str, dtype: torch.dtype, op: str | None, ledger: Ledger
    ) -> Direct | None:
        return self._transport.by_address(operation, dtype, op)

    def wait(self, call: Call, pending: "Future[None]") -> None:
        self._lane_of(call).hasten(pending)
        while not finishes(pending, WAIT_SLICE):
            pass
        pending.result()

    def _lane_of(self, call: Call) -> Lane:
        _, _, dst, src = call
        if src is not None:
            return self._receives[src]
        return self._collectives if dst is None else self._sends[dst]

    def _for_another_thread(self, call: Call, job: Job) -> Callable[[], None]:
        """Carry over the calling thread's device and inference mode, and wait for its stream."""
        inference = torch.is_inference_mode_enabled()
        self._drain_stream()

        def run() -> None:
            if self.failure:
                raise self.failure[1]
            if self._ended:
                raise ConnectionAbortedError("the group was closed")
            if self.spec.device.index is not None:
                self.backend.bind_device(self.spec.device)
            try:
                alike = inference == torch.is_inference_mode_enabled()
                with contextlib.nullcontext() if alike else torch.inference_mode(inference):
                    _run(job)
            except BaseException as error:
                self.failure = self.backlog = self.failure or (call, error)
                raise
            self._drain_stream()

        return run

    def _drain_stream(self) -> None:
        device = self.spec.device
        if device.index is not None and torch.accelerator.is_available():
            torch.accelerator.current_stream(device).synchronize()

    def close(self) -> None:
        for lane in (self._collectives, *self._sends.values()):
            if lane.unfinished:
                lane.submit(lambda: None).result()
        self._end(self._transport.close)

    def abort(self) -> None:
        self._end(self._transport.abort)

    def _end(self, end_transport: Callable[[], None]) -> None:
        if not self._ended:
            self._ended = True
            for lane in (self._collectives, *self._sends.values(), *self._receives.values()):
                lane.stop()
            end_transport()


def _run(job: Job) -> None:
    staging = Staging()
    job(staging)
    if staging:
        staging.finish()
