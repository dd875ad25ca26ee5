"""A forked child, such as a data loader's worker, shares its parent's sockets and memory."""

import ctypes
import os
import weakref
from typing import Protocol

from meshcore.errors import ClosedError


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, which must then neither use nor close what it has inherited."""


_owners: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def register_for_fork(owner: ForkAware) -> None:
    _owners.add(owner)


def inherited_error(what: str) -> ClosedError:
    return ClosedError(
        f"{what} belongs to process {os.getppid()}, of which this one is a fork, as a DataLoader's "
        "worker is. Communicate in that process, and pass the result to the worker."
    )


def _after_fork_in_child() -> None:
    for owner in list(_owners):
        # It must never be freed, even at exit: Gloo's destructor would break the parent's
        # connections.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
        owner.after_fork()
    _owners.clear()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_after_fork_in_child)
