"""Ending groups and worlds without hanging, whatever state the backends and the peers are in."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from meshcore._comm.aborting import BACKEND_PATIENCE, abort_together
from meshcore._comm.group import Group
from meshcore._control.server import HostedStore
from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._diagnosis.verdict import Departure
from meshcore._torch.torch_mesh import clear_dtensor_caches
from meshcore._util.deadline import Deadline
from meshcore._util.threads import ThreadPool, finishes
from meshcore._util.wording import name_error, name_ranks
from meshcore.errors import CommError

if TYPE_CHECKING:
    from meshcore._world.state import WorldState

_log = logging.getLogger("meshcore")

# After a failure the store stays up this long, for ranks that are still finding its cause.
_STORE_LINGER = 3.0
# By then the others have read what this rank sent last, which an abort could cut off.
_WAKE_PEERS_AFTER = 2.0


def close_world(state: "WorldState", crash: BaseException | None, *, abort: bool) -> None:
    groups, bridge, diagnoser = state.groups.all(), state.bridge, state.diagnoser
    client, seconds = diagnoser.client, state.choice.timeout.total_seconds()
    failed = crash or diagnoser.failure or (client and client.loss) or any(g.failed for g in groups)
    abort = abort or bool(failed)
    departure = diagnoser.depart(crash, aborted=abort)
    state.groups.stop_monitoring()

    def shut_down() -> None:
        for group in groups:
            group.connection.bind_own_thread()
            group.connection.drain()
        if bridge is not None:
            bridge.end(abort=False)
        for group in groups:  # In an order that all ranks share.
            group.shutdown()

    with contextlib.ExitStack() as rest:
        for step in state.on_close:
            rest.callback(step)
        rest.callback(_close, groups)
        if bridge is not None:
            rest.callback(clear_dtensor_caches)  # On this thread, which has a cache of its own.
        if client and diagnoser.responder:
            rest.callback(client.close)
        orderly = False
        try:
            orderly = not abort and _ends_in_time(shut_down, seconds)
        finally:
            if not orderly:
                abort_groups([*groups, *(bridge.end(abort=True) if bridge else ())])
                for group in groups:
                    group.refusal = state.refusal
        if client and diagnoser.responder:
            diagnoser.responder.close()
            # Once a shrink has begun, the others need nothing more from this store.
            needed = client.address and not (client.outlives_ranks or client.interruption)
            if state.rank == 0 and needed:
                deadline = Deadline(seconds if orderly and client.hosted else _STORE_LINGER)
                with contextlib.suppress(CommError):
                    _keep_store_up(diagnoser, state.size, departure, deadline, groups)


def discard(groups: Sequence[Group]) -> None:
    if groups:
        abort_groups([group for group in groups if not group.stopped])
        _close(groups)


def _ends_in_time(shut_down: Callable[[], None], seconds: float) -> bool:
    with contextlib.closing(ThreadPool("close")) as threads:
        closing, deadline = threads.submit(shut_down), Deadline(seconds)
        while deadline.remaining and not deadline.wait_for(closing):
            deadline.log_waiting(lambda: "for the groups to finish their operations and close")
    cause = closing.exception() if closing.done() else TimeoutError()
    if cause:
        _log.warning("Aborting the groups: closing them failed (%s).", name_error(cause))
    return cause is None


def abort_groups(groups: Sequence[Any]) -> None:
    abort_together([group.abort for group in groups])


def _close(groups: Sequence[Group]) -> None:
    """On a thread, since backends' destructors wait for whatever torch itself left in flight."""
    with contextlib.closing(ThreadPool("close")) as threads:
        deadline = Deadline(BACKEND_PATIENCE)
        for group in groups:
            if finishes(closing := threads.submit(group.close), deadline.remaining):
                closing.result()


def _keep_store_up(
    diagnoser: Diagnoser, size: int, departure: Departure, deadline: Deadline, groups: list[Group]
) -> None:
    """The store may end with this process. Silence is no proof that a rank is done with it."""
    client, verdict = diagnoser.client, diagnoser.failure and diagnoser.failure.verdict
    assert client
    assert diagnoser.responder
    silent = (
        {found.process.rank for found in verdict.evidence if found.silent} if verdict else set()
    )
    while remaining := set(range(size)) - client.departed() - silent:
        if (
            deadline.elapsed > 0.1
            and isinstance(client, HostedStore)
            and not client.has_other_clients()
        ):
            return
        if not deadline.remaining or (verdict and remaining <= set(verdict.ranks)):
            break
        if deadline.elapsed > _WAKE_PEERS_AFTER:
            # Ranks that wait for this one would keep it here until their timeout.
            abort_groups(groups)
            groups = []
        if deadline.seconds > _STORE_LINGER:
            deadline.log_waiting(lambda: f"to close the store, for {name_ranks(remaining)}")
        deadline.back_off()
    if remaining and client.host_rank == 0:
        gone = f"The store is gone: rank 0, which hosted it, {departure}."
        error = CommError(f"{gone} Keep that rank's world open to the end.", ranks=[0])
        if verdict and verdict.ranks:
            error = verdict.as_error(f"{gone} It had found:")
        diagnoser.responder.announce_closing(error, remaining)
