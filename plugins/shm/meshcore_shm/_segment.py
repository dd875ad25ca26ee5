"""A group's shared memory. It is an unnamed file in /dev/shm, so it can never be left behind.

The first member makes it, and the others open it through that member's /proc entry.
"""

import errno
import fcntl
import functools
import json
import mmap
import os
import shutil
import struct
import threading
import weakref

from meshcore import GroupSpec

_FOLDER = "/dev/shm"
#: The first bytes hold one flag for each member, which is set when it closes the group.
_FLAG_BYTES = 4096
_FLOCK = struct.Struct("hhqqi4x")
_CURES: dict[int | None, str] = {
    errno.EMFILE: "Raise the limit on open files, with ulimit -n",
    errno.ENFILE: "Raise the system's limit on open files, fs.file-max",
    errno.ENOMEM: "Free some memory, or raise the limit on it",
    errno.EFBIG: "Raise the limit on a file's size, with ulimit -f",
}


class NotSharedError(Exception):
    def __init__(self, reason: str, *, found_here: bool = True) -> None:
        super().__init__(reason)
        #: False if another member found the problem.
        self.found_here = found_here


class _Mapping:
    """Shared by members that are threads of one process.

    Closing any descriptor of a file drops all of the process's locks on that file.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @functools.cached_property
    def memory(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)


_mappings: weakref.WeakValueDictionary[str, _Mapping] = weakref.WeakValueDictionary()
_opening = threading.Lock()


class Segment:
    """Each member locks one byte of the file. The kernel releases the lock when the process ends.

    A forked child, such as a data loader's worker, does not inherit such a lock.
    """

    def __init__(self, mapping: _Mapping, rank: int) -> None:
        self._mapping = mapping
        self._rank = rank
        self._map = mapping.memory
        self.memory = memoryview(self._map)[_FLAG_BYTES:]
        fcntl.lockf(mapping.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)

    def leave(self) -> None:
        self._map[self._rank] = 1

    def has_left(self, member: int) -> bool:
        return bool(self._map[member])

    def has_died(self, member: int) -> bool:
        # This kind of query also sees the locks of members that are threads of this process.
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, member, 1, 0)
        kind, *_ = _FLOCK.unpack(fcntl.fcntl(self._mapping.descriptor, fcntl.F_OFD_GETLK, query))
        return kind == fcntl.F_UNLCK and not self.has_left(member)


def share(spec: GroupSpec, nbytes: int) -> Segment:
    """Collective over the members."""
    if spec.rank == 0:
        return _offer(spec, _FLAG_BYTES + nbytes)
    spec.store.wait(["segment"], spec.timeout)
    offer = json.loads(spec.store.get("segment"))
    if "reason" in offer:
        raise NotSharedError(offer["reason"], found_here=False)
    try:
        if offer["bytes"] != _FLAG_BYTES + nbytes:
            raise NotSharedError("the members have different versions of torch-meshcore-shm")
        # In another container the same path can lead to some other process's file.
        if _identity(os.stat(offer["path"])) != offer["identity"]:
            raise FileNotFoundError
        with _opening:
            mapping = _mappings.get(offer["identity"])
            if mapping is None:
                mapping = _Mapping(os.open(offer["path"], os.O_RDWR))
            _mappings[offer["identity"]] = mapping
            return Segment(mapping, spec.rank)
    except OSError as error:
        cure = _CURES.get(error.errno, "Run them as one user, in one container")
        raise NotSharedError(
            f"rank {spec.ranks[spec.rank]} cannot open the memory of rank {spec.ranks[0]} "
            f"({type(error).__name__}). {cure}"
        ) from None


def _offer(spec: GroupSpec, nbytes: int) -> Segment:
    try:
        mapping = _Mapping(os.open(_FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600))
        # Allocate every page now, so that a full /dev/shm is an error here and not a SIGBUS later.
        os.posix_fallocate(mapping.descriptor, 0, nbytes)
        segment = Segment(mapping, 0)
    except OSError as error:
        reason = _explain(error, nbytes)
        _publish(spec, {"reason": reason})
        raise NotSharedError(reason) from None
    identity = _identity(os.fstat(mapping.descriptor))
    _mappings[identity] = mapping
    path = f"/proc/{os.getpid()}/fd/{mapping.descriptor}"
    _publish(spec, {"path": path, "identity": identity, "bytes": nbytes})
    return segment


def _publish(spec: GroupSpec, offer: dict[str, object]) -> None:
    if spec.size > 1:
        spec.store.set("segment", json.dumps(offer))


def _identity(status: os.stat_result) -> str:
    return f"{status.st_dev}:{status.st_ino}"


def _explain(error: OSError, nbytes: int) -> str:
    if error.errno == errno.ENOSPC:
        return (
            f"it needs {nbytes / 2**20:.1f} MiB in {_FOLDER}, which has "
            f"{shutil.disk_usage(_FOLDER).free / 2**20:.1f} MiB free ({error.strerror}). "
            "Make that larger, as with docker run --shm-size"
        )
    cure = _CURES.get(error.errno, f"Mount a tmpfs on {_FOLDER} that this user can write to")
    return f"it cannot make a file in {_FOLDER} ({error.strerror}). {cure}"
