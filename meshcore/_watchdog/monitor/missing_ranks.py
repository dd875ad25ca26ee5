"""The statuses of ranks that no monitor has reported on."""

from meshcore._diagnosis.status import Status, Statuses
from meshcore._store.identity import Process
from meshcore._store.liveness import Liveness
from meshcore._watchdog.messages import Hello


def add_unreachable(
    local: Statuses, hello: Hello, store_error: BaseException | None, *, store_was_up: bool
) -> Statuses:
    """Complete this host's statuses when other hosts cannot be asked."""
    silence = Liveness.NEVER_JOINED if hello.one_host else Liveness.UNWATCHED
    others = {rank: Status(Process(rank), silence=silence) for rank in range(hello.size)}
    # A refused connection shows that rank 0's host is reachable, so this host is not cut off.
    if hello.store_with_rank_zero and isinstance(store_error, ConnectionError):
        silence = Liveness.NO_ANSWER if store_was_up else Liveness.NEVER_JOINED
        others[0] = Status(Process(0), silence=silence)
    return others | local


def mark_never_joined(statuses: Statuses, *, one_host: bool) -> Statuses:
    """While any rank is still in `init_process_group`, a silent rank has not yet called it."""
    if not (one_host or any(status.waits_in == "init" for status in statuses.values())):
        return statuses
    # A host that is registered for such a rank is an earlier attempt's.
    silent = (status.rank for status in statuses.values() if status.silence == Liveness.NO_ANSWER)
    return statuses | {r: Status(Process(r), silence=Liveness.NEVER_JOINED) for r in silent}
