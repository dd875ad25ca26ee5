"""Connections over a `StreamTransport`.

A blocking call goes on the caller's stream, and an asynchronous one on the group's own. Each is
ordered after the previous call, whichever stream that used.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshcore._comm.connections.in_flight import InFlight, Mark, block_until
from meshcore._comm.staging import Staging
from meshcore._comm.state import GroupState
from meshcore._comm.work import Work, pending_of
from meshcore._diagnosis.status import Call
from meshcore._transports.base import PythonConnection
from meshcore._util.timeouts import TIMEOUTS
from meshcore.backend import Backend, GroupSpec, StreamTransport


@dataclass(slots=True)
class _Launch:
    """Calls that are enqueued together."""

    calls: list[tuple[Call, Staging]] = field(default_factory=list)
    #: None until they are enqueued.
    end: torch.Event | None = None

    def done(self) -> bool:
        return self.end is not None and self.end.query()


class _StreamLink:
    def __init__(self, transport: StreamTransport, stream: torch.Stream) -> None:
        self._transport, self._stream, self._grouping = transport, stream, False

    def send(self, t: Tensor, dst: int) -> None:
        self._transport.send(t, dst, self._stream)

    def recv(self, t: Tensor, src: int) -> None:
        self._transport.recv(t, src, self._stream)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with contextlib.ExitStack() as ending:
            if not self._grouping:
                self._transport.group_start()
                self._grouping = True
                ending.callback(self._transport.group_end)
                ending.callback(setattr, self, "_grouping", False)
            yield


class StreamConnection(PythonConnection):
    on_stream = waits_repeat = aborts_at_timeout = True

    def __init__(self, backend: Backend, spec: GroupSpec, transport: StreamTransport) -> None:
        if spec.device.index is None:
            raise TypeError(
                f"a StreamTransport needs an accelerator, but the group is on {spec.device}. "
                "Return a meshcore.Transport there"
            )
        super().__init__(backend, spec, transport)
        self.devices = {spec.device}
        self._in_flight = InFlight(self.bind_own_thread)
        self._own_stream = torch.Stream(spec.device)
        self._last: tuple[torch.Stream, torch.Event] | None = None
        self._batch, self._batching = _Launch(), False
        #: The last calls to be enqueued, and the last that are known to have succeeded.
        self._latest: Sequence[Call] = ()
        self._succeeded: Sequence[Call] = self._latest
        self._launching = threading.RLock()
        self._ending = threading.Lock()
        self._ended = False

    def start(self, call: Call, staging: Staging, async_op: bool) -> _Launch | None:
        with self._launching:
            if call[1] or not async_op:
                self._launch_batch()
                launch = _Launch([(call, staging)])
                self._launch(launch, self._own_stream if async_op else self._current_stream())
                return launch if async_op or call[0] == "barrier" else None
            batch = self._batch
            batch.calls.append((call, staging))
            if not self._batching:
                self._launch_batch()
            return batch

    @contextlib.contextmanager
    def batching(self) -> Iterator[None]:
        """Hold back the messages started in this block, to enqueue them with the next one."""
        self._batching = True
        try:
            yield
        finally:
            self._batching = False

    def follow(self, group: GroupState, job: Callable[[], object]) -> Work:
        """Enqueue local work on the results of the calls so far."""
        with self._launching:
            self._launch_batch()
            self._enqueue(launch := _Launch(), self._own_stream, [], job)
        return Work(group, (("wait", 0, None, None), launch))

    def wait(self, call: Call, pending: _Launch) -> None:
        if pending.end is None:
            with self._launching:
                self._launch_batch()
        assert pending.end is not None
        if call[0] == "barrier":
            block_until(partial(self._has_succeeded, pending))
        self._current_stream().wait_event(pending.end)

    def _has_succeeded(self, launch: _Launch) -> bool:
        done = launch.done()  # Read this first, since an aborted call also counts as done.
        if self._ended:
            raise ConnectionAbortedError("the group was aborted")
        if done and (failure := self.poll()):
            raise failure[1]
        return done

    def _current_stream(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.spec.device)

    def _launch_batch(self) -> None:
        if self._batch.calls:
            batch, self._batch = self._batch, _Launch()
            self._launch(batch, self._own_stream)

    def _launch(self, launch: _Launch, stream: torch.Stream) -> None:
        calls, stagings = zip(*launch.calls, strict=True)
        launch.calls = []
        link = _StreamLink(self._transport, stream)

        def run(buffers: object) -> None:
            """`buffers` keeps alive what `finish` drops, which the device still needs."""
            with link.together() if len(stagings) > 1 else contextlib.nullcontext():
                for staging in stagings:
                    staging.run(partial(self._run_or_derive, link, stream))
            for staging in stagings:
                staging.finish()

        self._enqueue(launch, stream, calls, partial(run, [list(s) for s in stagings]))

    def _enqueue(
        self, launch: _Launch, stream: torch.Stream, calls: Sequence[Call], job: Callable[[], Any]
    ) -> None:
        current = self._current_stream()
        if stream != current:
            stream.wait_stream(current)
        if self._last and self._last[0] != stream:
            stream.wait_event(self._last[1])
        self._in_flight.oldest()  # This drops the marks that have finished.
        # Add the mark first, so that the timeout also applies if the library blocks the host.
        mark = Mark(calls, time.monotonic(), launch.done, stream.record_event().query, job)
        self._in_flight.add(mark)
        self._latest = calls or self._latest
        try:
            with stream:
                job()
        finally:
            launch.end = stream.record_event()
            self._last = stream, launch.end

    def _works(self, group: GroupState) -> Any:
        from meshcore._torch.python.work import StreamWorks

        follow = partial(self.follow, group)
        return StreamWorks(pending_of, follow, self.spec.device, self.batching)

    def unfinished_call(self, older_than: float) -> Call | None:
        mark = self._in_flight.oldest(older_than)
        if mark is None:
            return None
        calls = [*mark.calls, *self._in_flight.after(mark)]
        return calls[0] if calls else None

    def device_backlog(self) -> tuple[Sequence[Call], Sequence[Call]]:
        if (mark := self._in_flight.oldest()) is None:
            return (), ()
        later = self._in_flight.after(mark)
        return (mark.calls, later) if mark.begun() else ((), [*mark.calls, *later])

    def poll(self) -> tuple[Call, Exception] | None:
        """A call can fail and finish between two polls, so poll once more after the last call."""
        latest = self._latest
        if latest is self._succeeded:
            return None
        unfinished = self.unfinished_call(0)
        with self._ending:
            try:
                if not self._ended:
                    self._transport.poll()
            except Exception as error:
                return unfinished or latest[0], error
        if unfinished is None:
            self._succeeded = latest
        return None

    def drain(self) -> None:
        with self._launching:
            self._launch_batch()
        block_until(self._is_idle)

    def shutdown(self) -> None:
        try:
            self.drain()
        except BaseException:
            self.abort()
            raise
        self._end(self._transport.close)

    def _is_idle(self) -> bool:
        mark = self._in_flight.oldest()
        if failure := self.poll():
            raise failure[1]
        if self._ended or mark is None:
            return True
        if time.monotonic() - mark.issued > self.seconds:
            raise TimeoutError(f"the device did not finish its calls in {self.seconds:g} s")
        return False

    def abort(self) -> None:
        self._end(self._transport.abort)

    def _end(self, end_transport: Callable[[], None]) -> None:
        with self._ending:
            ended, self._ended = self._ended, True
        if not ended:
            end_transport()

    def close(self) -> None:
        """Tensors that the device is still using after the wait stay alive with this object."""
        deadline = time.monotonic() + TIMEOUTS.device_release
        block_until(lambda: self._in_flight.oldest() is None or time.monotonic() > deadline)
        self._last, self._batch = None, _Launch()
        super().close()
