"""`Group`: one connected group, with its calls, its first failure and its end."""

import contextlib
import copy
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, NoReturn

import torch

from meshcore._comm.aborting import abort_together
from meshcore._comm.builtin_backends import UnusedBackend
from meshcore._comm.calls import Calls
from meshcore._comm.communicator import Communicator
from meshcore._comm.connections.base import Connection
from meshcore._comm.fast_path import FastPath
from meshcore._comm.staging import Staging
from meshcore._comm.work import Work
from meshcore._control.identity import RankSet
from meshcore._diagnosis.check import CallCheck, Splits
from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._diagnosis.status import Call, GroupStatus, Health
from meshcore._diagnosis.verdict import Verdict
from meshcore._torch.profiling import is_profiling
from meshcore._util.fork import disown_in_children, inherited_error
from meshcore._util.signals import from_signal_handler
from meshcore._util.threads import WAIT_SLICE, finishes
from meshcore._util.wording import name_error, name_ranks
from meshcore.backend import NativeBackend
from meshcore.errors import ClosedError, CommError, CommTimeoutError, MeshcoreError, MismatchError

# How backends report a broken connection. Anything else is a bug, and must reach the user as it is.
_BROKEN = (RuntimeError, OSError, EOFError, CommError, MismatchError)
_STUCK_ON_DEVICE = 1.0  # Seconds.
_HISTORY = 1000


class Group:
    """`shutdown` and `abort` end its traffic, as in torch. `close` frees all that it holds."""

    def __init__(
        self,
        connection: Connection,
        group_id: str,
        label: str,
        diagnoser: Diagnoser | None = None,
        *,
        key: Hashable = None,
        checked: bool = False,
    ) -> None:
        self.connection, self.backend = connection, connection.backend
        self.id, self.ranks, self.name = group_id, connection.spec.ranks, connection.spec.name
        #: What equal groups have in common. None for a group that the user made.
        self.key = key
        #: What any further call raises.
        self.refusal: MeshcoreError | None = None
        #: If another thread has found that the group failed: its search for the cause.
        self.explanation: Future[None] | None = None
        self.health = Health.SOUND
        self.stopped = False
        #: Whether it stands for a fake dimension, and so connects nothing.
        self.unused = isinstance(self.backend, UnusedBackend)
        self.on_close: list[Callable[[], object]] = []
        #: The live meshes whose `set_timeout` reached it.
        self.retimed_by: weakref.WeakSet[object] = weakref.WeakSet()
        self.collectives = 0
        #: The last collectives, each with its size in bytes and the time at which it was made.
        self.history: deque[tuple[Call, int, int]] = deque(maxlen=_HISTORY)
        #: The call that this rank is in. Its peers are ranks in the group.
        self.call: Call | None = None
        #: Gloo drops a message whose `Work` is freed, so they are kept until awaited.
        self.unawaited: set[Work] = set()
        self._failed_call: Call | None = None
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._labels = [label]
        self.diagnoser = diagnoser if len(self.ranks) > 1 else None
        self._check = self.diagnoser and CallCheck(self.diagnoser, group_id, self.ranks)
        self._process_group: Any = None
        self._inherited = False
        self.checked = checked and self._check is not None
        self.fast_path = FastPath(self)
        self.calls = Calls(self)
        self.communicator = Communicator(self)
        disown_in_children(self)

    @property
    def label(self) -> str:
        """What it serves, such as "dimension 'dp' (ranks 0, 2)"."""
        # The world's label comes first, but a dimension's says more.
        labels = [label for label in self._labels if label != "the world"] or self._labels
        return f"{' / '.join(labels[:4])} ({self._members[1]})"

    def add_label(self, label: str) -> None:
        if label not in self._labels:
            self._labels.append(label)

    @property
    def failed(self) -> bool:
        return self.health != Health.SOUND or self.connection.failure is not None

    def process_group(self) -> Any:
        """The same group, for torch."""
        if self._process_group is None:
            self._process_group = self.connection.process_group(self)
        return self._process_group

    def status(self) -> GroupStatus:
        """A call that the device has yet to begin has not been made."""
        running, queued = self._device_backlog()
        sent, received = (
            {
                self.ranks[member]: count - sum(call[end] == member for call in queued)
                for member, count in dict(counts).items()
            }
            for counts, end in ((self._sent, 2), (self._received, 3))
        )
        collectives = next((call[1] - 1 for call in queued if call[1]), self.collectives)
        if running or queued:
            call = _as_one(running)
        else:
            call = self._failed_call or self.call or self.unfinished_call(_STUCK_ON_DEVICE)
        if call:
            dst, src = (None if member is None else self.ranks[member] for member in call[2:])
            call = (call[0], call[1], dst, src)
        # Gloo's own count mixes messages in, and then says nothing about who is behind.
        issued = None if sent or received else self.connection.operations_issued()
        counts = collectives, sent, received, issued
        return GroupStatus(self.label, self._members[0], *counts, call, self.health)

    def _device_backlog(self) -> tuple[Sequence[Call], Sequence[Call]]:
        return ((), ()) if self.refusal else self.connection.device_backlog()

    def unfinished_call(self, older_than: float) -> Call | None:
        return None if self.refusal else self.connection.unfinished_call(older_than)

    def queued_collective(self) -> Call | None:
        """The oldest that a transport has yet to finish. DDP waits for it out of our sight."""
        if self.on_stream:
            return _as_one(self._device_backlog()[0])
        return self.connection.queued_collective()

    def messages(self) -> int:
        return sum([*self._sent.values(), *self._received.values()])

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
        return RankSet.of(self.ranks), name_ranks(self.ranks)

    def _require_open(self) -> None:
        if self.refusal is not None:
            raise self._explained_refusal()

    def _explained_refusal(self) -> MeshcoreError:
        while self.explanation and not finishes(self.explanation, WAIT_SLICE):
            pass
        assert self.refusal
        return copy.copy(self.refusal)

    def require_sound(self) -> None:
        self._require_open()
        if self.connection.failure is not None:
            self.fail(*self.connection.failure)

    def compare(self, same: dict[str, str], splits: Splits) -> None:
        assert self._check
        self.require_sound()
        call = f"{same['operation']} on {self.label}"
        try:
            self._check.compare(call, same, splits, self.connection.timeout)
        except CommError as error:
            self.mark_failed(error)
            raise

    def start(
        self, operation: str, staging: Staging, async_op: bool, dst: int | None, src: int | None
    ) -> tuple[Call, Any]:
        """Count a call and start it. A message has a `dst` or a `src`, unless it is from any."""
        connection = self.connection
        if self.refusal or connection.failure:
            self.require_sound()
        if collective := dst is None and src is None and operation != "recv":
            self.collectives += 1
        if dst is not None:
            self._sent[dst] += 1
        if src is not None:
            self._received[src] += 1
        self.call = call = (operation, self.collectives if collective else 0, dst, src)
        if collective:
            first = staging.step[1] if len(staging.step) > 1 else None
            self.history.append((call, 0 if first is None else first.nbytes, time.time_ns()))
        try:
            if is_profiling():
                pending = connection.start_profiled(call, staging, async_op)
            else:
                pending = connection.start(call, staging, async_op)
            if pending is not None and not async_op:
                connection.wait(call, pending)
                pending = None
        except BaseException as error:
            self.fail(call, error)
        self.call = None
        return call, pending

    def count_received(self, src: int) -> None:
        """For a receive from any member, once it has matched."""
        self._received[src] += 1

    def wait(self, call: Call, pending: Any) -> None:
        if self.refusal:
            self._require_open()
        self.call = call
        try:
            self.connection.wait(call, pending)
        except BaseException as error:
            self.fail(call, error)
        self.call = None

    def fail(self, call: Call, cause: BaseException) -> NoReturn:
        if self.refusal is None:
            # An asynchronous call that failed unawaited brings down the next one, and is the cause.
            call = failure[0] if (failure := self.connection.failure) else call
            # A device's abort may wait for another group's kernel.
            abort = (
                partial(abort_together, [self.wake_peers]) if self.on_stream else self.wake_peers
            )
            self.diagnose(call, cause, abort)
        if _is_broken(cause):
            raise self._explained_refusal() from cause
        raise cause

    def diagnose(self, call: Call, cause: BaseException, abort: Callable[[], None]) -> None:
        """Make `refusal` say why a call failed, and `abort` as early as the diagnosis allows."""
        self._failed_call, what = call, f"{call[0]} on {self.label}"
        diagnoser, verdict, own = self.diagnoser, None, self.ranks[self.connection.spec.rank]
        if not _is_broken(cause):
            message = (
                f"{what} was cut short by {name_error(cause)}, so the members are out of step."
            )
            cure = "Make a new mesh on all ranks, or end the job."
            self.mark_failed(CommError(f"{message} {cure}", ranks=[own]), Health.INTERRUPTED)
        elif isinstance(cause, CommError | MismatchError) and cause.ranks:
            gave_up = isinstance(cause, TimeoutError) and cause.ranks == (own,)
            known = type(cause)(f"{what} failed.\n{cause}", ranks=cause.ranks)
            self.mark_failed(known, Health.INTERRUPTED if gave_up else Health.BROKEN)
            verdict = Verdict.reported_in(known)
        else:
            error = CommError(f"{what} failed ({name_error(cause)}).")
            if late := isinstance(cause, TimeoutError):
                error = CommTimeoutError(f"{what} timed out after {self.seconds:g} s.")
            self.mark_failed(error, Health.TIMED_OUT if late else Health.BROKEN)
            if diagnoser and diagnoser.client:
                self.refusal = diagnoser.explain(self.id, error, abort)
                return
        if diagnoser:
            diagnoser.record(self.id, verdict)
        abort()

    def mark_failed(self, error: MeshcoreError, health: Health = Health.BROKEN) -> None:
        if self.refusal is None:
            self.health, self.refusal = health, error

    def set_timeout(self, timeout: timedelta) -> None:
        self._require_open()
        self.connection.set_timeout(timeout)

    def shutdown(self) -> None:
        """End in good order, unless it is too late for that."""
        if self.stopped:
            return
        if self.refusal is not None:
            self.abort()
        else:
            self.mark_stopped()
            self.connection.bind_own_thread()
            self.connection.shutdown()

    def abort(self) -> None:
        self.mark_stopped()
        self.wake_peers()

    def mark_stopped(self) -> None:
        """Enough by itself if torch has shut the group down."""
        self.stopped = True
        self.fast_path.clear()
        self.refusal = self.refusal or ClosedError(
            f"The communicator of {self.label} is closed. Make a new mesh, and take the "
            "communicator from that."
        )

    def close(self) -> None:
        """Free its threads, its sockets and its entries in torch's tables."""
        if not self.stopped:
            self.abort()
        while self.on_close:
            self.on_close.pop()()
        self.connection.bind_own_thread()
        self.unawaited.clear()
        self._process_group = None
        self.connection.close()

    def disown(self) -> None:
        self.explanation = None
        self.refusal, self._inherited = inherited_error(f"The communicator of {self.label}"), True

    def wake_peers(self) -> None:
        with contextlib.suppress(*_BROKEN):  # It may be broken already.
            if not self._inherited:
                self.connection.bind_own_thread()
                if cpu := self.connection.cpu_side:
                    cpu.backend.abort(cpu.native)
                self.connection.abort()


def _is_broken(cause: BaseException) -> bool:
    own_doing = type(cause) is torch.OutOfMemoryError or from_signal_handler(cause)
    return isinstance(cause, _BROKEN) and not own_doing


def _as_one(calls: Sequence[Call]) -> Call | None:
    """A batch of messages as its first send and its first receive."""
    dst = next((call[2] for call in calls if call[2] is not None), None)
    src = next((call[3] for call in calls if call[3] is not None), None)
    return (*calls[0][:2], dst, src) if calls else None
