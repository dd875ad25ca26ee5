"""`World.shrink`: ends a world, and makes the next of the ranks that are still there."""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from meshcore._control.identity import RankSet
from meshcore._control.store import StoreClient
from meshcore._layout.shapes import as_integer
from meshcore._shrink import forming
from meshcore._shrink.membership import Membership, shrink_has_begun
from meshcore._shrink.participant import Participant
from meshcore._shrink.questions import Notice
from meshcore._shrink.roster import Outcome, Reason, at_fault, describe
from meshcore._shrink.tally import Vote, require_size
from meshcore._shrink.voting import elect
from meshcore._torch import tables
from meshcore._util.settings import Timeout, as_timeout
from meshcore._util.wording import name_error, name_ranks
from meshcore._watchdog import report, watch
from meshcore._world import adopted, teardown
from meshcore._world.state import Origin, WorldState
from meshcore.backend import NativeBackend
from meshcore.errors import CommError, LeftOutError, MeshError, UnsupportedError

_log = logging.getLogger("meshcore")

_SHRUNK = (
    "This world was closed by shrink(), and so were its meshes. Make a new mesh on the world that "
    "it returned, and build the model on that."
)

#: Makes a world of an origin, a device and a timeout.
_Make = Callable[[Origin, object, None], WorldState]


def shrink(
    old: WorldState, make: _Make, exclude: object, min_size: object, timeout: Timeout | None
) -> WorldState:
    if old.shrink_error:  # A loop that shrinks after every CommError comes here again.
        raise copy.copy(old.shrink_error)
    old.require_open()
    seconds = (old.choice.timeout if timeout is None else as_timeout(timeout)).total_seconds()
    vote = Vote(old.rank, _as_ranks(exclude, old.size), _as_size(min_size, old.size), seconds)
    _require_survivors(old)
    shrinking = _Shrink(old, make)
    participant, old.participant = old.participant, None
    try:
        return shrinking.among_peers(participant, vote) if participant else shrinking.alone(vote)
    except BaseException as error:
        old.shrink_error = copy.copy(error) if isinstance(error, CommError) else None
        shrinking.end_present_world(
            f"This world is closed, since shrink() raised {name_error(error)}"
        )
        if participant:
            participant.close()
        raise


class _Shrink:
    def __init__(self, old: WorldState, make: _Make) -> None:
        self._old, self._make = old, make
        #: For torch's default group, if the old world has it.
        self._default = old.bridge and (old.bridge.request or adopted.default_request(old))
        self._present: WorldState | None = old
        #: In the old world's numbers, as are the ranks that were left out.
        self._survivors: Sequence[int] = range(old.size)
        self._left_out: dict[Reason, list[int]] = {}
        self._hosts_at_fault: set[str] = set()

    def alone(self, vote: Vote) -> WorldState:
        """For a world with no other process in it."""
        rank, excluded = self._old.rank, set(vote.exclude)
        self._survivors = [other for other in self._survivors if other not in excluded]
        if rank in excluded:
            raise LeftOutError(f"rank {rank} was left out (excluded).", ranks=[rank])
        require_size(len(self._survivors), vote.min_size, {Reason.EXCLUDED: vote.exclude})
        self.end_present_world()
        return self._connect(self._begin(self._survivors.index(rank), None, one_host=True))

    def among_peers(self, participant: Participant, vote: Vote) -> WorldState:
        """If a rank fails while the new world is being made, that world is shrunk in its turn."""
        participant.shrinking, failed_at = True, None
        while True:
            outcome = self._elect(participant, vote)
            try:
                state = self._form(participant.membership, outcome, vote.seconds)
            except CommError:
                if failed_at == outcome.successor.size:  # No rank was to blame.
                    raise
                failed_at = outcome.successor.size
                vote = replace(vote, rank=participant.membership.rank, exclude=RankSet())
            else:
                state.participant, participant.rank = participant, state.rank
                participant.shrinking = False
                if state.rank == 0:
                    self._announce(state)
                return state

    def end_present_world(self, why: str = _SHRUNK) -> None:
        state, self._present = self._present, None
        if state is not None:
            with state.interrupter.lock:
                state.interrupter.interrupt(shrink_has_begun(Notice(state.rank)))
                made_by_user = state.bridge is not None and state.bridge.default is None
                state.close(None, abort=True, why=why)
                if made_by_user:
                    teardown.abort_groups(tables.drop_default_group())

    def _elect(self, participant: Participant, vote: Vote) -> Outcome:
        outcome = elect(participant, vote)
        for reason, ranks in outcome.left_out.items():
            self._left_out.setdefault(reason, []).extend(self._survivors[rank] for rank in ranks)
        self._survivors = [self._survivors[rank] for rank in outcome.survivors()]
        self._hosts_at_fault.update(outcome.hosts)
        return outcome

    def _form(self, membership: Membership, outcome: Outcome, seconds: float) -> WorldState:
        with forming.watching_for_faults(membership, seconds):
            try:
                port = forming.confirm(membership, outcome)
            finally:
                self.end_present_world()
            client = forming.join_store(membership, port)
            state = self._begin(membership.rank, client, one_host=membership.roster.one_host)
            state.attach(membership)
            if self._default:
                scope, launchers = membership.roster.id, membership.participant.launchers_store
                state.on_close.append(watch.move_keys(scope, launchers))
            self._connect(state)
        forming.see_off(client, membership)
        return state

    def _begin(self, rank: int, client: StoreClient | None, *, one_host: bool) -> WorldState:
        old = self._old
        request = replace(old.origin.request, rank=rank, size=len(self._survivors))
        origin = Origin(request, simulated=old.origin.simulated)
        self._present = state = self._make(origin, old.wanted_device, None)
        state.succeed(old, self._survivors, client, one_host)
        return state

    def _connect(self, state: WorldState) -> WorldState:
        if self._default:
            state.install_as(self._default)
        else:
            with state.collective(range(state.size), "shrinking", state.choice.timeout, {}):
                pass
        return state

    def _announce(self, state: WorldState) -> None:
        left_out = {reason: RankSet.of(ranks) for reason, ranks in self._left_out.items()}
        client, host = state.diagnoser.client, state.diagnoser.process.host
        assert client
        assert client.address
        message = (
            f"the world has shrunk from {self._old.size} ranks to {state.size}, without "
            f"{describe(left_out)}. Its store is on {host}, at port {client.address[1]}."
        )
        hosts = tuple(sorted(self._hosts_at_fault))
        entry = report.Entry(kind="shrunk", ranks=at_fault(left_out), message=message, hosts=hosts)
        if not (self._default and watch.announce(entry, state.watchdog_settings)):
            _log.info(message)


def _as_ranks(exclude: object, size: int) -> RankSet:
    given = exclude.tolist() if hasattr(exclude, "tolist") else exclude  # NumPy's and torch's.
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    ranks = {as_integer(rank, "A rank in exclude") for rank in listed}
    if outside := [rank for rank in ranks if not 0 <= rank < size]:
        raise MeshError(
            f"exclude holds {name_ranks(outside)}, but this world has ranks 0 to {size - 1}. "
            "After a shrink, give the new numbers."
        )
    if len(ranks) == size:
        raise MeshError("exclude holds every rank. To end the world, call close().")
    return RankSet.of(ranks)


def _as_size(min_size: object, size: int) -> int:
    if not 1 <= (least := as_integer(min_size, "min_size")) <= size:
        raise MeshError(f"min_size must be from 1 to this world's size, {size}, got {least}.")
    return least


def _require_survivors(state: WorldState) -> None:
    for backend in {group.backend for group in state.groups.all()}:
        if not backend.survives_peer_death:
            raise UnsupportedError(
                f"This world cannot shrink: the backend {backend.name!r} does not outlive a peer. "
                "Make its meshes on another backend, such as 'gloo'."
            )
        if isinstance(backend, NativeBackend) and not backend.can_abort:
            raise UnsupportedError(
                f"This world cannot shrink: the backend {backend.name!r} cannot abort its calls. "
                "Restart the job."
            )
    if state.participant is None and state.size > 1 and not state.origin.simulated:
        raise UnsupportedError(f"This world cannot shrink: {state.no_shrinking}.")
