"""Connections over a `Transport`, whose blocking calls become ordered asynchronous ones."""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from meshcore._comm.connections.base import Direct
from meshcore._comm.connections.python import PythonConnection
from meshcore._comm.derived.framing import MESSAGE, CollectiveLink, Framing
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


class _Synchronized:
    """A transport reads and writes memory itself, where no kernel may be at work meanwhile."""

    def __init__(self, transport: Transport, synchronize: Callable[[], None]) -> None:
        self._transport, self._synchronize = transport, synchronize

    def __getattr__(self, operation: str) -> Callable[..., None]:
        return partial(self.call, getattr(self._transport, operation))

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        self._synchronize()
        function(*arguments)


class TransportConnection(PythonConnection):
    uses_addresses = True

    def __init__(self, backend: Backend, spec: GroupSpec, transport: Transport) -> None:
        super().__init__(backend, spec, transport)
        self._plain = transport
        self._has_streams = spec.device.index is not None and torch.accelerator.is_available()
        if self._has_streams:
            self._transport = _Synchronized(transport, self._synchronize)
        self.compares_calls = transport.compares_calls
        self.derives = not all(self.is_native(*needed) for needed in _SELF_SUFFICIENT)
        self._framing = Framing(self._transport, spec.size) if self.derives else None
        self._collectives = SerialQueue("collectives")
        self.backlog = self._collectives.unfinished
        # A queue for each direction of each pair, so that no message waits behind another pair's.
        self._sends: dict[int, SerialQueue] = defaultdict(lambda: SerialQueue("send"))
        self._receives: dict[int, SerialQueue] = defaultdict(lambda: SerialQueue("recv"))
        self._callbacks = ThreadPool("callbacks")
        self._ended = False

    def _issue(self, operation: str, *arguments: Any) -> None:
        seconds = self.seconds
        if self._framing is None:
            getattr(self._transport, operation)(*arguments, seconds)
            return
        deadline = time.monotonic() + seconds
        if operation in ("send", "recv"):
            getattr(self._framing, operation)(MESSAGE, *arguments, deadline)
        else:
            link = CollectiveLink(self._framing, deadline)
            self._run_or_derive(link, seconds, operation, *arguments)

    def start(self, call: Call, staging: Staging, async_op: bool) -> Future[None] | None:
        queue = self._collectives if call[1] else self._queue_of(call)
        if async_op or queue.unfinished:
            self._synchronize()
            return queue.submit(lambda: self._run_queued(call, staging))
        staging.run(self._issue)
        if staging:
            staging.finish()
        return None

    def direct(
        self, operation: str, dtype: torch.dtype, op: str | None, current: Callable[[], Any]
    ) -> Direct | None:
        direct = self._plain.by_address(operation, dtype, op)
        return partial(self._transport.call, direct) if direct and self._has_streams else direct

    def wait(self, call: Call, pending: Future[None]) -> None:
        self._queue_of(call).run_until(pending)
        while not finishes(pending, WAIT_SLICE):
            pass
        pending.result()

    def _works(self, group: Any) -> Any:
        from meshcore._torch.python_work import HostWorks

        return HostWorks(pending_of, self._callbacks, self._synchronize)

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
        self.bind_own_thread()
        try:
            staging.run(self._issue)
            staging.finish()
        except BaseException as error:
            if not self._ended:
                self.failure = self.failure or (call, error)
            raise
        self._synchronize()

    def _synchronize(self) -> None:
        if self._has_streams:
            self.bind_own_thread()
            torch.accelerator.current_stream(self.spec.device).synchronize()

    def shutdown(self) -> None:
        for queue in (self._collectives, *self._sends.values()):
            if queue.unfinished:
                queue.submit(lambda: None).result()
        self._end(self._plain.close)

    def abort(self) -> None:
        self._end(self._plain.abort)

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
