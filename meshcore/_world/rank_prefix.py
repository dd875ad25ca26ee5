"""The `[rank3]: ` before each line of a traceback, which `init_process_group` also arranges."""

import contextlib
import io
import sys
import textwrap
from dataclasses import dataclass
from typing import Any


@dataclass
class _Hook:
    show: Any
    rank: int

    def __call__(self, *error: Any) -> None:
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            self.show(*error)
        text = textwrap.indent(shown.getvalue(), f"[rank{self.rank}]: ", lambda line: True)
        print(text, end="", file=sys.stderr, flush=True)


def prefix_tracebacks(rank: int) -> None:
    """The hook stays after the world has closed, since an exception may close it first."""
    hook = sys.excepthook
    sys.excepthook = _Hook(hook.show if isinstance(hook, _Hook) else hook, rank)
