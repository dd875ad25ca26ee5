"""Ending groups without hanging, whatever state the backends and the peers are in."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from meshcore._comm.aborting import abort_together
from meshcore._comm.group import Group
from meshcore._torch.native_group import await_pending_works
from meshcore._torch.torch_mesh import clear_dtensor_caches
from meshcore._util.deadline import Deadline
from meshcore._util.formatting import format_error
from meshcore._util.threads import ThreadPool, wait_for_future
from meshcore._util.timeouts import TIMEOUTS
from meshcore._world.torch_bridge import TorchBridge
from meshcore.backend import NativeBackend
from meshcore.errors import MeshcoreError

_log = logging.getLogger("meshcore")


class Teardown:
    """Ends a world's groups, and its entries in torch's tables. Leaving `with` frees them."""

    def __init__(self, groups: list[Group], bridge: TorchBridge | None, *, at_exit: bool) -> None:
        self._all = groups
        self._close_timeout = TIMEOUTS.close_at_exit if at_exit else TIMEOUTS.backend_close
        on_device = [group for group in groups if group.is_native and group.on_stream]
        # Closing NCCL waits for every CUDA graph that uses it, and at exit none will be freed.
        self._must_stay_open = at_exit and not all(map(_closes_at_exit, groups))
        self._groups, self._bridge = ([], None) if self._must_stay_open else (groups, bridge)
        # NCCL's shutdown waits for the host's other ranks, which may have much work left. Once the
        # device is idle, an abort loses nothing, and waits for nobody.
        can_end = at_exit and not self._must_stay_open
        self._groups_to_abort = list(filter(_can_abort, on_device)) if can_end else []

    def shut_down(self, deadline: Deadline) -> bool:
        """Let the calls in flight finish, and stop. Returns whether that succeeded in time."""
        if not runs_in_time(self._shut_down, deadline):
            return False
        # Gloo's shutdown returns at once. It finishes the calls in flight when it is freed.
        self._close_timeout = max(self._close_timeout, deadline.seconds)
        if self._groups_to_abort:
            made_by_torch = self._bridge.end(abort=True) if self._bridge else []
            abort_groups([*self._groups_to_abort, *made_by_torch])
        return True

    def abort(self, error: MeshcoreError | None) -> None:
        """The groups raise `error` from now on."""
        others = self._bridge.end(abort=True) if self._bridge else []
        abort_groups([*self._groups, *others])
        for group in self._groups:
            group.error = error

    def wake_peers(self) -> None:
        abort_groups(self._groups)

    def __enter__(self) -> "Teardown":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self._bridge:
                clear_dtensor_caches()  # The caller's thread has a cache of its own.
        finally:
            if self._must_stay_open:
                _await_backends(self._all)
            _close(self._groups, self._close_timeout)

    def _shut_down(self) -> None:
        for group in self._all:
            group.connection.bind_own_thread()
            group.connection.drain()
        for device in {group.connection.spec.device for group in self._groups_to_abort}:
            torch.accelerator.synchronize(device)  # This covers torch's own calls and groups.
        if self._bridge and not self._groups_to_abort:
            self._bridge.end(abort=False)
        for group in self._groups:  # All ranks have them in this order.
            if group not in self._groups_to_abort:
                group.shutdown()


def discard(groups: Sequence[Group]) -> None:
    if groups:
        abort_groups([group for group in groups if not group.stopped])
        _close(groups, TIMEOUTS.backend_close)


def abort_groups(groups: Sequence[Any]) -> None:
    """Each is a `Group`, or a torch `ProcessGroup`."""
    abort_together([group.abort for group in groups])


def _closes_at_exit(group: Group) -> bool:
    backends = group.connection.backends()
    return all(b.closes_at_exit() for b in backends if isinstance(b, NativeBackend))


def _can_abort(group: Group) -> bool:
    is_real = group.connection.spec.device.index is not None and torch.accelerator.is_available()
    return is_real and isinstance(group.backend, NativeBackend) and group.backend.can_abort


def runs_in_time(shut_down: Callable[[], None], deadline: Deadline) -> bool:
    with contextlib.closing(ThreadPool("close")) as threads:
        closing = threads.submit(shut_down)
        while deadline.remaining and not deadline.wait_for(closing):
            deadline.log_waiting(lambda: "for the groups to finish their operations and close")
    cause = closing.exception() if closing.done() else TimeoutError()
    if cause:
        _log.warning("Aborting the groups: closing them failed (%s).", format_error(cause))
    return cause is None


def _await_backends(groups: Sequence[Group]) -> None:
    """NCCL's watchdog aborts the process if it still polls a call while the libraries unload."""
    with contextlib.closing(ThreadPool("close")) as threads:
        deadline = Deadline(TIMEOUTS.backend_poll)
        for group in groups:
            if group.is_native and group.on_stream:
                waiting = threads.submit(partial(await_pending_works, group.process_group()))
                wait_for_future(waiting, deadline.remaining)


def _close(groups: Sequence[Group], seconds: float) -> None:
    """This runs on a thread, since a backend's destructor waits for calls that torch left open."""
    with contextlib.closing(ThreadPool("close")) as threads:
        deadline, has_warned = Deadline(seconds), False
        for group in groups:
            closing = threads.submit(group.close)
            if wait_for_future(closing, deadline.remaining):
                closing.result()
            elif not has_warned:
                has_warned = True
                _log.warning("The group of %s still has unfinished calls.", group.label)
