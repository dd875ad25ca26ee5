"""`MESHCORE_JOIN`: makes this process's default world by joining a running job."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from meshcore._launch.addresses import parse_address
from meshcore._launch.detect import own_local_rank
from meshcore._plugins.choice import BackendArgument
from meshcore._shrink.applicant import Search, await_admission
from meshcore._shrink.endpoint import Endpoint, JobAddress
from meshcore._shrink.enrolment import Enrolment, route_to
from meshcore._shrink.messages import Application, Vote
from meshcore._shrink.participant import Participant
from meshcore._shrink.roster import Contact, Roster
from meshcore._shrink.whereabouts import is_replacement, last_in, respawn_file
from meshcore._store.identity import Process, RankSet
from meshcore._torch import tables
from meshcore._util.formatting import format_error
from meshcore._util.sockets import is_loopback
from meshcore._world import devices
from meshcore._world.group_cache import Request
from meshcore._world.grow import terms_of
from meshcore._world.state import WorldState
from meshcore._world.succession import Succession
from meshcore._world.torch_bridge import choice_for_torch
from meshcore.errors import CommError, LaunchError, LeftOutError, MeshcoreError, MismatchError

#: Each admission that fails costs the job its groups.
_MAX_ADMISSIONS = 3


def join_named_job(settings: WorldState, places: str, backend: BackendArgument) -> WorldState:
    """`settings` is a world that has not started. `backend` is that of the first mesh."""
    if tables.default_group() is not None:
        raise LaunchError(
            "MESHCORE_JOIN is set, but torch has a default group already. Call meshcore.init() in "
            "place of dist.init_process_group."
        )
    try:
        stores = [parse_address(place) for place in places.split(",") if place.strip()]
    except ValueError as error:
        raise LaunchError(f"MESHCORE_JOIN: {error}. Separate several with commas.") from None
    wanted = settings.wanted_device
    if wanted.type != "cpu":
        settings.devices[wanted.type] = devices.choose_and_bind(wanted, 0, own_local_rank())
    choice = choice_for_torch(settings.choice.overridden(backend), wanted.type)
    settings.groups.candidates(choice, wanted.type)[0].start()
    default = settings.request_for_all(choice, settings.device)
    return join(settings, default, _last_known_job(), stores)


def join(
    settings: WorldState,
    default: Request,
    known: JobAddress | None,
    stores: Sequence[tuple[str, int]] = (),
    *,
    is_spare: bool = False,
) -> WorldState:
    """Wait until the job admits this process. `settings` may be a world that was closed."""
    seconds = settings.choice.timeout.total_seconds()
    search, terms = Search(stores, known, seconds), terms_of(settings, default)
    failures = 0
    while True:
        with contextlib.ExitStack() as on_failure:
            enrolment = Enrolment(settings.diagnoser.process.host_id, settings.interrupter)
            on_failure.callback(enrolment.close)
            participant = _open_port(enrolment, search.job(), seconds)
            application = Application(participant.shared.endpoint.contact, terms, is_spare)
            try:
                admission = await_admission(participant, search, application)
            except (LeftOutError, MismatchError) as error:
                was_member = settings.origin.request.size > 1
                if is_spare or is_replacement() or (was_member and respawn_file()):
                    step_aside(error)
                raise
            if admission is None:
                continue
            _note_launchers_store(participant, admission.has_launchers_store)
            succession = Succession(settings, default, "init")
            try:
                vote = Vote(admission.rank, RankSet(), None, seconds)
                state = succession.as_newcomer(participant, admission.outcome, vote)
            except BaseException as error:
                succession.fail(error)
                failures += 1
                _raise_if_final(error, succession.failure, failures)
                continue
            state.enrolment = enrolment
            on_failure.pop_all()
            return state


def step_aside(error: MeshcoreError) -> NoReturn:
    """End a process that the job does not need. Its failure would make the launcher end the job."""
    print(f"meshcore: {error}", file=sys.stderr)
    raise SystemExit(0) from None


def _raise_if_final(error: BaseException, failure: MeshcoreError | None, count: int) -> None:
    """`failure` is why the grown world was not made. Being left out only follows from that."""
    if not isinstance(error, CommError):
        raise error
    if failure is not None and not isinstance(failure, CommError):
        raise failure from None
    if count == _MAX_ADMISSIONS:
        raise CommError(
            f"This process was admitted {count} times, but the world could not be made with it "
            f"({format_error(failure or error)})."
        ) from failure or error


def _last_known_job() -> JobAddress | None:
    """Where the process that this one replaces has last seen the job."""
    if (path := respawn_file()) is None:
        return None
    with open(path, "rb") as file:
        known = last_in(file.read())
    return known.job if known else None


def _open_port(enrolment: Enrolment, job: JobAddress, seconds: float) -> Participant:
    process = Process.current(0)
    address = _own_address(job, process)
    port = enrolment.listen(address, 0)
    contact = Contact(process, address, port, enrolment.local_socket.name)
    alone = replace(job, roster=Roster.of([contact]))
    # The job's ports have long been open, so a refusal counts from the start.
    enrolment.serve(Endpoint(contact, alone, [], enrolment.local_socket, seconds, joined_at=0))
    return enrolment.participant()


def _own_address(job: JobAddress, process: Process) -> str:
    for candidate in job.roster.candidates:
        if candidate.process.host_id == process.host_id:
            return candidate.address
    rank_zero = job.roster.candidates[0]
    target = rank_zero.address or job.store_host
    if is_loopback(target):
        raise LaunchError(
            f"The job began on {rank_zero.process.host} alone, and listens only on loopback. "
            "Start this process on that host."
        )
    return route_to(target)[0]


def _note_launchers_store(participant: Participant, exists: bool) -> None:
    shared, job = participant.shared, participant.shared.endpoint.job
    if exists and job.port:
        shared.endpoint = replace(shared.endpoint, launchers_store=(job.store_host, job.port))
