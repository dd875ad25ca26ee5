"""The kernel's count of out-of-memory kills."""

import contextlib
from pathlib import Path


def out_of_memory_kills() -> int:
    """The count for the whole host, which includes kills at a cgroup's memory limit."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        return int(Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].split()[0])
    return 0
