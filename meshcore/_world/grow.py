"""`World.grow`: makes a new world with the processes that wait to join."""

from collections.abc import Callable
from dataclasses import replace

import torch

import meshcore
from meshcore._shrink.messages import Application, Vote
from meshcore._shrink.participant import Participant
from meshcore._store.identity import RankSet
from meshcore._world.group_cache import Request
from meshcore._world.state import WorldState
from meshcore._world.succession import check_can_shrink, default_request, replace_world
from meshcore.errors import UnsupportedError

#: Picks the newcomers to admit.
Choose = Callable[[list[Application]], list[Application]]


def grow(old: WorldState, choose: Choose = list, vote: Vote | None = None) -> WorldState:
    """`vote` has the timeout, and the `min_size` that counts if a rank is lost meanwhile."""
    old.require_open()
    if _participant(old) is None:
        return old
    newcomers = [application.contact for application in choose(waiting(old, ask=True))]
    with old.agreement(range(old.size), "growing the world", old.choice.timeout) as agreement:
        if not agreement.round("newcomers", len(newcomers)):
            return old
        # The election aborts all groups, which would spoil a call that a device has yet to finish.
        if old.device.index is not None:
            torch.get_device_module(old.device).synchronize(old.device)
        for group in old.groups.all():
            if group.failed:
                group.check_healthy()
        agreement.conclude(True)
    vote = vote or Vote(old.rank, RankSet(), None, old.choice.timeout.total_seconds())
    return replace_world(old, replace(vote, newcomers=tuple(newcomers)))


def waiting(state: WorldState, *, ask: bool = False) -> list[Application]:
    """On rank 0: the newcomers that could be admitted. Without `ask`, one may just have died."""
    if (participant := _participant(state)) is None:
        return []
    participant.put_up_signpost()
    if state.rank != 0 or participant.lobby.is_empty:
        return []
    try:
        check_can_shrink(state)
        request = default_request(state)
    except UnsupportedError as error:
        return participant.lobby.waiting({}, str(error).rstrip("."))
    assert request
    found = participant.lobby.waiting(terms_of(state, request), None)
    return participant.lobby.still_waiting(found, participant.membership) if ask else found


def terms_of(state: WorldState, default: Request) -> dict[str, str]:
    """What a newcomer must have in common with the job, by topic."""
    device_type, claims = state.claimed_device_type, state.groups.claims
    default_type = device_type if state.mixes_devices else default.device.type
    return {
        "version of meshcore": meshcore.__version__,
        "version of torch": str(torch.__version__),
        "device type": device_type,
        "MESHCORE_CHECK": str(int(state.groups.checked)),
        **claims(state.choice, device_type, "the meshes"),
        **claims(default.choice, default_type, "torch's default group"),
    }


def _participant(state: WorldState) -> Participant | None:
    """None if no process can find this world."""
    enrolment = state.enrolment
    if enrolment is None or enrolment.obstacle or state.bridge is None:
        return None
    return enrolment.participant()
