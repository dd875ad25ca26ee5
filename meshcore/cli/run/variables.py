"""The variables that torchrun would have set."""

import os

from meshcore._launch.detect import detect_launch
from meshcore._util.processes import free_port

_NAMES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def torchrun_variables() -> dict[str, str]:
    """The variables that are not set yet, and whose values the launcher knows."""
    missing = [name for name in _NAMES if os.environ.get(name, "").strip() in ("", "-1")]
    if not missing:
        return {}
    launch = detect_launch()
    if launch.launcher == "none":  # A script may start its own ranks if these are unset.
        return {}
    values = (
        launch.rank,
        launch.rank if launch.local_rank is None and launch.one_host else launch.local_rank,
        launch.world_size,
        launch.world_size if launch.one_host else launch.local_world_size,
        launch.master_addr,
        launch.master_port or free_port(),
    )
    known = zip(_NAMES, values, strict=True)
    return {name: str(value) for name, value in known if name in missing and value is not None}
