"""The limit on open files in the store's host, where each connection takes one."""

import contextlib
import errno
import os
import sys

import psutil

from meshcore.errors import LaunchError

if sys.platform != "win32":  # Windows has no such limit on sockets.
    import resource

#: The backends', meshcore's own, and at most one for the watchdog, which opens one for each host.
CONNECTIONS_PER_RANK = 3
_OTHER_FILES = 64


def file_limit_advice(error: BaseException) -> str | None:
    """What to tell the user, if `error` means that this process has too many open files."""
    # torch's errors have no errno.
    if sys.platform == "win32" or os.strerror(errno.EMFILE) not in str(error):
        return None
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return f"The process may have {limit} files open: raise that with ulimit -n."


def is_listening(port: int, process: psutil.Process | None = None) -> bool:
    """Whether `process`, by default this one, listens on a port."""
    links = (process or psutil.Process()).net_connections("tcp")
    return any(link.status == psutil.CONN_LISTEN and link.laddr.port == port for link in links)


def raise_own_limit(size: int) -> None:
    """Make room for a store that this process is about to start."""
    if sys.platform == "win32":
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _is_tight(soft, size):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def raise_hosts_limit(port: int, size: int, each: int = CONNECTIONS_PER_RANK) -> LaunchError | None:
    """Make room for a store in this process or in an ancestor, such as torchrun's agent.

    Returns an error if even the hard limit is too low.
    """
    if sys.platform != "linux":  # Only Linux has prlimit.
        return None
    with contextlib.suppress(psutil.Error, OSError):  # An ancestor may be another user's.
        process: psutil.Process | None = psutil.Process()
        while process:
            soft, hard = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
            if _is_tight(soft, size) and is_listening(port, process):
                resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (hard, hard))
                is_own = process.pid == os.getpid()
                host = "rank 0" if is_own else f"rank 0's launcher (pid {process.pid})"
                return _shortage(host, hard, size, each)
            process = process.parent()
    return None


def _is_tight(soft: int, size: int) -> bool:
    """The margin is for backends. Gloo has a socket for each peer in each group."""
    return 0 <= soft < 2 * CONNECTIONS_PER_RANK * size + 512


def _shortage(host: str, hard: int, size: int, each: int) -> LaunchError | None:
    needed = each * size + _OTHER_FILES
    if not 0 <= hard < needed:
        return None
    return LaunchError(
        f"{host} hosts the store, and may have {hard} files open. A world of {size} ranks needs at "
        f"least {needed} there, since each rank holds {each} connections.\nRaise the hard limit "
        "(ulimit -Hn) on that host before the launcher starts: with nofile in limits.conf, "
        "LimitNOFILE in its systemd unit, or --ulimit nofile for a container."
    )
