"""`Job`: calls the training function again and again, until it has returned on all ranks."""

import gc
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from meshcore._shrink.whereabouts import is_replacement
from meshcore._util.deadline import Deadline
from meshcore._util.signals import from_signal_handler
from meshcore._util.timeouts import TIMEOUTS
from meshcore._watchdog import eviction
from meshcore._world import grow
from meshcore._world.join import step_aside
from meshcore._world.state import WorldState
from meshcore.elastic._links import Links
from meshcore.elastic._member import Member
from meshcore.elastic._plan import (
    Fail,
    Fault,
    Refuse,
    Report,
    Resize,
    ShareResult,
    Start,
    Tries,
    decide,
)
from meshcore.elastic._sentinel import Sentinel
from meshcore.elastic._settings import Settings
from meshcore.elastic._snapshots import Snapshots
from meshcore.elastic._state import NewcomersWait, State, end
from meshcore.errors import MeshError, MismatchError

_log = logging.getLogger("meshcore")
#: A replacement starts its script from the top, and must not take part in a later call.
_calls: Counter[str] = Counter()


class Job:
    def __init__(self, world: WorldState, settings: Settings, name: str) -> None:
        is_new = world.previous_ranks[world.rank] is None and not _calls
        if not (is_new or settings.usable(world.size)):
            raise MeshError(
                f"The job has {world.size} rank(s), too few for {settings.describe_sizes()}. "
                "Start more ranks."
            )
        self._member, self._settings = Member(world, settings), settings
        self._snapshots, self._sentinel = Snapshots(), Sentinel()
        _calls[name] += 1
        self._program = f"call {_calls[name]} of {name}, with {settings}"
        self._links: Links | None = None
        self._linked_at = 0.0
        self._state: State | None = None
        self._slot: int | None = None
        self._is_new, self._tries = is_new, Tries()
        #: Whether any rank is new, in which case a fault may be that rank's doing.
        self._has_new_ranks = is_new
        #: The last exception, until the ranks have decided what it means.
        self._error: BaseException | None = None
        self._fault: Fault | None = None
        self._result: Any = None
        self._has_result = False

    def run(self, function: Callable[[State], Any]) -> Any:
        if eviction.handler is not None:
            raise MeshError("An elastic function cannot call another. Decorate only the outer one.")
        eviction.handler = self._member.on_eviction
        try:
            while True:
                try:
                    plan = self._assemble()
                    if isinstance(plan, Fail):
                        break
                    if isinstance(plan, ShareResult):
                        return self._share_result(plan.src)
                    if self._call(function, plan):
                        return self._result
                except NewcomersWait:
                    pass
                except (Exception, SystemExit) as error:
                    self._recover(error)
            raise self._error_of(plan)
        finally:
            eviction.handler = self._error = None
            self._end_attempt()
            self._sentinel.close()
            self._snapshots.close()

    def _assemble(self) -> Start | Fail | ShareResult:
        """Resize the world until it can train, and choose the snapshot to go on from."""
        self._end_attempt()
        patience = Deadline(self._member.world.choice.timeout.total_seconds())
        while True:
            links = self._link()
            self._snapshots.wait()
            reports = links.control.all_gather_object(self._report(not patience.remaining))
            links.hosts = [report.process.host_id for report in reports]
            plan = decide(reports, self._settings)
            if isinstance(plan, Fail):
                links.conclude()  # Or a rank could take the first to exit for a lost one.
            if isinstance(plan, Fail | ShareResult):
                return plan
            self._tries = max(report.tries for report in reports)
            self._has_new_ranks = any(report.is_new for report in reports)
            if isinstance(plan, Refuse):
                self._refuse(plan)
                continue
            if self._fault and links.world.rank == 0:
                _log.warning("Recovering from %s", self._fault.text)
            self._error = self._fault = None
            start = plan.start if isinstance(plan, Resize) else plan
            self._slot = start.slots[links.world.rank]
            self._snapshots.keep_only(start.version)
            if isinstance(plan, Start):
                if links.world.rank == 0 and start.version:
                    step, size = start.version.step, links.world.size
                    _log.warning("Training goes on from step %d, on %d rank(s).", step, size)
                self._snapshots.repair(links, start.holdings)
                return plan
            self._resize(links, plan, patience)

    def _call(self, function: Callable[[State], Any], start: Start) -> bool:
        """Returns False if spares still wait for the result."""
        links = self._link()
        self._result = None
        gc.collect()  # The last model has cycles, and must leave the device before the next comes.
        self._state = State(links, self._snapshots, self._settings, start)
        self._result = function(self._state)
        if links.world.error is not None:  # The function has closed the world.
            return True
        self._snapshots.wait()
        has_spares = links.control.broadcast_object(self._await_spares(), 0)
        links.control.barrier()
        links.conclude()
        self._has_result = True
        if not has_spares:
            links.close()
            return True
        self._rejoin_unless(self._member.admit_spares())
        return False

    def _recover(self, error: Exception | SystemExit) -> None:
        """Shrink the world, whatever the cause, since only that shows whether a rank is lost."""
        member, world = self._member, self._member.world
        is_success = isinstance(error, SystemExit) and not error.code
        if world.error is not None or is_success or from_signal_handler(error):
            raise error
        if isinstance(error, torch.AcceleratorError):  # The device is unusable in this process.
            world.close(error, abort=True)
            raise error
        fault, step = member.fault_of(error), self._end_attempt()
        if not member.shrink():
            return self._rejoin_unless(False)
        has_lost_ranks = member.world.size < world.size
        # A host's ranks may die one by one, so a loss counts only if training had begun again.
        if not self._has_new_ranks and (step is not None or not has_lost_ranks):
            self._tries = self._tries.after_fault(self._tries.step if step is None else step)
        if self._fault is None:
            self._error, self._fault = error, fault
        if has_lost_ranks:
            self._fault = replace(self._fault, has_lost_ranks=True)

    def _end_attempt(self) -> int | None:
        """Returns the step that the function had reached, if it was called."""
        state, self._state = self._state, None
        if state is None:
            return None
        step, has_taken_snapshot = end(state)
        if has_taken_snapshot:
            self._is_new = self._has_new_ranks = False
        return step

    def _link(self) -> Links:
        world = self._member.world
        if self._links is None or self._links.world is not world:
            self._snapshots.abandon_copies()
            self._links, self._linked_at = Links(world, self._sentinel), time.monotonic()
        return self._links

    def _report(self, has_waited_out: bool) -> Report:
        world = self._member.world
        return Report(
            world.diagnoser.process,
            self._program,
            self._slot,
            self._is_new,
            {snapshot.version: snapshot.sizes() for snapshot in self._snapshots.held},
            self._fault,
            self._tries,
            len(grow.waiting(world)),
            has_waited_out,
            self._has_result,
        )

    def _resize(self, links: Links, plan: Resize, patience: Deadline) -> None:
        world = links.world
        self._snapshots.repair(links, plan.start.holdings, leaving=plan.spares)
        self._snapshots.wait()
        links.control.barrier()  # A further rank may now be lost.
        if plan.admit:
            return self._rejoin_unless(self._member.grow(plan.admit))
        if plan.spares:
            is_spare = world.rank in plan.spares
            return self._rejoin_unless(self._member.shrink(plan.spares), is_spare=is_spare)
        if world.rank == 0:
            sizes = self._settings.describe_sizes()
            patience.log_waiting(lambda: f"for newcomers, with {world.size} rank(s) and {sizes}")
        time.sleep(TIMEOUTS.application)

    def _refuse(self, plan: Refuse) -> None:
        is_refused = self._member.world.rank in plan.ranks
        error, self._error, self._fault = self._error, None, None
        if self._member.world.rank == 0:
            _log.warning("A newcomer was refused: %s.", plan.reason)
        has_stayed = self._member.shrink(plan.ranks)
        if is_refused:
            refusal = MismatchError(f"The job has refused this process: {plan.reason}.")
            if is_replacement():
                step_aside(refusal)
            raise refusal from error
        self._rejoin_unless(has_stayed)

    def _rejoin_unless(self, has_stayed: bool, *, is_spare: bool = False) -> None:
        """A process that was left out starts again as a newcomer."""
        if has_stayed:
            return
        self._snapshots.abandon_copies()
        self._snapshots.keep_only(None)
        self._slot, self._is_new, self._has_new_ranks = None, True, True
        self._error = self._fault = None
        self._member.rejoin(is_spare=is_spare)

    def _await_spares(self) -> bool:
        """Spares need a moment to find a new rank 0."""
        world = self._member.world
        if world.rank != 0 or self._settings.multiple_of == 1:
            return False
        time.sleep(max(self._linked_at + TIMEOUTS.spares_return - time.monotonic(), 0))
        return any(application.is_spare for application in grow.waiting(world))

    def _share_result(self, src: int) -> Any:
        links = self._link()
        try:
            result = links.control.broadcast_object(self._result, src)
        except MeshError as error:
            result = None
            if not self._has_result:
                _log.warning("This spare gets None for a result: %s", error)
        links.conclude()
        links.close()
        return self._result if self._has_result else result

    def _error_of(self, plan: Fail) -> BaseException:
        if self._error is not None and self._member.world.rank in plan.origins:
            return self._error
        plan.error.__cause__ = self._error
        return plan.error
