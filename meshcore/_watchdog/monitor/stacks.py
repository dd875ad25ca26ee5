"""Reading a process's stacks from outside, with py-spy. Only a native read pauses the process."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import takewhile

from meshcore._diagnosis import stack
from meshcore._diagnosis.stack import Place
from meshcore._watchdog.messages import Thread, threads_of
from meshcore._watchdog.timeouts import TIMEOUTS

# A read can fail because a running process changes its stack meanwhile.
_ATTEMPTS = 3


class UnreadableError(Exception):
    pass


@dataclass(frozen=True)
class Stacks:
    #: By thread.
    places: dict[int, list[Place]]
    holds_gil: int | None
    names: dict[int, str]

    def threads(self, main: int) -> tuple[Thread, ...]:
        return threads_of(self.places, self.names, main)


def read_stacks(pid: int, seconds: float = TIMEOUTS.py_spy, *, native: bool = False) -> Stacks:
    deadline = time.monotonic() + seconds
    folders = [os.path.dirname(sys.executable), os.environ.get("PATH", "")]
    program = shutil.which("py-spy", path=os.pathsep.join(folders))
    if program is None:
        raise UnreadableError("py-spy is not installed")
    mode = "--native" if native else "--nonblocking"
    command = [program, "dump", "--json", mode, "--pid", str(pid)]
    for _ in range(_ATTEMPTS):
        try:
            left = deadline - time.monotonic()
            result = subprocess.run(command, capture_output=True, timeout=left, check=False)
        except (OSError, subprocess.TimeoutExpired):
            raise UnreadableError("py-spy did not finish") from None
        if result.returncode == 0:
            return _parse(result.stdout)
    reason = result.stderr.decode(errors="replace").strip().partition("\n")[0]
    raise UnreadableError(f"py-spy says: {reason[:100]}")


def find_busy_worker(pid: int, script_folder: str) -> tuple[str, list[Place]] | None:
    """The line and stack of a `DataLoader` worker in the user's code. Idle ones are in torch's."""
    import psutil

    deadline = time.monotonic() + TIMEOUTS.py_spy
    with contextlib.suppress(psutil.Error):
        # Try the newest first, because a loader starts new workers for each epoch.
        for child in reversed(psutil.Process(pid).children(recursive=True)):
            if (left := deadline - time.monotonic()) <= 0:
                break
            with contextlib.suppress(UnreadableError):
                for places in read_stacks(child.pid, left).places.values():
                    # A forked worker also has its parent's frames, further out.
                    own = list(takewhile(lambda place: place[2] != "_worker_loop", places))
                    if len(own) < len(places) and (where := stack.locate(own, script_folder)):
                        return f"{where} (pid {child.pid})", own
    return None


def _parse(output: bytes) -> Stacks:
    threads = json.loads(output)
    places = {
        thread["thread_id"]: [(f["filename"], f["line"], f["name"]) for f in thread["frames"]]
        for thread in threads
    }
    names = {thread["thread_id"]: thread["thread_name"] or "" for thread in threads}
    return Stacks(places, next((t["thread_id"] for t in threads if t["owns_gil"]), None), names)
