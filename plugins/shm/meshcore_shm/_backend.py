"""`ShmBackend`. It finds out whether it can serve a group by trying to share the memory."""

import importlib
import logging
import os
import sys
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from meshcore import Backend, GroupSpec, Transport

if TYPE_CHECKING:
    from meshcore_shm._segment import Segment

_log = logging.getLogger("meshcore")


class ShmBackend(Backend):
    name = "shm"
    device_types = ("cpu",)
    priority = 20
    variables = ("MESHCORE_SHM",)

    def __init__(self) -> None:
        #: Memory is reserved by `unsuitable_reason`, so no other group takes it before `connect`.
        self._reserved: WeakKeyDictionary[GroupSpec, Segment] = WeakKeyDictionary()

    def unavailable_reason(self) -> str | None:
        if sys.platform != "linux":
            return f"it needs Linux's futexes and /dev/shm, and this is {sys.platform}. Use 'gloo'"
        if os.environ.get("MESHCORE_SHM", "").strip().lower() in ("0", "false", "no", "off"):
            return "MESHCORE_SHM switches it off. Unset that variable"
        try:
            importlib.import_module("meshcore_shm._native")
        except ImportError as error:
            return (
                f"its C extension was not built ({error}). Install a C compiler and Python's "
                "headers, then install torch-meshcore-shm again"
            )
        return None

    def unsuitable_reason(self, spec: GroupSpec) -> str | None:
        from meshcore_shm import _segment
        from meshcore_shm._native import MOST_MEMBERS, bytes_needed

        if not spec.one_host:
            return "its members are not all on one host"
        if spec.size > MOST_MEMBERS:
            return f"it serves up to {MOST_MEMBERS} members"
        try:
            self._reserved[spec] = _segment.share(spec, bytes_needed(spec.size))
        except _segment.NotSharedError as error:
            if error.found_here:
                _log.warning("'shm' is not used for %s: %s.", spec.description, error)
            return str(error)
        return None

    def connect(self, spec: GroupSpec) -> Transport:
        from meshcore_shm._transport import ShmTransport

        return ShmTransport(spec, self._reserved.pop(spec))
