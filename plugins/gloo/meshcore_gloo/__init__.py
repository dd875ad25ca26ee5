"""meshcore's Gloo backend: torch's own `ProcessGroupGloo`, over TCP."""

import meshcore
from meshcore_gloo._backend import GlooBackend, GlooOptions

__all__ = ["GlooBackend", "GlooOptions"]


@meshcore.hookimpl
def meshcore_backends() -> list[meshcore.Backend]:
    return [GlooBackend()]
