"""`Diagnoser`: keeps this rank's status, and traces its failures to the ranks at fault."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from meshcore._control.agreement import Agreement, FindDead, Wait
from meshcore._control.identity import Process, RankSet
from meshcore._control.store import StoreClient
from meshcore._diagnosis import stack
from meshcore._diagnosis.responder import Responder
from meshcore._diagnosis.status import AgreementStatus, CallCounts, GroupStatus, Health, Status
from meshcore._diagnosis.verdict import Departure, Verdict
from meshcore._diagnosis.wait_graph import WaitGraph
from meshcore._torch import waits
from meshcore._util.wording import name_error
from meshcore.errors import CommError


@dataclass
class Failure:
    """It explains why this rank is missing elsewhere, until the rank makes another call."""

    #: None if an agreement failed.
    group_id: str | None
    #: How many calls the rank had made in its other groups.
    calls: int
    verdict: Verdict | None = None


class Diagnoser:
    """Until `connect` there is nobody to ask: agreement is trivial, and failures unexplained."""

    def __init__(self, rank: int, groups: Callable[[], Iterable[CallCounts]]) -> None:
        self.process = Process.current(rank)
        self.client: StoreClient | None = None
        self.responder: Responder | None = None
        #: The latest of this epoch. Each agreement that succeeds starts a new epoch.
        self.failure: Failure | None = None
        self.find_dead: FindDead | None = None
        self._groups = groups
        self._agreement: Agreement | None = None
        self._thread = threading.get_ident()
        self._last_status: Status | None = None

    def connect(self, client: StoreClient, rank: int) -> None:
        self.process, self.client = replace(self.process, rank=rank), client
        self.responder = Responder(client, self.process, self.status)

    def status(self, store: Any, crash: BaseException | None = None) -> Status:
        if self._last_status is not None:
            return self._last_status
        groups, failure = self._statuses(), self.failure
        frames = stack.frames_in(crash) if crash else stack.frames_of(self._thread)
        in_torch = bool(frames) and waits.in_torch(frames[0][0])
        status = Status(self.process, groups=groups, where=stack.locate(frames), in_torch=in_torch)
        if agreement := self.agreement_status(store):
            return replace(status, agreement=agreement)
        for group_id, group in groups.items():
            if group.call and group.health == Health.SOUND:
                return replace(status, waits_in=group_id)
        if failure and (failure.calls == _calls(groups) or isinstance(crash, CommError)):
            waits_in = failure.group_id if failure.group_id in groups else None
            return replace(status, waits_in=waits_in, verdict=failure.verdict, in_torch=False)
        return status

    @property
    def wait(self) -> Wait | None:
        """What this rank waits for in an agreement."""
        agreement = self._agreement
        return agreement.wait if agreement else None

    def is_communicating(self) -> bool:
        return stack.is_communicating(stack.frames_of(self._thread))

    def agreement_status(self, store: Any) -> AgreementStatus | None:
        agreement = self._agreement
        if not (agreement and (wait := agreement.wait)):
            return None
        absent = agreement.absent(store, wait) if wait.round and store else []
        members, missing = RankSet.of(agreement.members), RankSet.of(absent) if absent else None
        return AgreementStatus(wait.what, members, missing)

    def depart(self, crash: BaseException | None, *, aborted: bool) -> Departure:
        """From now on, tell whoever asks that this rank has left, and how it stood then."""
        departure = Departure(aborted, None if crash is None else name_error(crash).rstrip("."))
        self._last_status = replace(self.status(None, crash), departure=departure, in_torch=False)
        return departure

    @contextlib.contextmanager
    def agreement(
        self, key: str, members: Sequence[int], purpose: str, timeout: timedelta
    ) -> Iterator[Agreement]:
        verdict = None

        def explain(headline: str, subject: str | None, *, timed_out: bool) -> CommError:
            nonlocal verdict
            verdict = self.judge(None, subject)
            return verdict.as_error(headline, timed_out=timed_out)

        agreement = Agreement(
            self.client, key, self.process, members, purpose, timeout, explain, self.find_dead
        )
        self._agreement = agreement
        try:
            yield agreement
        except BaseException as error:
            if isinstance(error, CommError):
                own = verdict and verdict.ranks == error.ranks
                self.record(None, verdict if own else Verdict.reported_in(error))
            agreement.abandon(error)
            raise
        else:
            self.failure = None
        finally:
            self._agreement = None

    def record(self, group_id: str | None, verdict: Verdict | None = None) -> Failure:
        self.failure = Failure(group_id, _calls(self._statuses()), verdict)
        return self.failure

    def explain(self, group_id: str, error: CommError, abort: Callable[[], None]) -> CommError:
        """`error`, with the ranks at fault. `abort` wakes the group's other members."""
        failure = self.record(group_id)
        try:
            failure.verdict = self.judge(group_id, group_id, abort)
        except CommError as loss:
            kind = type(loss if isinstance(loss, TimeoutError) else error)
            return kind(f"{error}\n{loss}", ranks=loss.ranks)
        return failure.verdict.as_error(str(error), timed_out=isinstance(error, TimeoutError))

    def judge(
        self, group_id: str | None, subject: str | None, first: Callable[[], None] = lambda: None
    ) -> Verdict:
        """Who holds up this rank's call in a group, or with no group, its agreement.

        Ranks that name one `subject` share one verdict.
        """
        client, responder = self.client, self.responder
        assert client
        assert responder

        def follow_waits() -> Verdict:
            own = replace(client.call(self.status), waits_in=group_id, verdict=None, in_torch=False)
            statuses = {own.rank: replace(own, agreement=None) if group_id else own}
            while (graph := WaitGraph(own.rank, statuses)).unknown:
                statuses |= responder.survey(graph.unknown)
            return graph.verdict()

        return responder.judge_once(subject, follow_waits, first) if subject else follow_waits()

    def _statuses(self) -> dict[str, GroupStatus]:
        return {group.id: group.status() for group in self._groups()}


def _calls(groups: dict[str, GroupStatus]) -> int:
    """Failed groups are left out, since aborting one can count as a call."""
    return sum(group.calls() for group in groups.values() if group.health == Health.SOUND)
