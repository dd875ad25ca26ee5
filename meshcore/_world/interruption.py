"""`Interrupter`: gets a world's rank out of whatever call it waits in, from another thread."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from meshcore._comm.aborting import abort_together
from meshcore._plugins import catalog
from meshcore._torch import native_group, tables
from meshcore._watchdog import watch
from meshcore._watchdog.observing import own_groups
from meshcore.backend import NativeBackend
from meshcore.errors import CommError, LeftOutError

if TYPE_CHECKING:
    from meshcore._world.state import WorldState


class Interrupter:
    def __init__(self, state: "WorldState") -> None:
        #: Held while the world is closed, so that no late abort reaches the next one's groups.
        self.lock = threading.RLock()
        self._state = state
        self._aborted: set[str] = set()

    def is_waiting(self) -> bool:
        return self._state.diagnoser.is_communicating()

    def interrupt(self, error: CommError) -> None:
        """Repeating it reaches the groups that were made since."""
        state = self._state
        with self.lock:
            if state.refusal is not None:
                return
            watch.default_world_shrinks(state.diagnoser)
            if client := state.diagnoser.client:
                client.interruption = error
            groups = state.groups.all()
            aborts = [group.wake_peers for group in groups]
            ours = {group.name for group in groups if group.key is not None}
            for name, process_group in tables.groups().items() if state.bridge else ():
                if name not in ours and name not in self._aborted:
                    self._aborted.add(name)
                    aborts += _aborts_of(process_group, error)
            for group in groups:
                group.mark_failed(error)
                if isinstance(error, LeftOutError) and not group.stopped:
                    group.refusal = error
            abort_together(aborts)


def _aborts_of(process_group: Any, error: CommError) -> list[Callable[[], Any]]:
    """For a group that torch made. A plugin's abort may do more than torch's, as Gloo's does."""
    if transport := own_groups.find(process_group.group_name):
        transport.mark_failed(error)
        return [transport.wake_peers]
    return list(_native_aborts(process_group))


def _native_aborts(process_group: Any) -> Iterator[Callable[[], Any]]:
    plugins = {b.name: b for b in catalog.installed_backends() if isinstance(b, NativeBackend)}
    kinds = {name: kind for kind, name in tables.members_and_backends(process_group)[1].items()}
    for name, kind in kinds.items():
        if (native := native_group.backend_of(process_group, torch.device(kind))) is not None:
            yield partial(plugins[name].abort, native) if name in plugins else native.abort
