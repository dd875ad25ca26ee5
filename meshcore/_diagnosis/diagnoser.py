"""`Diagnoser`: keeps this rank's status, and traces its failures to the ranks at fault.

A healthy job needs neither the judge nor the wording, so they are imported at the first failure.
"""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from meshcore._diagnosis import stack
from meshcore._diagnosis.responder import Responder
from meshcore._diagnosis.status import AgreementStatus, CallCounts, GroupStatus, Health, Status
from meshcore._diagnosis.verdict import Cause, Departure, Verdict
from meshcore._store.agreement import Agreement, FindDead, Series
from meshcore._store.client import StoreClient
from meshcore._store.identity import Process, RankSet
from meshcore._store.interface import Store
from meshcore._torch.intercept import recording
from meshcore._util.formatting import format_error
from meshcore._util.signals import reraise_from_signal_handler
from meshcore.errors import CommError, CommTimeoutError


@dataclass
class Failure:
    """A failure explains why this rank is missing elsewhere, until the rank makes another call."""

    #: None if an agreement failed.
    group_id: str | None
    #: How many calls the rank had made in its other groups.
    calls: int
    verdict: Verdict | None = None


class Diagnoser:
    """Before `connect` there are no peers to ask, so failures are not explained."""

    def __init__(self, rank: int, groups: Callable[[], Iterable[CallCounts]]) -> None:
        self.process = Process.current(rank)
        self.client: StoreClient | None = None
        self.responder: Responder | None = None
        #: The latest since the last agreement that succeeded.
        self.failure: Failure | None = None
        self.find_dead: FindDead | None = None
        #: Whether its ranks are those of torch's default group, whose calls are recorded.
        self.is_default = False
        self._groups = groups
        self._agreement: Agreement | None = None
        #: The thread that made the world.
        self.thread = threading.get_ident()
        self._last_status: Status | None = None

    @property
    def is_in_agreement(self) -> bool:
        return self._agreement is not None

    def connect(self, client: StoreClient, rank: int) -> None:
        self.process, self.client = replace(self.process, rank=rank), client
        self.responder = Responder(client, self.process, self.status)

    def status(self, store: Store | None, crash: BaseException | None = None) -> Status:
        if self._last_status is not None:
            return self._last_status
        groups, failure = self._statuses(), self.failure
        places = stack.places_in(crash) if crash else stack.places_from(stack.frame_of(self.thread))
        in_torch = bool(places) and stack.is_torch(places[0][0])
        where = stack.locate(places, stack.script_folder())
        status = Status(self.process, groups=groups, where=where, in_torch=in_torch)
        if agreement := self._agreement_status(store):
            return replace(status, agreement=agreement)
        for group_id, group in groups.items():
            if group.call and group.health == Health.HEALTHY:
                return replace(status, waits_in=group_id)
        if failure and (failure.calls == _calls(groups) or isinstance(crash, CommError)):
            waits_in = failure.group_id if failure.group_id in groups else None
            return replace(status, waits_in=waits_in, verdict=failure.verdict, in_torch=False)
        return status

    def _agreement_status(self, store: Store | None) -> AgreementStatus | None:
        agreement = self._agreement
        if not (agreement and (wait := agreement.wait)):
            return None
        absent = agreement.absent(store, wait) if wait.round and store else []
        members, missing = RankSet.of(agreement.members), RankSet.of(absent) if absent else None
        return AgreementStatus(wait.what, members, missing)

    def depart(self, crash: BaseException | None, *, aborted: bool) -> None:
        """From now on, answer that this rank has left, with its status at this moment."""
        departure = Departure(Cause.ABORTED if aborted else Cause.CLOSED)
        if crash is not None:
            departure = Departure(Cause.EXCEPTION, format_error(crash).rstrip("."))
        self._last_status = replace(self.status(None, crash), departure=departure, in_torch=False)

    @contextlib.contextmanager
    def agreement(
        self, series: Series, members: Sequence[int], purpose: str, timeout: timedelta
    ) -> Iterator[Agreement]:
        verdict = None

        def explain(headline: str, subject: str | None, *, timed_out: bool) -> CommError:
            if not load_judge():
                return CommTimeoutError(headline) if timed_out else CommError(headline)
            from meshcore._diagnosis import wording

            nonlocal verdict
            verdict = self.judge(None, subject)
            return wording.as_error(verdict, self.process.rank, headline, timed_out=timed_out)

        agreement = Agreement(
            self.client, series, self.process, members, purpose, timeout, explain, self.find_dead
        )
        self._agreement = agreement
        recorder = recording.recorder if self.is_default else None
        seconds = timeout.total_seconds()
        call = recorder.enter_rendezvous(purpose, members, seconds) if recorder else None
        try:
            with recording.blocking(call):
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
        """Add the ranks at fault to `error`. `abort` wakes the group's other members."""
        failure = self.record(group_id)
        if not load_judge():
            abort()
            return error
        from meshcore._diagnosis import wording

        try:
            failure.verdict = self.judge(group_id, group_id, abort)
        except CommError as loss:
            kind = type(loss if isinstance(loss, TimeoutError) else error)
            # A rank 0 that has finished can only be at fault in a group that it belongs to.
            group = self._statuses().get(group_id)
            has_finished = self.client and self.client.host_finished
            is_bystander = has_finished and group and 0 not in group.members
            return kind(f"{error}\n{loss}", ranks=() if is_bystander else loss.ranks)
        late = isinstance(error, TimeoutError)
        return wording.as_error(failure.verdict, self.process.rank, str(error), timed_out=late)

    def judge(
        self, group_id: str | None, subject: str | None, first: Callable[[], None] = lambda: None
    ) -> Verdict:
        """Find the ranks that hold up this rank's call in a group, or with none, its agreement.

        Ranks that name one `subject` share one verdict.
        """
        from meshcore._diagnosis.judge import judge
        from meshcore._diagnosis.wait_graph import WaitGraph

        client, responder = self.client, self.responder
        assert client
        assert responder

        def follow_waits() -> Verdict:
            own = replace(client.call(self.status), waits_in=group_id, verdict=None, in_torch=False)
            statuses = {own.rank: replace(own, agreement=None) if group_id else own}
            while (graph := WaitGraph([own.rank], statuses)).unknown:
                statuses |= responder.survey(graph.unknown)
            return judge(graph)

        return responder.judge_once(subject, follow_waits, first) if subject else follow_waits()

    def _statuses(self) -> dict[str, GroupStatus]:
        return {group.id: group.status() for group in self._groups()}


def load_judge() -> bool:
    """False if the files cannot be read, as when the process is out of descriptors."""
    try:
        for name in ("judge", "wording"):
            importlib.import_module(f"{__package__}.{name}")
    except (ImportError, OSError) as error:
        reraise_from_signal_handler(error)
        return False
    return True


def _calls(groups: dict[str, GroupStatus]) -> int:
    """Failed groups are left out, since aborting one can count as a call."""
    return sum(group.calls() for group in groups.values() if group.health == Health.HEALTHY)
