"""What meshcore needs to know about torch's stores."""

from typing import Any

import torch.distributed as dist

from meshcore._torch.compat import c10d, has_distributed, uses_private_names


def private_store() -> Any:
    """A store that no other process sees, or None if this torch has no stores."""
    return dist.HashStore() if has_distributed() else None


def prefixed(prefix: str, store: Any) -> Any:
    return None if store is None else c10d().PrefixStore(prefix, store)


def is_store(candidate: object) -> bool:
    return isinstance(candidate, c10d().Store)


def second_connection(store: Any) -> Any:
    """A connection that can wait without holding up `store`, or None if it cannot make one."""
    try:
        return store.clone()
    except (RuntimeError, TypeError) as error:
        if isinstance(error, dist.DistError):
            raise
        return None


@uses_private_names
def network_address(store: Any) -> tuple[str, int] | None:
    """The host and port of the TCPStore under any prefixes, or None for another kind of store."""
    store = unprefixed(store)
    return (store.host, store.port) if hasattr(store, "libuvBackend") else None


def file_of(store: Any) -> str | None:
    store = unprefixed(store)
    return getattr(store, "path", None) if isinstance(store, dist.FileStore) else None


def unprefixed(store: Any) -> Any:
    while isinstance(store, c10d().PrefixStore):
        store = store.underlying_store
    return store
