"""`Succession`: ends a world, and makes the next one of the ranks that an election has chosen."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from meshcore._shrink import forming
from meshcore._shrink.enrolment import publish_address
from meshcore._shrink.membership import Membership, shrink_has_begun
from meshcore._shrink.messages import Notice, Vote
from meshcore._shrink.outcome import Outcome, Reason, at_fault, describe
from meshcore._shrink.participant import Participant
from meshcore._shrink.signposts import tell_launchers_store
from meshcore._shrink.tally import check_size
from meshcore._shrink.voting import elect
from meshcore._store.client import StoreClient
from meshcore._store.identity import RankSet
from meshcore._torch import tables
from meshcore._util.formatting import format_error, format_ranks
from meshcore._world import adopted, events, teardown
from meshcore._world.group_cache import Request
from meshcore._world.state import WorldState
from meshcore.backend import NativeBackend
from meshcore.errors import CommError, LeftOutError, MeshcoreError, UnsupportedError

_log = logging.getLogger("meshcore")


def replace_world(old: WorldState, vote: Vote) -> WorldState:
    """Whatever this raises, the old world is closed."""
    call = "shrink" if vote.newcomers is None else "grow"
    succession = Succession(old, default_request(old), call)
    enrolment, old.enrolment = old.enrolment, None  # Closing the old world must not close it.
    try:
        if enrolment is None:
            return succession.alone(vote)
        new = succession.among_peers(enrolment.participant(), vote)
        new.enrolment = enrolment
        return new
    except BaseException as error:
        old.shrink_error = copy.copy(error) if isinstance(error, CommError) else None
        succession.fail(error)
        if enrolment:
            enrolment.close()
        raise


def default_request(state: WorldState) -> Request | None:
    """How to make torch's default group again, if the world has it."""
    if state.bridge is None:
        return None
    return state.bridge.request or adopted.default_request(state)


def check_can_shrink(state: WorldState) -> None:
    for backend in {b for group in state.groups.all() for b in group.connection.backends()}:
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


class Succession:
    def __init__(self, old: WorldState, default: Request | None, call: str) -> None:
        """A newcomer's `old` world only has its settings. `call` is the user's, for messages."""
        self._old, self._default, self._call = old, default, call
        self._present = old if old.error is None else None
        #: In the old world's numbers, as are the ranks that were left out. None is a newcomer.
        self._members: Sequence[int | None] = range(old.size)
        self._left_out: dict[Reason, list[int]] = {}
        self._hosts_at_fault: set[str] = set()
        #: Why the last attempt to make a world has failed.
        self.failure: MeshcoreError | None = None

    def alone(self, vote: Vote) -> WorldState:
        """For a world with no other process in it."""
        rank, excluded = self._old.rank, set(vote.exclude)
        self._members = [other for other in self._members if other not in excluded]
        if rank in excluded:
            raise LeftOutError(f"rank {rank} was left out (excluded).", ranks=[rank])
        check_size(len(self._members), vote.min_size or 1, {Reason.EXCLUDED: vote.exclude})
        self._end_present_world()
        return self._connect(self._begin(self._members.index(rank), None, one_host=True))

    def among_peers(self, participant: Participant, vote: Vote) -> WorldState:
        participant.shared.is_shrinking = True
        state = self._form_or_shrink(participant, self._elect(participant, vote), vote)
        self._announce(state)
        return state

    def as_newcomer(self, participant: Participant, outcome: Outcome, vote: Vote) -> WorldState:
        self._members = outcome.previous_ranks()
        return self._form_or_shrink(participant, outcome, vote)

    def fail(self, error: BaseException) -> None:
        self._end_present_world(
            f"This world is closed, since {self._call}() raised {format_error(error)}"
        )

    def _form_or_shrink(self, participant: Participant, outcome: Outcome, vote: Vote) -> WorldState:
        """If the new world cannot be made, it is shrunk as well. Its newcomers may apply again."""
        shared, failed_size = participant.shared, None
        while True:
            try:
                state = self._form(participant, vote.seconds)
            except MeshcoreError as error:
                self.failure = error
                can_help = outcome.newcomers or isinstance(error, CommError)
                if not can_help or failed_size == outcome.successor.size:
                    raise
                failed_size = outcome.successor.size
            else:
                shared.rank, shared.is_shrinking = state.rank, False
                return state
            newcomers = RankSet.of(newcomer.rank for newcomer in outcome.newcomers)
            vote = replace(
                vote, rank=participant.membership.rank, exclude=newcomers, newcomers=None
            )
            outcome = self._elect(participant, vote)

    def _end_present_world(self, why: str | None = None) -> None:
        why = why or (
            f"This world was closed by {self._call}(), and so were its meshes. Make a new mesh on "
            "the world that it returned, and build the model on that."
        )
        state, self._present = self._present, None
        if state is not None:
            with state.interrupter.lock:
                state.interrupter.interrupt(shrink_has_begun(Notice(state.rank)))
                made_by_user = state.bridge is not None and state.bridge.default is None
                state.close(None, abort=True, why=why)
                if made_by_user:
                    teardown.abort_groups(tables.drop_default_group())

    def _elect(self, participant: Participant, vote: Vote) -> Outcome:
        outcome, members = elect(participant, vote), self._members
        for reason, ranks in outcome.left_out.items():
            if lost := [old for rank in ranks if (old := members[rank]) is not None]:
                self._left_out.setdefault(reason, []).extend(lost)
        self._members = [
            rank if rank is None else members[rank] for rank in outcome.previous_ranks()
        ]
        self._hosts_at_fault.update(outcome.hosts)
        return outcome

    def _form(self, participant: Participant, seconds: float) -> WorldState:
        membership, endpoint = participant.membership, participant.shared.endpoint
        with forming.watching_for_faults(membership, seconds):
            try:
                forming.confirm(membership)
                port = forming.find_store(membership)
            finally:
                self._end_present_world()
            client = forming.join_store(membership, port)
            state = self._begin(membership.rank, client, one_host=membership.roster.one_host)
            membership.attach(state.interrupter)
            if membership.contacts:
                find_dead = partial(endpoint.local_socket.find_dead, membership.contacts)
                state.diagnoser.find_dead = find_dead
            state.diagnoser.is_default = self._default is not None
            for subscriber in state.subscribers:
                subscriber.replaced(membership.roster.id, endpoint.launchers_store)
            if self._default:
                _publish(membership, client)
            self._connect(state)
        forming.final_barrier(client, membership)
        return state

    def _begin(self, rank: int, client: StoreClient | None, *, one_host: bool) -> WorldState:
        self._present = self._old.successor(rank, self._members, client, one_host)
        return self._present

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
        sizes = f"from {self._old.size} ranks to {state.size}"
        newcomers = [rank for rank, previous in enumerate(self._members) if previous is None]
        change = f"shrunk {sizes}, without {describe(left_out)}"
        if newcomers:
            change = f"grown {sizes}, with the new {format_ranks(newcomers)}"
            change += f", and without {describe(left_out)}" if left_out else ""
        message = f"the world has {change}. Its store is on {host}, at port {client.address[1]}."
        hosts = tuple(sorted(self._hosts_at_fault))
        result = events.Resized(message, at_fault(left_out), hosts, is_first, bool(newcomers))
        for subscriber in state.subscribers:
            subscriber.resized(result)
        if is_first and not state.subscribers:
            _log.info(message)


def _publish(membership: Membership, client: StoreClient) -> None:
    endpoint, job = membership.shared.endpoint, membership.job_address
    contact = endpoint.contact.renumbered(membership.rank)
    publish_address(client, job, contact, endpoint.seconds)
    if membership.rank == 0 and (launchers_store := endpoint.launchers_store):
        membership.shared.threads.submit(partial(tell_launchers_store, launchers_store, job))
