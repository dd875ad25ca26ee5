"""c10d's process-wide tables: its default group, its groups by name, and its backends by name."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from meshcore._torch.compat import RELEASE, c10d, has_distributed, uses_private_names

#: The name of torch's default group. NVSHMEM and tools that read traces rely on it.
DEFAULT_NAME = "0"
#: The backends that simulate their other ranks inside this process.
SIMULATED = ("fake", "threaded")


class _Watched(str):
    """A table value that can be weakly referenced, so that we notice when torch removes it."""

    __slots__ = ("__weakref__",)


@uses_private_names
def on_destroy(group: Any, callback: Callable[[], None]) -> "weakref.finalize[[], Any]":
    """Run `callback` when `dist.destroy_process_group`, which has no hook, destroys `group`."""
    configs = c10d()._world.pg_backend_config
    if not isinstance(configs[group], _Watched):
        configs[group] = _Watched(configs[group])
    finalizer = weakref.finalize(configs[group], callback)
    finalizer.atexit = False
    return finalizer


@uses_private_names
def enter(group: Any, backends: Mapping[str, str], ranks: Sequence[int], store: Any) -> None:
    """Make `group` known to `torch.distributed`, with its backend for each device type."""
    module = c10d()
    world, name = module._world, group.group_name
    config = ",".join(f"{kind}:{backend}" for kind, backend in backends.items())
    one, *others = set(backends.values())
    world.pg_map[group] = (module.Backend(config if others else one), store)
    world.pg_names[group] = name
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    world.pg_backend_config[group] = config
    world.pg_to_tag[group] = tag = f"ptd:{name}"
    for key in ("", tag):
        world.tags_to_pg.setdefault(key, []).append(group)
    module._register_process_group(name, group)


@uses_private_names
def remove(group: Any) -> None:
    module = c10d()
    world = module._world
    if group not in world.pg_names:
        return
    name = world.pg_names.pop(group)
    # If the default group was replaced, its name now belongs to the new default group.
    if name != DEFAULT_NAME or group is world.default_pg:
        module._unregister_process_group(name)
    world.tags_to_pg[""].remove(group)
    del world.tags_to_pg[world.pg_to_tag.pop(group)]
    for table in (world.pg_map, world.pg_group_ranks, world.pg_backend_config):
        del table[group]
    world.pg_coalesce_state.pop(group, None)


class _Placeholder:
    """Fills a row of the table of names. torch shuts down or aborts everything in that table."""

    def shutdown(self) -> None:
        pass

    abort = shutdown


@uses_private_names
def pad_names(count: int) -> None:
    """Add rows to the table of names. Before 2.14, `new_group` hashes its length into names.

    With `use_local_synchronization=True`, ranks whose tables differ in length would hang.
    """
    if RELEASE < (2, 14):
        names = c10d()._world.pg_names
        for _ in range(count):
            names[_Placeholder()] = f"meshcore_padding_{len(names)}"


@uses_private_names
def unpad_names() -> None:
    names = c10d()._world.pg_names
    for placeholder in [key for key in names if isinstance(key, _Placeholder)]:
        del names[placeholder]


@uses_private_names
def default_group() -> Any:
    return c10d()._world.default_pg if has_distributed() else None


@uses_private_names
def default_store() -> tuple[Any, bool, bool]:
    """The default group's store, and whether its server is in rank 0, or in torchrun's agent."""
    module = c10d()
    from_torch = str(module._default_pg_init_method).startswith(("env:", "tcp:"))
    in_agent = from_torch and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return module._get_default_store(), from_torch and not in_agent, in_agent


@uses_private_names
def set_default_group(group: Any) -> None:
    """Make `group` the default group, and register it under the default group's name too."""
    module = c10d()
    module._update_default_pg(group)
    module._unregister_process_group(DEFAULT_NAME)
    module._register_process_group(DEFAULT_NAME, group)
    module._world.group_count = max(module._world.group_count, 1)  # It names new groups.


@uses_private_names
def clear_default_group() -> None:
    """Shut down every group that torch knows, in an order that all ranks share."""
    if default_group() is not None:
        c10d().destroy_process_group()


@uses_private_names
def drop_default_group() -> list[Any]:
    """Empty the tables, and return their groups without shutting them down."""
    names = c10d()._world.pg_names
    groups = list(names)
    names.clear()  # This is the table that torch shuts groups down from.
    clear_default_group()
    return groups


@uses_private_names
def describe(group: Any, device_type: str) -> tuple[tuple[int, ...], str | None] | None:
    """A group's ranks and its backend for `device_type`, or None if torch does not know it."""
    module = c10d()
    if not isinstance(group, module.ProcessGroup) or group not in module._world.pg_group_ranks:
        return None
    ranks, backends = members_and_backends(group)
    return ranks, backends.get(device_type)


def is_simulated(group: Any) -> bool:
    return c10d().get_backend(group) in SIMULATED


@uses_private_names
def named_groups() -> list[Any]:
    """Like `groups`, but includes a default group whose ranks torch has not yet recorded."""
    return [group for group in c10d()._world.pg_names if isinstance(group, c10d().ProcessGroup)]


@uses_private_names
def groups() -> dict[str, Any]:
    """Every group by its name. Another thread may be making or destroying one."""
    world = c10d()._world
    return {name: g for g, name in world.pg_names.copy().items() if g in world.pg_group_ranks}


@uses_private_names
def members_and_backends(group: Any) -> tuple[tuple[int, ...], dict[str, str]]:
    """A known group's ranks, and its backend for each device type."""
    world = c10d()._world
    pairs = (pair.split(":") for pair in world.pg_backend_config[group].split(","))
    return tuple(world.pg_group_ranks[group]), {pair[0]: pair[-1] for pair in pairs}


def timeout_of(native: Any) -> timedelta | None:
    try:
        timeout: timedelta = native.options._timeout
    except (AttributeError, RuntimeError):  # A backend that is written in Python raises the latter.
        return None
    return timeout


@uses_private_names
def knows_groups(names: Sequence[str]) -> bool:
    return set(names) <= set(c10d()._world.pg_names.values())


@uses_private_names
def creator_of(transport: str) -> Callable[[Any, Any], Any]:
    """The function that `add_backend` registered for a transport, with or without the prefix."""
    plugins = c10d().Backend._plugins
    found = plugins.get(f"meshcore_{transport}".upper()) or plugins[transport.upper()]
    return found.creator_fn  # type: ignore[no-any-return]


def knows_backend(name: str) -> bool:
    return name in c10d().Backend.backend_list


@uses_private_names
def add_backend(name: str, device_types: Sequence[str], create: Callable[[Any, Any], Any]) -> None:
    c10d().Backend.register_backend(name, create, extended_api=True, devices=list(device_types))
