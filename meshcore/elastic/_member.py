"""`Member`: moves this process from one world to the next."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch.distributed as dist

from meshcore._shrink.messages import Application, Vote
from meshcore._shrink.participant import Participant
from meshcore._store.identity import RankSet
from meshcore._util.formatting import format_error
from meshcore._util.timeouts import TIMEOUTS
from meshcore._watchdog import watch
from meshcore._watchdog.report import ReportEntry
from meshcore._world import grow, join, succession
from meshcore._world.state import WorldState
from meshcore.elastic._plan import Fault
from meshcore.elastic._settings import Settings
from meshcore.errors import CommError, LeftOutError


class Member:
    def __init__(self, world: WorldState, settings: Settings) -> None:
        succession.check_can_shrink(world)
        self.world, self._settings = world, settings
        self._default = succession.default_request(world)
        self._timeout = math.inf

    @property
    def _participant(self) -> Participant | None:
        """None in a job that has only ever had one rank."""
        enrolment = self.world.enrolment
        return enrolment.participant() if enrolment else None

    def fault_of(self, error: BaseException) -> Fault:
        """Call it before `shrink`. A rank that has begun one soon aborts its groups."""
        membership = self._participant.membership if self._participant else None
        is_aborted = bool(membership and membership.interruption)
        is_late = is_aborted or bool(membership and membership.has_election)
        is_runtime_error = isinstance(error, RuntimeError)
        may_follow = is_aborted or (is_late and is_runtime_error)
        may_be_bug = not (may_follow or isinstance(error, CommError | dist.DistError))
        return Fault(_summary(error), may_be_bug, is_runtime_error, is_first=not is_late)

    def on_eviction(self, entry: ReportEntry) -> None:
        """The watchdog's thread calls it. The ranks at fault have had their time already."""
        if participant := self._participant:
            self._timeout = TIMEOUTS.shrink_after_eviction
            error = CommError(f"The watchdog is {entry.message}", ranks=entry.ranks)
            participant.membership.interrupt(error)

    def shrink(self, exclude: Sequence[int] = ()) -> bool:
        """Returns False if this process was left out, and must `rejoin` or end."""
        succession.check_can_shrink(self.world)
        return self._move(lambda: succession.replace_world(self.world, self._vote(exclude)))

    def grow(self, most: int) -> bool:
        """The hosts with the most newcomers come first, so that a host joins as a whole."""

        def choose(waiting: list[Application]) -> list[Application]:
            on_host = Counter(each.contact.process.host_id for each in waiting)
            order = {host: place for place, (host, _) in enumerate(on_host.most_common())}
            return sorted(waiting, key=lambda each: order[each.contact.process.host_id])[:most]

        return self._move(lambda: grow.grow(self.world, choose, self._vote()))

    def admit_spares(self) -> bool:
        def choose(waiting: list[Application]) -> list[Application]:
            return [each for each in waiting if each.is_spare]

        return self._move(lambda: grow.grow(self.world, choose, self._vote()))

    def rejoin(self, *, is_spare: bool) -> None:
        assert self._default
        self.world = join.join(self.world, self._default, self._address, is_spare=is_spare)

    def _move(self, replace_world: Callable[[], WorldState]) -> bool:
        participant = self._participant
        try:
            self.world = replace_world()
        except LeftOutError:
            if not (participant and self.world.error):
                raise
            self._address = participant.membership.job_address
            return False
        finally:
            self._timeout = math.inf
        return True

    def _vote(self, exclude: Sequence[int] = ()) -> Vote:
        """The watchdog is off in a shrink, so `abort_after` limits the wait for a silent rank."""
        seconds = min(self.world.choice.timeout.total_seconds(), watch.abort_after(), self._timeout)
        return Vote(
            self.world.rank,
            RankSet.of(exclude),
            self._settings.min_size,
            seconds,
            waits_for_live_ranks=True,
            accepts_fewer=True,
        )


def _summary(error: BaseException) -> str:
    """`load_state_dict` gives its reason on a second line."""
    text, lines = format_error(error), str(error).strip().splitlines()
    return f"{text} {lines[1].strip()}" if text.endswith(":") and lines[1:] else text
