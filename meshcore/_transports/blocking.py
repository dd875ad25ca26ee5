"""Connections over a `Transport`, whose blocking calls are queued to make them asynchronous."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from meshcore._comm.connections.base import Direct
from meshcore._comm.staging import Staging
from meshcore._comm.state import GroupState
from meshcore._comm.work import Work, pending_of
from meshcore._diagnosis.status import Call
from meshcore._torch.compat import set_grad_enabled
from meshcore._transports.base import PythonConnection
from meshcore._transports.framing import Framing
from meshcore._transports.mailbox import UNLIMITED, CollectiveLink, Mailbox, Receive
from meshcore._util.job import Job
from meshcore._util.serial_queue import SerialQueue
from meshcore._util.threads import WAIT_SLICE, ThreadPool
from meshcore.backend import Backend, GroupSpec, Transport
from meshcore.errors import MismatchError

# If a transport has these, `Lowering` derives all other collectives without sends and receives.
_SELF_SUFFICIENT = (
    ("barrier", torch.uint8, None),
    ("broadcast", torch.uint8, None),
    ("all_gather", torch.uint8, None),
    ("all_to_all", torch.uint8, None),
    ("all_reduce", torch.float32, "sum"),
)
_LOCAL_WORK: Call = ("wait", 0, None, None)


class _Synchronized:
    """Waits for the stream before each call, since a transport accesses memory directly."""

    def __init__(self, transport: Transport, synchronize: Callable[[], None]) -> None:
        self._transport, self._synchronize = transport, synchronize

    def __getattr__(self, operation: str) -> Callable[..., None]:
        return partial(self.call, getattr(self._transport, operation))

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        self._synchronize()
        function(*arguments)


class TransportConnection(PythonConnection):
    uses_addresses = matches_tags = True

    def __init__(self, backend: Backend, spec: GroupSpec, transport: Transport) -> None:
        super().__init__(backend, spec, transport)
        self._plain = transport
        self._on_device = spec.device.index is not None
        self._has_streams = self._on_device and torch.accelerator.is_available()
        if self._has_streams:
            self._transport = _Synchronized(transport, self._synchronize)
        self.compares_calls = transport.compares_calls
        self.direct_operations = transport.operations_by_address
        self.derives = not all(self.is_native(*needed) for needed in _SELF_SUFFICIENT)
        self._framing = Framing(self._transport, spec.device, "cpu" in backend.device_types)
        others = [member for member in range(spec.size) if member != spec.rank]
        self._mailbox = Mailbox(self._framing, others, self.bind_own_thread, self._wrong_size)
        self._collectives = SerialQueue("collectives")
        self.backlog = self._collectives.unfinished
        # A queue for each peer, so that no message waits behind another pair's.
        self._sends: dict[int, SerialQueue] = defaultdict(lambda: SerialQueue("send"))
        self._callbacks = ThreadPool("callbacks")
        self._ended = False

    def _issue(self, seconds: float, operation: str, *arguments: Any) -> None:
        if self.derives:
            link = CollectiveLink(self._framing, self._mailbox, time.monotonic() + seconds)
            self._run_or_derive(link, seconds, operation, *arguments)
        else:
            getattr(self._transport, operation)(*arguments, seconds)

    def _send(self, tag: int, operation: str, data: torch.Tensor, dst: int) -> None:
        """As on Gloo, a message's timeout starts when a caller waits for it."""
        queue = self._sends.get(dst)
        seconds = UNLIMITED if queue and queue.background.is_current() else self.seconds
        self._framing.send(data, dst, tag, time.monotonic() + seconds)

    def send_now(self, data: torch.Tensor, dst: int, seconds: float) -> None:
        """For a part of a composite group, whose messages need no tag and no queue."""
        if self.derives:  # The collectives use the same stream.
            self._framing.send(data, dst, 0, time.monotonic() + seconds)
        else:
            self._transport.send(data, dst, seconds)

    def recv_now(self, data: torch.Tensor, src: int, seconds: float) -> None:
        if self.derives:
            receive = self._mailbox.post(Receive(data, src, 0), False)
            self._mailbox.wait(receive, time.monotonic() + seconds)
        else:
            self._transport.recv(data, src, seconds)

    def start(self, call: Call, staging: Staging, async_op: bool) -> Job | None:
        if call[1]:  # Only a collective has a sequence number.
            queue, issue = self._collectives, partial(self._issue, self.seconds)
        elif call[2] is not None:
            queue, issue = self._sends[call[2]], partial(self._send, staging.tag or 0)
        else:
            return self._post(call, staging, async_op) if staging.step else None
        if async_op or queue.unfinished:
            if self._has_streams:
                self._synchronize()
            return queue.submit(self._run_queued, call, staging, issue)
        staging.run(issue)
        if staging:
            staging.finish()
        return None

    def _post(self, call: Call, staging: Staging, async_op: bool) -> Receive:
        self._synchronize()
        tag = staging.tag
        finish = partial(self._finish, staging) if staging or self._has_streams else None
        receive = Receive(staging.step[1], call[3], tag or 0, tag is None, finish)
        if async_op:
            receive.when_ended(partial(self._record_failure, call, receive))
        return self._mailbox.post(receive, async_op)

    def _finish(self, staging: Staging) -> None:
        staging.finish()
        self._synchronize()

    def _record_failure(self, call: Call, job: Job) -> None:
        if job.error and not self._ended:
            self.failure = self.failure or (call, job.error)

    def follow(self, group: GroupState, job: Callable[[], object]) -> Work:
        """Queue local work on the results of the collectives so far."""
        staging = Staging()
        staging.step = ("wait",)
        queued = self._collectives.submit(self._run_queued, _LOCAL_WORK, staging, lambda _: job())
        return Work(group, (_LOCAL_WORK, queued))

    def direct(
        self, operation: str, dtype: torch.dtype, op: str | None, current: Callable[[], Any]
    ) -> Direct | None:
        direct = self._plain.by_address(operation, dtype, op)
        return partial(self._transport.call, direct) if direct and self._has_streams else direct

    def unchecked_all_reduce(self) -> Callable[[object, object, float], bool] | None:
        return None if self._on_device else self._plain.unchecked_all_reduce

    def wait(self, call: Call, pending: Job) -> None:
        if type(pending) is Receive:
            self._mailbox.wait(pending, time.monotonic() + self.seconds)
            return
        if call[2] is not None:
            queue, seconds = self._sends[call[2]], self.seconds
        else:  # A collective applies the timeout itself.
            queue, seconds = self._collectives, math.inf
        queue.run_until(pending)
        pending.wait(seconds)

    def _start_queued(self) -> None:
        if self._collectives.unfinished:
            self._collectives.background.wake()

    def _works(self, group: GroupState) -> Any:
        from meshcore._torch.python.work import HostWorks

        return HostWorks(
            pending_of, partial(self.follow, group), self._start_queued, self._callbacks
        )

    def _run_queued(self, call: Call, staging: Staging, issue: Callable[..., None]) -> None:
        if self.failure:
            raise self.failure[1]
        if self._ended:
            raise ConnectionAbortedError("the group was closed")
        if self._on_device:
            self.bind_own_thread()
        grad_enabled = torch.is_grad_enabled()
        set_grad_enabled(False)  # The output may have joined an autograd graph since the call.
        try:
            staging.run(issue)
            if staging:
                staging.finish()
        except BaseException as error:
            if not self._ended:
                self.failure = self.failure or (call, error)
            raise
        finally:
            set_grad_enabled(grad_enabled)
        if self._has_streams:
            self._synchronize()

    def _wrong_size(self, src: int, sent: int, expected: int) -> Exception:
        pair = self.spec.ranks[src], self.spec.ranks[self.spec.rank]
        text = f"rank {pair[0]} sends {sent} bytes to rank {pair[1]}, which expects {expected}"
        if not self.compares_calls:
            return RuntimeError(text)
        cure = "Both must agree on the size and the dtype of what passes between them."
        return MismatchError(f"  {text}.\n{cure}", ranks=pair)

    def _synchronize(self) -> None:
        if self._has_streams:
            self.bind_own_thread()
            torch.accelerator.current_stream(self.spec.device).synchronize()

    def shutdown(self) -> None:
        deadline = time.monotonic() + self.seconds
        for queue in self._queues():
            if queue.unfinished:
                left = math.inf if queue is self._collectives else deadline - time.monotonic()
                if not queue.submit(lambda call: None, _LOCAL_WORK).ends_within(left):
                    self.abort()
        self._end(self._plain.close)

    def abort(self) -> None:
        self._end(self._plain.abort)

    def close(self) -> None:
        threads = [queue.background for queue in self._queues()] + self._mailbox.readers()
        for thread in threads:
            thread.join(WAIT_SLICE)
        self._callbacks.close()
        super().close()

    def _queues(self) -> list[SerialQueue]:
        return [self._collectives, *self._sends.values()]

    def _end(self, end_transport: Callable[[], None]) -> None:
        if not self._ended:
            self._ended = True
            for queue in self._queues():
                queue.background.stop()
            self._mailbox.stop()
            end_transport()
