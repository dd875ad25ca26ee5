"""`import torch` calls this, through the entry point group `torch.backends`.

It stands outside the package, so that a process that is not watched imports nothing of meshcore.
"""

import os
import sys


def autoload() -> None:
    """An exception here would make `import torch` fail."""
    if os.environ.get("MESHCORE_WATCH", "").strip().lower() in ("", "0", "false", "no", "off"):
        return
    try:
        from meshcore._watchdog.watch import watch_from_import

        watch_from_import()
    except Exception as error:
        if sys.stderr:
            print(f"meshcore: this process is not watched: {error}", file=sys.stderr)


def watch_if_asked() -> None:
    """The core calls this before it makes the default world."""
    names = ("WATCH", "WARN_AFTER", "ABORT_AFTER", "REPORT", "METRICS")
    if any(os.environ.get(f"MESHCORE_{name}", "").strip() for name in names):
        from meshcore._watchdog import watch

        watch.watch_if_asked()
