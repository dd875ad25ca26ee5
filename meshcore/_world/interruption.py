"""`Interrupter`: lets another thread abort the calls that a world's rank waits in."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from meshcore._comm import registry
from meshcore._comm.aborting import abort_together
from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore._torch import tables
from meshcore._world.events import Subscriber
from meshcore._world.group_cache import GroupCache
from meshcore._world.torch_bridge import TorchBridge
from meshcore.errors import CommError, LeftOutError, MeshcoreError


class _World(Protocol):
    diagnoser: Diagnoser
    groups: GroupCache
    bridge: TorchBridge | None
    error: MeshcoreError | None

    @property
    def subscribers(self) -> list[Subscriber]: ...


class Interrupter:
    def __init__(self, state: _World) -> None:
        #: Held while the world is closed, so that no late abort reaches the next one's groups.
        self.lock = threading.RLock()
        self._state = state
        #: The names of the groups made by torch that have been aborted.
        self._aborted: set[str] = set()
        self._running_aborts: set[object] = set()

    def is_waiting(self) -> bool:
        """Whether the rank is known to be in a call. Most of torch's own calls are not seen."""
        state = self._state
        if self._running_aborts or state.diagnoser.is_in_agreement:
            return True
        return any(group.call is not None for group in state.groups.all())

    def interrupt(self, error: CommError) -> None:
        """Calling it again aborts the groups that were made in the meantime."""
        state = self._state
        with self.lock:
            if state.error is not None:
                return
            for subscriber in state.subscribers:
                subscriber.interrupted()
            if client := state.diagnoser.client:
                client.interruption = error
            groups = state.groups.all()
            aborts = [group.wake_peers for group in groups]
            ours = {group.name for group in groups if group.key is not None}
            torch_groups = tables.groups() if state.bridge else {}
            for name, process_group in torch_groups.items():
                if name not in ours and name not in self._aborted:
                    self._aborted.add(name)
                    aborts += _aborts_of(process_group, error)
            for group in groups:
                group.mark_failed(error)
                if isinstance(error, LeftOutError) and not group.stopped:
                    group.error = error
            abort_together(partial(self._run_abort, abort) for abort in aborts)

    def _run_abort(self, abort: Callable[[], object]) -> None:
        token = object()
        self._running_aborts.add(token)
        try:
            abort()
        finally:
            self._running_aborts.remove(token)


def _aborts_of(process_group: Any, error: CommError) -> list[Callable[[], Any]]:
    """For a group that torch made. A plugin's abort may do more than torch's, as Gloo's does."""
    if transport := registry.find(process_group.group_name):
        transport.mark_failed(error)
        return [transport.wake_peers]
    from meshcore._comm.torch_groups import backends_of

    return [
        partial(plugin.abort, native) if plugin else native.abort
        for plugin, native in backends_of(process_group)
    ]
