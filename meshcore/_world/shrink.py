"""`World.shrink`: ends a world, and makes the next of the ranks that are still there."""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from meshcore._layout.shapes import as_integer
from meshcore._shrink import forming
from meshcore._shrink.membership import Membership, shrink_has_begun
from meshcore._shrink.messages import Notice, Vote
from meshcore._shrink.outcome import Outcome, Reason, at_fault, describe
from meshcore._shrink.participant import Participant
from meshcore._shrink.tally import check_size
from meshcore._shrink.voting import elect
from meshcore._store.client import StoreClient
from meshcore._store.identity import RankSet
from meshcore._torch import tables
from meshcore._util.formatting import format_error, format_ranks
from meshcore._util.settings import Timeout, as_timeout
from meshcore._world import adopted, events, teardown
from meshcore._world.origin import Origin
from meshcore._world.state import WorldState
from meshcore.backend import NativeBackend
from meshcore.errors import CommError, LeftOutError, MeshError, UnsupportedError

_log = logging.getLogger("meshcore")

_SHRUNK = (
    "This world was closed by shrink(), and so were its meshes. Make a new mesh on the world that "
    "it returned, and build the model on that."
)

#: Makes a world from an origin, a device and a timeout.
_Make = Callable[[Origin, object, None], WorldState]


def shrink(
    old: WorldState, make: _Make, exclude: object, min_size: object, timeout: Timeout | None
) -> WorldState:
    if old.shrink_error:  # A loop that shrinks after every CommError comes here again.
        raise copy.copy(old.shrink_error)
    old.require_open()
    seconds = (old.choice.timeout if timeout is None else as_timeout(timeout)).total_seconds()
    excluded, least = _as_ranks(exclude, old.size), _as_min_size(min_size, old.size)
    vote = Vote(old.rank, excluded, least, seconds, is_default_timeout=timeout is None)
    _check_can_shrink(old)
    shrinking = _Shrink(old, make)
    enrolment, old.enrolment = old.enrolment, None  # Closing the old world must not close it.
    try:
        if enrolment is None:
            return shrinking.alone(vote)
        new = shrinking.among_peers(enrolment.participant(), vote)
        new.enrolment = enrolment
        return new
    except BaseException as error:
        old.shrink_error = copy.copy(error) if isinstance(error, CommError) else None
        shrinking.end_present_world(
            f"This world is closed, since shrink() raised {format_error(error)}"
        )
        if enrolment:
            enrolment.close()
        raise


class _Shrink:
    def __init__(self, old: WorldState, make: _Make) -> None:
        self._old, self._make = old, make
        #: How to make torch's default group again, if the old world has it.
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
        check_size(len(self._survivors), vote.min_size or 1, {Reason.EXCLUDED: vote.exclude})
        self.end_present_world()
        return self._connect(self._begin(self._survivors.index(rank), None, one_host=True))

    def among_peers(self, participant: Participant, vote: Vote) -> WorldState:
        """If a rank fails while the new world is being made, that world is shrunk as well."""
        shared, failed_size = participant.shared, None
        shared.is_shrinking = True
        while True:
            outcome = self._elect(participant, vote)
            try:
                state = self._form(participant.membership, vote.seconds)
            except CommError:
                if failed_size == outcome.successor.size:  # Another election would not help.
                    raise
                failed_size = outcome.successor.size
                vote = replace(vote, rank=participant.membership.rank, exclude=RankSet())
            else:
                shared.rank, shared.is_shrinking = state.rank, False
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

    def _form(self, membership: Membership, seconds: float) -> WorldState:
        endpoint = membership.shared.endpoint
        with forming.watching_for_faults(membership, seconds):
            try:
                forming.confirm(membership)
                port = forming.find_store(membership)
            finally:
                self.end_present_world()
            client = forming.join_store(membership, port)
            state = self._begin(membership.rank, client, one_host=membership.roster.one_host)
            membership.attach(state.interrupter)
            if membership.contacts:
                find_dead = partial(endpoint.local_socket.find_dead, membership.contacts)
                state.diagnoser.find_dead = find_dead
            state.diagnoser.is_default = self._default is not None
            for subscriber in state.subscribers:
                subscriber.replaced(membership.roster.id, endpoint.launchers_store)
            self._connect(state)
        forming.final_barrier(client, membership)
        return state

    def _begin(self, rank: int, client: StoreClient | None, *, one_host: bool) -> WorldState:
        old = self._old
        request = replace(old.origin.request, rank=rank, size=len(self._survivors))
        origin = Origin(request, simulated=old.origin.simulated)
        self._present = state = self._make(origin, old.wanted_device, None)
        state.take_over(old, self._survivors, client, one_host)
        return state

    def _connect(self, state: WorldState) -> WorldState:
        if self._default:
            state.install_like(self._default)
        else:
            with state.collective(range(state.size), "shrinking", state.choice.timeout, {}):
                pass
        return state

    def _announce(self, state: WorldState) -> None:
        left_out = {reason: RankSet.of(ranks) for reason, ranks in self._left_out.items()}
        client, is_first = state.diagnoser.client, state.rank == 0
        assert client
        assert client.address
        host = state.diagnoser.process.host if is_first else client.address[0]
        message = (
            f"the world has shrunk from {self._old.size} ranks to {state.size}, without "
            f"{describe(left_out)}. Its store is on {host}, at port {client.address[1]}."
        )
        hosts = tuple(sorted(self._hosts_at_fault))
        for subscriber in state.subscribers:
            subscriber.shrunk(events.Shrunk(message, at_fault(left_out), hosts, is_first))
        if is_first and not state.subscribers:
            _log.info(message)


def _as_ranks(exclude: object, size: int) -> RankSet:
    given = exclude.tolist() if hasattr(exclude, "tolist") else exclude  # NumPy's and torch's.
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    ranks = {as_integer(rank, "A rank in exclude") for rank in listed}
    outside = [rank for rank in ranks if not 0 <= rank < size]
    if outside:
        raise MeshError(
            f"exclude holds {format_ranks(outside)}, but this world has ranks 0 to {size - 1}. "
            "After a shrink, give the new numbers."
        )
    if len(ranks) == size:
        raise MeshError("exclude holds every rank. To end the world, call close().")
    return RankSet.of(ranks)


def _as_min_size(min_size: object, size: int) -> int | None:
    if min_size is None:
        return None
    least = as_integer(min_size, "min_size")
    if not 1 <= least <= size:
        raise MeshError(f"min_size must be from 1 to this world's size, {size}, got {least}.")
    return least


def _check_can_shrink(state: WorldState) -> None:
    for backend in {group.backend for group in state.groups.all()}:
        if not backend.survives_peer_death:
            raise UnsupportedError(
                f"This world cannot shrink: the backend {backend.name!r} does not survive the "
                "death of a peer. Make its meshes on another backend, such as 'gloo'."
            )
        if isinstance(backend, NativeBackend) and not backend.can_abort:
            raise UnsupportedError(
                f"This world cannot shrink: the backend {backend.name!r} cannot abort its calls. "
                "Restart the job."
            )
    if state.enrolment and state.enrolment.obstacle:
        raise UnsupportedError(f"This world cannot shrink: {state.enrolment.obstacle}.")
    if state.enrolment is None and state.size > 1 and not state.origin.simulated:
        raise UnsupportedError(
            "This world cannot shrink: its ranks have not met. "
            "Call meshcore.init() before from_group."
        )
