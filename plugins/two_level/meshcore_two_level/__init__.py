"""meshcore's two-level backend, which joins islands of ranks that each use their best backend."""

import meshcore
from meshcore_two_level._backend import TwoLevelBackend, TwoLevelOptions

__all__ = ["TwoLevelBackend", "TwoLevelOptions"]


@meshcore.hookimpl
def meshcore_backends() -> list[meshcore.Backend]:
    return [TwoLevelBackend()]
