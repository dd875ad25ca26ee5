"""What /proc shows about a process that is not the monitor's child."""

import contextlib
import os
import signal
from dataclasses import dataclass
from pathlib import Path

from meshcore._diagnosis.verdict import Cause, Departure

_PF_EXITING = 4
_REQUESTS_TO_END = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(frozen=True)
class State:
    is_stopped: bool
    is_exiting: bool
    #: The exit status, in the format of `os.wait`.
    status: int


def state_of(pid: int) -> State | None:
    """None once the parent has reaped the process, after which its exit status is lost."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    if len(fields) < 50 or fields[0] == b"X":
        return None
    state, flags, exit_status = fields[0], int(fields[6]), int(fields[49])
    return State(state in b"Tt", bool(flags & _PF_EXITING), exit_status)


def departure_by(status: int | None, *, out_of_memory: bool) -> Departure:
    if status is None:
        return Departure(Cause.DIED, out_of_memory=out_of_memory)
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return Departure(Cause.EXIT_CODE, str(code)) if code else Departure(Cause.CLOSED)
    name = f"signal {-code}"
    with contextlib.suppress(ValueError):
        name = signal.Signals(-code).name
    if -code in _REQUESTS_TO_END:
        return Departure(Cause.TERMINATED, name)
    return Departure(Cause.DIED, name, out_of_memory and -code == signal.SIGKILL)
