"""The limit on open files of the store's host, where each connection takes one."""

import contextlib
import errno
import os
import resource
from collections.abc import Callable
from typing import Any

import psutil

from meshcore._control.codec import decode, encode
from meshcore._control.store import StoreClient, peek
from meshcore._util.deadline import Deadline
from meshcore.errors import CommError, LaunchError

#: The backends', meshcore's own, and the watchdog's.
CONNECTIONS_PER_RANK = 3
_OTHER_FILES = 64
# The store stays up this long after the last rank that came to hear of a refusal.
_GRACE_FOR_READERS = 3.0


def descriptor_cure(error: BaseException) -> str | None:
    if os.strerror(errno.EMFILE) not in str(error):  # torch's errors have no errno.
        return None
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return f"The process may have {limit} files open: raise that with ulimit -n."


def is_listening(port: int, process: psutil.Process | None = None) -> bool:
    """Whether it is this process, or the given one, that listens on a port."""
    links = (process or psutil.Process()).net_connections("tcp")
    return any(link.status == psutil.CONN_LISTEN and link.laddr.port == port for link in links)


def raise_own_limit(size: int) -> None:
    """Make room for a store that this process is about to start."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _is_tight(soft, size):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def raise_hosts_limit(port: int, size: int, each: int = CONNECTIONS_PER_RANK) -> LaunchError | None:
    """Make room for a store in this process or an ancestor, such as torchrun's agent.

    Returns the error, if there cannot be enough.
    """
    # Another user's process is closed to us, and only Linux has prlimit.
    with contextlib.suppress(psutil.Error, OSError, AttributeError):
        process: psutil.Process | None = psutil.Process()
        while process:
            soft, hard = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
            if _is_tight(soft, size) and is_listening(port, process):
                resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (hard, hard))
                own = process.pid == os.getpid()
                host = "rank 0" if own else f"rank 0's launcher (pid {process.pid})"
                return _shortage(host, hard, size, each)
            process = process.parent()
    return None


def announce_refusal(
    client: StoreClient, error: LaunchError, size: int, wake: Callable[[Any], object]
) -> None:
    """The store may end with rank 0, which therefore stays while others come to read this."""
    key, readers, grace = _key(size), 0, Deadline(_GRACE_FOR_READERS)
    with contextlib.suppress(CommError):
        client.call(lambda store: store.set(key, encode(str(error))) or wake(store))
        while readers < size - 1 and grace.remaining:
            grace.back_off()
            if (count := client.call(lambda store: store.add(f"{key}/readers", 0))) > readers:
                readers, grace = count, Deadline(_GRACE_FOR_READERS)


def heed_refusal(store: Any, size: int) -> None:
    if found := peek(store, _key(size)):
        with contextlib.suppress(RuntimeError, OSError):
            store.add(f"{_key(size)}/readers", 1)
        raise LaunchError(decode(found, str))


def _key(size: int) -> str:
    """Of no generation: it holds for as long as the server runs, but not for a smaller world."""
    return f"refusal/{size}"


def _is_tight(soft: int, size: int) -> bool:
    """With a margin for backends, of which Gloo has a socket for each peer in each group."""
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
