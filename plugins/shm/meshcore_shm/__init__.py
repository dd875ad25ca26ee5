"""meshcore's shared-memory backend, for CPU groups inside one Linux host."""

import meshcore
from meshcore_shm._backend import ShmBackend

__all__ = ["ShmBackend"]


@meshcore.hookimpl
def meshcore_backends() -> list[meshcore.Backend]:
    return [ShmBackend()]
