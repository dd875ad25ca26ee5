"""Connections over a `Transport`, whose blocking calls become ordered asynchronous ones."""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any

import torch

from meshcore._comm.connections.base import Connection, Direct
from meshcore._comm.derived.algorithms import Derived
from meshcore._comm.derived.framing import MESSAGE, Framing
from meshcore._comm.derived.reductions import ARITHMETIC
from meshcore._comm.staging import Staging
from meshcore._comm.work import pending_of
from meshcore._diagnosis.status import Call
from meshcore._util.serial_queue import SerialQueue
from meshcore._util.threads import WAIT_SLICE, ThreadPool, finishes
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
        self._collectives = SerialQueue("collectives")
        self.backlog = self._collectives.unfinished
        # A queue for each direction of each pair, so that no message waits behind another pair's.
        self._sends: dict[int, SerialQueue] = defaultdict(lambda: SerialQueue("send"))
        self._receives: dict[int, SerialQueue] = defaultdict(lambda: SerialQueue("recv"))
        self._callbacks = ThreadPool("callbacks")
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

    def _issue(self, operation: str, *arguments: Any) -> None:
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

    def start(self, call: Call, staging: Staging, async_op: bool) -> Future[None] | None:
        queue = self._collectives if call[1] else self._queue_of(call)
        if async_op or queue.unfinished:
            self._drain_stream()
            return queue.submit(lambda: self._run_queued(call, staging))
        staging.run(self._issue)
        if staging:
            staging.finish()
        return None

    def direct(
        self, operation: str, dtype: torch.dtype, op: str | None, current: Callable[[], Any]
    ) -> Direct | None:
        return self._transport.by_address(operation, dtype, op)

    def wait(self, call: Call, pending: Future[None]) -> None:
        self._queue_of(call).run_until(pending)
        while not finishes(pending, WAIT_SLICE):
            pass
        pending.result()

    def process_group(self, group: Any) -> Any:
        from meshcore._torch.python_group import process_group

        return process_group(self.torch_side(group), self.backend.device_types, self.spec)

    def torch_side(self, group: Any) -> Any:
        """What torch's side of a transport needs from its `Group`."""
        from meshcore._torch.python_group import Served

        calls = group.set_timeout, group.shutdown, group.abort
        return Served(group.communicator, pending_of, self._callbacks, *calls)

    def _queue_of(self, call: Call) -> SerialQueue:
        _, _, dst, src = call
        if src is not None:
            return self._receives[src]
        return self._collectives if dst is None else self._sends[dst]

    def _run_queued(self, call: Call, staging: Staging) -> None:
        if self.failure:
            raise self.failure[1]
        if self._ended:
            raise ConnectionAbortedError("the group was closed")
        if self.spec.device.index is not None:
            self.backend.bind_device(self.spec.device)
        try:
            staging.run(self._issue)
            staging.finish()
        except BaseException as error:
            if not self._ended:
                self.failure = self.failure or (call, error)
            raise
        self._drain_stream()

    def _drain_stream(self) -> None:
        device = self.spec.device
        if device.index is not None and torch.accelerator.is_available():
            torch.accelerator.current_stream(device).synchronize()

    def shutdown(self) -> None:
        for queue in (self._collectives, *self._sends.values()):
            if queue.unfinished:
                queue.submit(lambda: None).result()
        self._end(self._transport.close)

    def abort(self) -> None:
        self._end(self._transport.abort)

    def close(self) -> None:
        for queue in self._queues():
            queue.join(WAIT_SLICE)
        self._callbacks.close()
        super().close()

    def _queues(self) -> list[SerialQueue]:
        return [self._collectives, *self._sends.values(), *self._receives.values()]

    def _end(self, end_transport: Callable[[], None]) -> None:
        if not self._ended:
            self._ended = True
            for queue in self._queues():
                queue.stop()
            end_transport()
