"""`init(survive=True)`: prepares the backends to survive the death of a peer."""

from meshcore._comm.torch_groups import backends_of
from meshcore._plugins import catalog
from meshcore._torch import tables
from meshcore._world.state import WorldState
from meshcore.errors import MeshError


def require_no_watchdog() -> None:
    """A backend reads its settings when a group is made, so it is too late for existing groups."""
    groups = tables.groups().values() if tables.default_group() is not None else ()
    for plugin, _ in (backend for group in groups for backend in backends_of(group)):
        if plugin and plugin.has_watchdog:
            raise MeshError(
                f"survive=True comes too late: a group on {plugin.name!r} exists already, and its "
                "watchdog would end this process when a peer dies. Call "
                "meshcore.init(survive=True) before the first mesh, and in place of "
                "dist.init_process_group."
            )


def prepare_backends(state: WorldState) -> None:
    for backend in catalog.installed_backends():
        backend.prepare_to_survive(state.choice.timeout)
