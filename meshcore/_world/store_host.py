"""Leaving the store. It may end with rank 0, which therefore waits for the other ranks."""

import contextlib
from collections.abc import Callable

from meshcore._diagnosis.diagnoser import Diagnoser, load_judge
from meshcore._diagnosis.status import Status
from meshcore._diagnosis.verdict import Cause, Verdict
from meshcore._store.client import StoreOwner
from meshcore._util.deadline import REAL_CLOCK, Clock, Deadline
from meshcore._util.formatting import format_ranks
from meshcore._util.timeouts import TIMEOUTS
from meshcore.errors import CommError


def leave(
    diagnoser: Diagnoser,
    size: int,
    timeout: float,
    wake_peers: Callable[[], None],
    clock: Clock = REAL_CLOCK,
) -> None:
    """Call it after `depart`. On a store that is not the world's own, rank 0 waits only briefly."""
    client, responder = diagnoser.client, diagnoser.responder
    if client is None or responder is None:
        return
    responder.close()
    may_end_here = diagnoser.process.rank == 0 and client.owner is not StoreOwner.LAUNCHER
    # Once a shrink has begun, the other ranks need nothing more from this store.
    if not (may_end_here and client.address) or client.interruption:
        return
    if client.owner is not StoreOwner.WORLD:
        timeout = TIMEOUTS.store_linger
    verdict = diagnoser.failure.verdict if diagnoser.failure else None
    with contextlib.suppress(CommError):
        remaining = _await_peers(diagnoser, size, verdict, Deadline(timeout, clock), wake_peers)
        if remaining and client.is_in_rank_zero and load_judge():
            _announce_end(diagnoser, remaining, verdict)


def _await_peers(
    diagnoser: Diagnoser,
    size: int,
    verdict: Verdict | None,
    deadline: Deadline,
    wake_peers: Callable[[], None],
) -> set[int]:
    """Wait for the other ranks to close. Returns those that may still use the store."""
    client, responder, own = diagnoser.client, diagnoser.responder, diagnoser.status(None)
    assert client
    assert responder
    evidence = verdict.evidence if verdict else ()
    silent = {rank for found in evidence if found.activity.silence for rank in found.ranks}
    # After an abort there is no rank left to wake.
    is_orderly = own.departure and own.departure.cause == Cause.CLOSED
    next_survey = TIMEOUTS.wake_peers if is_orderly else deadline.seconds
    while remaining := set(range(size)) - client.departed() - silent:
        # Listing the connections is slow, and most ranks close at about the same time.
        if deadline.elapsed > 0.1 and client.server and not client.server.has_other_clients():
            return set()
        if not deadline.remaining or (verdict and remaining <= set(verdict.ranks)):
            break
        if deadline.elapsed > next_survey:
            next_survey = 1.5 * deadline.elapsed
            # A rank that waits for this one would keep it here until the timeout. Otherwise the
            # groups stay as they are, since a slower rank may still need this one's last calls.
            if any(_is_ahead(peer, own) for peer in responder.survey(remaining).values()):
                wake_peers()
                next_survey = deadline.seconds
        if deadline.seconds > TIMEOUTS.store_linger:
            deadline.log_waiting(lambda: f"to close the store, for {format_ranks(remaining)}")
        deadline.back_off()
    return remaining


def _is_ahead(peer: Status, own: Status) -> bool:
    """Whether `peer` has made a call that this rank will now never match."""
    for group_id in peer.groups.keys() & own.groups.keys():
        theirs, ours = peer.groups[group_id], own.groups[group_id]
        if theirs.issued is None or ours.issued is None:  # torch's own calls cannot be counted.
            ahead_in_torch = peer.in_torch
        else:
            ahead_in_torch = theirs.issued > ours.issued
        if (
            ahead_in_torch
            or theirs.collectives > ours.collectives
            or theirs.received.get(own.rank, 0) > ours.sent.get(peer.rank, 0)
            or theirs.sent.get(own.rank, 0) > ours.received.get(peer.rank, 0)
        ):
            return True
    return False


def _announce_end(diagnoser: Diagnoser, ranks: set[int], verdict: Verdict | None) -> None:
    from meshcore._diagnosis import wording

    client, responder = diagnoser.client, diagnoser.responder
    departure = diagnoser.status(None).departure
    assert client
    assert responder
    assert departure
    gone = f"The store is gone: rank 0, which hosted it, {wording.describe_departure(departure)}."
    advice = "Keep that rank's world open until the other ranks have finished."
    if client.owner is StoreOwner.WORLD:
        advice += " meshcore.shutdown() waits for them, but the end of the script does not."
    error = CommError(f"{gone} {advice}", ranks=[0])
    if verdict and verdict.ranks:
        error = wording.as_error(verdict, 0, f"{gone} It had found:")
    responder.announce_closing(error, ranks, finished=departure.cause == Cause.CLOSED)
