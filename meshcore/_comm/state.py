"""`GroupState`: starts a group's calls, counts them, and keeps the first failure."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, NoReturn

import torch

from meshcore._comm.aborting import abort_together
from meshcore._comm.connections.base import Connection
from meshcore._comm.staging import Staging
from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._diagnosis.status import Call, GroupStatus, Health
from meshcore._diagnosis.verdict import Verdict
from meshcore._store.identity import RankSet
from meshcore._torch.intercept import recording
from meshcore._torch.profiling import is_profiling
from meshcore._util.fork import inherited_error, register_for_fork
from meshcore._util.formatting import format_error, format_ranks
from meshcore._util.signals import from_signal_handler
from meshcore._util.threads import WAIT_SLICE, wait_for_future
from meshcore._util.timeouts import TIMEOUTS
from meshcore.backend import NativeBackend
from meshcore.errors import CommError, CommTimeoutError, MeshcoreError, MismatchError

# Backends report a broken connection with these. Any other exception reaches the user unchanged.
_BROKEN = (RuntimeError, OSError, EOFError, CommError, MismatchError)


class GroupState:
    """The part of a `Group` that its calls use."""

    def __init__(
        self,
        connection: Connection,
        group_id: str,
        label: str,
        diagnoser: Diagnoser | None,
        *,
        checked: bool,
    ) -> None:
        self.connection, self.backend = connection, connection.backend
        self.id, self.ranks, self.name = group_id, connection.spec.ranks, connection.spec.name
        #: The error that any further call raises.
        self.error: MeshcoreError | None = None
        #: The diagnosis that another thread is running, if that thread found the failure.
        self.explanation: Future[None] | None = None
        self.health = Health.HEALTHY
        self.on_close: list[Callable[[], object]] = []
        self.collectives = 0
        #: Whether the group itself records its calls for the watchdog.
        self.records_calls = False
        #: The call that this rank is in. Its peers are ranks in the group.
        self.call: Call | None = None
        #: Gloo drops a message whose `Work` is freed, so each `Work` is kept until it is awaited.
        self.unawaited: set[object] = set()
        self._failed_call: Call | None = None
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._labels = [label]
        self.diagnoser = diagnoser if len(self.ranks) > 1 else None
        self._inherited = False
        self.checked = checked and self.diagnoser is not None
        if checked and self.diagnoser:
            from meshcore._diagnosis.check import CallCheck

            self._check = CallCheck(self.diagnoser, group_id, self.ranks)
        register_for_fork(self)

    @property
    def label(self) -> str:
        """The group's name in messages, such as "dimension 'dp' (ranks 0, 2)"."""
        # The world's label comes first, but a dimension's label is more informative.
        labels = [label for label in self._labels if label != "the world"] or self._labels
        return f"{' / '.join(labels[:4])} ({self._members[1]})"

    def add_label(self, label: str) -> None:
        if label not in self._labels:
            self._labels.append(label)

    @property
    def failed(self) -> bool:
        return self.health != Health.HEALTHY or self.connection.failure is not None

    def status(self) -> GroupStatus:
        """The counts and the current call. Calls that the device has not begun are left out."""
        running, queued = self._device_backlog()
        sent = self._by_global_rank(self._sent, queued=[call[2] for call in queued])
        received = self._by_global_rank(self._received, queued=[call[3] for call in queued])
        collectives = next((call[1] - 1 for call in queued if call[1]), self.collectives)
        if running or queued:
            call = _summarize_batch(running)
        else:
            call = self._failed_call or self.call or self.unfinished_call(TIMEOUTS.stuck_on_device)
        if call:
            dst, src = (None if member is None else self.ranks[member] for member in call[2:])
            call = (call[0], call[1], dst, src)
        # Gloo's own count includes messages, so after any message it cannot show who is behind.
        issued = None if sent or received else self.connection.operations_issued()
        counts = collectives, sent, received, issued
        return GroupStatus(self.label, self._members[0], *counts, call, self.health)

    def _by_global_rank(self, counts: Counter[int], queued: list[int | None]) -> dict[int, int]:
        snapshot = dict(counts)  # Another thread may be counting.
        return {self.ranks[peer]: count - queued.count(peer) for peer, count in snapshot.items()}

    def _device_backlog(self) -> tuple[Sequence[Call], Sequence[Call]]:
        return ((), ()) if self.error else self.connection.device_backlog()

    def unfinished_call(self, older_than: float) -> Call | None:
        return None if self.error else self.connection.unfinished_call(older_than)

    @property
    def is_native(self) -> bool:
        return isinstance(self.backend, NativeBackend)

    @property
    def on_stream(self) -> bool:
        return self.connection.on_stream

    @property
    def seconds(self) -> float:
        return self.connection.seconds

    @cached_property
    def _members(self) -> tuple[RankSet, str]:
        return RankSet.of(self.ranks), format_ranks(self.ranks)

    def _require_open(self) -> None:
        if self.error is not None:
            raise self._diagnosed_error()

    def _diagnosed_error(self) -> MeshcoreError:
        """A copy of `error`, once any diagnosis on another thread has finished."""
        while self.explanation and not wait_for_future(self.explanation, WAIT_SLICE):
            pass
        assert self.error
        return copy.copy(self.error)

    def check_healthy(self) -> None:
        self._require_open()
        if self.connection.failure is not None:
            self.fail(*self.connection.failure)

    def compare(self, fields: dict[str, str], *splits: Sequence[int]) -> None:
        """Under `MESHCORE_CHECK`, require that all members are making the same call.

        An `all_to_all` also gives its incoming and outgoing splits.
        """
        self.check_healthy()
        call = f"{fields['operation']} on {self.label}"
        try:
            self._check.compare(call, fields, self.connection.timeout, *splits)
        except CommError as error:
            self.mark_failed(error)
            raise

    def start(
        self, operation: str, staging: Staging, async_op: bool, dst: int | None, src: int | None
    ) -> tuple[Call, Any]:
        """Count a call and start it. A receive from any rank has no `src`, like a collective."""
        connection = self.connection
        if self.error or connection.failure:
            self.check_healthy()
        collective = dst is None and src is None and operation != "recv"
        if collective:
            self.collectives += 1
        if dst is not None:
            self._sent[dst] += 1
        if src is not None:
            self._received[src] += 1
        self.call = call = (operation, self.collectives if collective else 0, dst, src)
        record = None
        if self.records_calls and (recorder := recording.recorder):
            first = staging.step[1] if len(staging.step) > 1 else None
            record = recorder.enter_transport(self.name, call, first, connection.seconds)
        try:
            if is_profiling():
                pending = connection.start_profiled(call, staging, async_op)
            else:
                pending = connection.start(call, staging, async_op)
            if pending is not None and not async_op:
                connection.wait(call, pending)
                pending = None
        except BaseException as error:
            if record:
                record.failed(error)
            self.fail(call, error)
        if record:
            record.returned(pending)
        self.call = None
        return call, pending

    def count_received(self, src: int) -> None:
        """Count a receive from any member, once its sender is known."""
        self._received[src] += 1

    def wait(self, call: Call, pending: Any) -> None:
        if self.error:
            self._require_open()
        self.call = call
        recorder = recording.recorder if self.records_calls else None
        record = recorder.begin_wait(pending) if recorder else None
        try:
            self.connection.wait(call, pending)
        except BaseException as error:
            if recorder and record:
                recorder.end_wait(record, error)
            self.fail(call, error)
        if recorder and record:
            recorder.end_wait(record, None)
        self.call = None

    def fail(self, call: Call, cause: BaseException) -> NoReturn:
        if self.error is None:
            if self.connection.failure:  # An earlier asynchronous call failed, and is the cause.
                call = self.connection.failure[0]
            abort = self.wake_peers
            if self.on_stream:  # The abort may wait for another group's kernel, so limit its time.
                abort = partial(abort_together, [self.wake_peers])
            self.diagnose(call, cause, abort)
        self.call = None
        if _is_broken(cause):
            raise self._diagnosed_error() from cause
        raise cause

    def diagnose(self, call: Call, cause: BaseException, abort: Callable[[], None]) -> None:
        """Set `error` to why the call failed, and call `abort` as soon as the diagnosis allows."""
        self._failed_call, what = call, f"{call[0]} on {self.label}"
        diagnoser, verdict = self.diagnoser, None
        own = self.ranks[self.connection.spec.rank]
        if not _is_broken(cause):
            message = (
                f"{what} was cut short by {format_error(cause)}, so the members are out of step."
            )
            cure = "Make a new mesh on all ranks, or end the job."
            self.mark_failed(CommError(f"{message} {cure}", ranks=[own]), Health.INTERRUPTED)
        elif isinstance(cause, CommError | MismatchError) and cause.ranks:
            gave_up = isinstance(cause, TimeoutError) and cause.ranks == (own,)
            known = type(cause)(f"{what} failed.\n{cause}", ranks=cause.ranks)
            self.mark_failed(known, Health.INTERRUPTED if gave_up else Health.BROKEN)
            verdict = Verdict.reported_in(known)
        else:
            if isinstance(cause, TimeoutError):
                error: CommError = CommTimeoutError(f"{what} timed out after {self.seconds:g} s.")
                self.mark_failed(error, Health.TIMED_OUT)
            else:
                error = CommError(f"{what} failed ({format_error(cause)}).")
                self.mark_failed(error, Health.BROKEN)
            if diagnoser and diagnoser.client:
                self.error = diagnoser.explain(self.id, error, abort)
                return
        if diagnoser:
            diagnoser.record(self.id, verdict)
        abort()

    def mark_failed(self, error: MeshcoreError, health: Health = Health.BROKEN) -> None:
        if self.error is None:
            self.health, self.error = health, error

    def after_fork(self) -> None:
        self.explanation = None
        self.error, self._inherited = inherited_error(f"The communicator of {self.label}"), True

    def wake_peers(self) -> None:
        """Abort the backend, so that the peers' pending calls fail and do not wait."""
        with contextlib.suppress(*_BROKEN):  # The backend may have failed already.
            if not self._inherited:
                self.connection.bind_own_thread()
                if cpu := self.connection.cpu_side:
                    cpu.backend.abort(cpu.native)
                self.connection.abort()


def _is_broken(cause: BaseException) -> bool:
    is_local = type(cause) is torch.OutOfMemoryError or from_signal_handler(cause)
    return isinstance(cause, _BROKEN) and not is_local


def _summarize_batch(calls: Sequence[Call]) -> Call | None:
    """One call that has the peers of the batch's first send and first receive."""
    dst = next((call[2] for call in calls if call[2] is not None), None)
    src = next((call[3] for call in calls if call[3] is not None), None)
    return (*calls[0][:2], dst, src) if calls else None
