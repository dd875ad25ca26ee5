"""A forked child, such as a data loader's worker, shares its parent's sockets and memory."""

import ctypes
import os
import weakref
from typing import Protocol

from meshcore.errors import ClosedError


class Disownable(Protocol):
    def disown(self) -> None:
        """Runs in the child. From then on it must neither use nor close what it inherited."""


_owners: weakref.WeakSet[Disownable] = weakref.WeakSet()


def disown_in_children(owner: Disownable) -> None:
    _owners.add(owner)


def inherited_error(what: str) -> ClosedError:
    return ClosedError(
        f"{what} belongs to process {os.getppid()}, of which this one is a fork, as a DataLoader's "
        "worker is. Communicate in that process, and pass the result to the worker."
    )


def _disown_all() -> None:
    for owner in list(_owners):
        # Never freed, even at exit: Gloo's destructor would deafen the parent's sockets.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
        owner.disown()
    _owners.clear()


os.register_at_fork(after_in_child=_disown_all)
