"""`Part`: a group of any backend, presented to a `CompositeBackend` as a blocking `Transport`.

A part raises its backend's errors as they are. The whole group then finds who is at fault, since
that may be a rank outside the part.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor

from meshcore._comm.connections.base import Connection
from meshcore._comm.connections.in_flight import block_until
from meshcore._comm.connections.native import NativeConnection
from meshcore._comm.group import Group
from meshcore._comm.stream_monitor import monitor
from meshcore._diagnosis.status import Call
from meshcore._transports.blocking import TransportConnection
from meshcore._util.serial_queue import SerialQueue
from meshcore._util.threads import WAIT_SLICE, is_own_thread
from meshcore._util.timeouts import TIMEOUTS
from meshcore.backend import Backend, NativeBackend, Transport
from meshcore.errors import MismatchError, UnsupportedError


class _PartGroup(Group):
    def fail(self, call: Call, cause: BaseException) -> NoReturn:
        self.call = None
        if isinstance(cause, MismatchError):  # A part's minority may be the whole group's majority.
            headline = f"  In its part {self.label}, the steps of the calls differ:"
            raise MismatchError(f"{headline}\n{cause}", ranks=self.ranks) from cause
        raise cause


def own_timeout(backend: Backend, timeout: timedelta) -> timedelta:
    """The timeout that a part's backend gets. A watchdog must leave time to raise an error."""
    has_watchdog = isinstance(backend, NativeBackend) and backend.has_watchdog
    return timeout + timedelta(seconds=TIMEOUTS.barrier_lead if has_watchdog else 0)


def make_part(connection: Connection) -> "Part":
    if connection.on_stream:
        return _StreamPart(connection)
    return _NativePart(connection) if isinstance(connection, NativeConnection) else Part(connection)


class Part(Transport):
    """It has every collective for every dtype that its devices hold, as `comm()` does."""

    def __init__(self, connection: Connection) -> None:
        self.group = _PartGroup(connection, connection.spec.name, connection.spec.description)
        self._calls = self.group.calls
        self._seconds = (
            connection.timeout - own_timeout(connection.backend, timedelta())
        ).total_seconds()

    def supports(self, operation: str, dtype: torch.dtype, op: str | None) -> bool:
        return self.group.connection.holds(dtype)

    def send(self, t: Tensor, dst: int, timeout: float) -> None:
        self._require_open()
        assert isinstance(self.group.connection, TransportConnection)
        self.group.connection.send_now(t, dst, timeout)

    def recv(self, t: Tensor, src: int, timeout: float) -> None:
        self._require_open()
        assert isinstance(self.group.connection, TransportConnection)
        self.group.connection.recv_now(t, src, timeout)

    def barrier(self, timeout: float) -> None:
        self._run(timeout, self._calls.barrier)

    def broadcast(self, t: Tensor, src: int, timeout: float) -> None:
        self._run(timeout, self._calls.broadcast, t, src)

    def all_reduce(self, t: Tensor, op: str, timeout: float) -> None:
        self._run(timeout, self._calls.all_reduce, t, op)

    def reduce(self, t: Tensor, dst: int, op: str, timeout: float) -> None:
        self._run(timeout, self._calls.reduce, t, dst, op)

    def all_gather(self, out: Tensor, t: Tensor, timeout: float) -> None:
        self._run(timeout, self._calls.all_gather, out, t)

    def reduce_scatter(self, out: Tensor, t: Tensor, op: str, timeout: float) -> None:
        self._run(timeout, self._calls.reduce_scatter, out, t, op)

    def all_to_all(
        self, out: Tensor, t: Tensor, out_counts: list[int], in_counts: list[int], timeout: float
    ) -> None:
        self._run(timeout, self._calls.all_to_all, out, t, out_counts, in_counts)

    def gather(self, out: Tensor | None, t: Tensor, dst: int, timeout: float) -> None:
        self._run(timeout, self._calls.gather, out, t, dst)

    def scatter(self, out: Tensor, t: Tensor | None, src: int, timeout: float) -> None:
        self._run(timeout, self._calls.scatter, out, t, src)

    def close(self) -> None:
        self.group.shutdown()

    def abort(self) -> None:
        self.group.abort()

    def release(self) -> None:
        """Free the threads and the sockets. A part that is still open is aborted."""
        self.group.close()

    def _run(self, timeout: float, call: Callable[..., object], *arguments: Any) -> None:
        self._require_open()
        if timeout != self._seconds:
            self.group.set_timeout(own_timeout(self.group.backend, timedelta(seconds=timeout)))
            self._seconds = timeout
        call(*arguments)

    def _require_open(self) -> None:
        if self.group.stopped:
            raise ConnectionAbortedError("the group was closed")


class _NativePart(Part):
    """On a c10d backend that blocks the host, such as Gloo."""

    def __init__(self, connection: NativeConnection) -> None:
        super().__init__(connection)
        self._connection = connection
        #: Ctrl-C cannot end the wait for a message, so the caller's thread leaves that to these.
        self._waiters: dict[tuple[str, int], SerialQueue] = defaultdict(
            lambda: SerialQueue("waiter")
        )
        self._unfinished: set[object] = set()

    def send(self, t: Tensor, dst: int, timeout: float) -> None:
        self._message("send", t.cpu() if "send" in self._connection.cpu_only else t, dst, timeout)

    def recv(self, t: Tensor, src: int, timeout: float) -> None:
        if t.is_cpu or "recv" not in self._connection.cpu_only:
            self._message("recv", t, src, timeout)
        else:
            on_cpu = torch.empty_like(t, device="cpu")
            self._message("recv", on_cpu, src, timeout)
            t.copy_(on_cpu)

    def _message(self, operation: str, t: Tensor, peer: int, timeout: float) -> None:
        self._require_open()
        began = time.monotonic()
        work = getattr(self._connection.native, operation)([t], peer, 0)
        self._unfinished.add(work)
        try:
            self._wait(work, (operation, peer), timeout)
        except RuntimeError as error:
            self._connection.reraise(error, began, timeout)
        self._unfinished.discard(work)

    def _wait(self, work: Any, direction: tuple[str, int], seconds: float) -> None:
        timeout = timedelta(seconds=max(seconds, 0.001))  # To c10d, 0 ms means the group's timeout.
        if is_own_thread():
            work.wait(timeout)
        else:
            self._waiters[direction].submit(work.wait, timeout).wait(seconds)

    def close(self) -> None:
        """Only an abort ends the wait for a message."""
        if self._unfinished:
            self.abort()
        else:
            super().close()

    def release(self) -> None:
        if not self.group.stopped:
            self.abort()
        for waiter in self._waiters.values():
            waiter.background.stop()
            waiter.background.join(WAIT_SLICE)
        self._unfinished.clear()
        super().release()


class _StreamPart(Part):
    """Its calls go on the current stream, and return once the device has finished them."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        monitor().add(self.group)

    def send(self, t: Tensor, dst: int, timeout: float) -> None:
        raise self._no_messages()

    def recv(self, t: Tensor, src: int, timeout: float) -> None:
        raise self._no_messages()

    def _no_messages(self) -> UnsupportedError:
        return UnsupportedError(
            f"A part on {self.group.backend.name!r} has no messages, since on a stream one would "
            "hold up all later calls. Send them through a part on the CPU."
        )

    def _run(self, timeout: float, call: Callable[..., object], *arguments: Any) -> None:
        deadline = time.monotonic() + timeout
        super()._run(timeout, call, *arguments)
        end = torch.accelerator.current_stream(self.group.connection.spec.device).record_event()
        block_until(lambda: self._has_succeeded(end, deadline))

    def _has_succeeded(self, end: torch.Event, deadline: float) -> bool:
        finished = end.query()  # Read this first, since an aborted call also counts as finished.
        failure = self.group.connection.poll()
        self._require_open()
        self.group.check_healthy()
        if failure:
            raise failure[1]
        if not finished and time.monotonic() > deadline:
            raise TimeoutError
        return finished and not self.group.connection.device_has_failed()

    def close(self) -> None:
        """NCCL's shutdown waits for other ranks. The device is idle, so an abort loses nothing."""
        backend = self.group.backend
        if isinstance(backend, NativeBackend) and backend.can_abort:
            self.abort()
        else:
            super().close()

    def release(self) -> None:
        monitor().remove([self.group])
        super().release()
