"""A communicator's life: its calls in flight, its first failure, and its end."""

import contextlib
import copy
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NoReturn, Protocol

import torch

from meshcore._comm.connection import Connection, Job
from meshcore._comm.ledger import Call, Ledger
from meshcore._wording import name_error
from meshcore.errors import ClosedError, CommError, CommTimeoutError, MeshcoreError, MismatchError

# How backends report a broken connection. Anything else came from a signal handler or is a bug,
# and must reach the user as it is.
_BROKEN = (RuntimeError, OSError, EOFError)
# What a transport raises when it knows who is at fault.
_DIAGNOSED = (CommError, MismatchError)


class Witness(Protocol):
    """Who can ask the other ranks."""

    def explain(self, channel: "Channel", error: CommError) -> CommError:
        """Abort the channel's connection, and return `error` with the ranks at fault."""

    def take_note(self, error: CommError | MismatchError) -> None:
        """Hear of a failure whose cause the backend knew, to tell the ranks that ask."""

    def compare(self, channel: "Channel", claim: dict[str, Any]) -> None:
        """Raise `MismatchError` unless all members are about to make the same collective call."""


class Work:
    """An operation that was started with `async_op=True`."""

    __module__ = "meshcore"

    def __init__(self, channel: "Channel", *steps: tuple[Call, Any]) -> None:
        self._channel = channel
        self._steps = [step for step in steps if step[1] is not None]

    def wait(self) -> None:
        """Make the result usable. Leave the call's tensors alone until then.

        On a backend that runs on a device's stream, it makes the current stream wait, and not
        the host. Calling it again is harmless.
        """
        for step in self._steps[:]:
            self._channel.wait(*step)
        self._steps.clear()
        self._channel.unawaited.discard(self)

    def _ended(self) -> bool:
        return all(pending.done() for _, pending in self._steps)

    def _when_ended(self, callback: Callable[[], object]) -> None:
        """Only for transports, whose pending calls are futures."""
        futures: list[Future[None]] = [pending for _, pending in self._steps]
        if futures:
            futures[-1].add_done_callback(lambda _: callback())
        else:
            callback()


class Channel:
    def __init__(self, connection: Connection, ledger: Ledger, witness: Witness | None) -> None:
        self.connection = connection
        self.ledger = ledger
        self.witness = witness
        #: What any further call raises.
        self.ending: MeshcoreError | None = None
        self.closed = False
        #: Gloo drops a message whose `Work` is freed, so they are kept until awaited.
        self.unawaited: set[Work] = set()
        self.on_close: list[Callable[[], None]] = []

    @property
    def failed(self) -> bool:
        return self.ending is not None and not self.closed

    def collective(self, operation: str, job: Job, async_op: bool) -> Work | None:
        if self.ending is not None:
            self.refuse()
        ledger = self.ledger
        ledger.collectives += 1
        call = (operation, ledger.collectives, None, None)
        pending = self._start(call, job, async_op)
        return Work(self, (call, pending)) if async_op else None

    def message(
        self, operation: str, job: Job, dst: int | None, src: int | None, async_op: bool
    ) -> tuple[Call, Any]:
        if self.ending is not None:
            self.refuse()
        if dst is not None:
            self.ledger.sent[dst] += 1
        if src is not None:
            self.ledger.received[src] += 1
        call = (operation, 0, dst, src)
        return call, self._start(call, job, async_op)

    def conclude(self, async_op: bool, *steps: tuple[Call, Any]) -> Work | None:
        """Wait for messages now, or leave that to the caller."""
        work = Work(self, *steps)
        if not async_op:
            work.wait()
            return None
        self.unawaited.add(work)
        return work

    def _start(self, call: Call, job: Job, async_op: bool) -> Any:
        self.ledger.waiting = call
        try:
            pending = self.connection.start(call, job, async_op)
            if pending is not None and not async_op:
                self.connection.wait(call, pending)
                pending = None
        except BaseException as error:
            self.fail(call, error)
        self.ledger.waiting = None
        return pending

    def wait(self, call: Call, pending: Any) -> None:
        if self.ending is not None:
            self.refuse()
        self.ledger.waiting = call
        try:
            self.connection.wait(call, pending)
        except BaseException as error:
            self.fail(call, error)
        self.ledger.waiting = None

    def refuse(self) -> NoReturn:
        assert self.ending is not None
        raise copy.copy(self.ending)

    def fail(self, call: Call, cause: BaseException) -> NoReturn:
        if self.ending is not None:
            if isinstance(cause, (*_BROKEN, *_DIAGNOSED)):
                raise copy.copy(self.ending) from cause
            raise cause
        # An asynchronous call that failed unawaited brings down the next one, and is the cause.
        self.ledger.waiting = call = failure[0] if (failure := self.connection.failure) else call
        what = f"{call[0]} on {self.ledger.describe()}"
        if isinstance(cause, _DIAGNOSED) and cause.ranks:
            self.ending = known = type(cause)(f"{what} failed.\n{cause}", ranks=cause.ranks)
            if self.witness is not None:
                self.witness.take_note(known)
            self.connection.abort()
            raise copy.copy(known) from None
        if not isinstance(cause, (*_BROKEN, CommError)) or type(cause) is torch.OutOfMemoryError:
            self.ledger.interrupted = True
            self.ending = CommError(
                f"{what} was cut short by {name_error(cause)}, so the members are out of step. "
                "Make a new mesh on all ranks, or end the job.",
                ranks=[self.ledger.ranks[self.connection.spec.rank]],
            )
            self.connection.abort()
            raise cause
        if isinstance(cause, TimeoutError):
            self.ledger.timed_out = True
            seconds = self.connection.timeout.total_seconds()
            error: CommError = CommTimeoutError(f"{what} timed out after {seconds:g} s.")
        else:
            error = CommError(f"{what} failed ({name_error(cause)}).")
        self.ending = error
        if self.witness is None:
            self.connection.abort()
        else:
            self.ending = self.witness.explain(self, error)
        raise copy.copy(self.ending) from cause

    def set_timeout(self, timeout: timedelta) -> None:
        if self.ending is not None:
            self.refuse()
        self.connection.set_timeout(timeout)

    def close(self) -> None:
        """End in good order, unless it is too late for that."""
        if self.ending is not None:
            self.abort()
            return
        self.mark_closed()
        self.connection.close()

    def abort(self) -> None:
        self.mark_closed()
        with contextlib.suppress(*_BROKEN):  # It may be broken already.
            self.connection.abort()

    def mark_closed(self) -> None:
        self.closed = True
        for let_go in self.on_close:
            let_go()
        self.ending = ClosedError(
            f"The communicator of {self.ledger.describe()} is closed. Make a new mesh, and take "
            "the communicator from that."
        )

    def release(self) -> None:
        self.unawaited.clear()
        self.connection.release()
