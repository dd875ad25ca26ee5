"""`Group`: one connected group, from its creation until it is closed."""

import weakref
from collections.abc import Hashable
from datetime import timedelta
from typing import Any

from meshcore._comm.builtin_backends import UnusedBackend
from meshcore._comm.calls import Calls
from meshcore._comm.communicator import Communicator
from meshcore._comm.connections.base import Connection
from meshcore._comm.fast_path import FastPath
from meshcore._comm.state import GroupState
from meshcore._diagnosis.diagnoser import Diagnoser
from meshcore.errors import ClosedError


class Group(GroupState):
    """`shutdown` and `abort` stop communication, as in torch. `close` then frees the resources."""

    def __init__(
        self,
        connection: Connection,
        group_id: str,
        label: str,
        diagnoser: Diagnoser | None = None,
        *,
        key: Hashable = None,
        checked: bool = False,
    ) -> None:
        super().__init__(connection, group_id, label, diagnoser, checked=checked)
        #: The key under which equal groups are shared. None for a group that the user made.
        self.key = key
        self.stopped = False
        #: Whether this is the group of a "fake" dimension, which connects nothing.
        self.unused = isinstance(self.backend, UnusedBackend)
        #: The live meshes whose `set_timeout` has changed this group's timeout.
        self.retimed_by: weakref.WeakSet[object] = weakref.WeakSet()
        self.fast_path = FastPath(self)
        self.calls = Calls(self, self.fast_path)
        self.communicator = Communicator(self.calls)
        self._process_group: Any = None

    def process_group(self) -> Any:
        """This group as a torch `ProcessGroup`."""
        if self._process_group is None:
            self._process_group = self.connection.process_group(self)
        return self._process_group

    def set_timeout(self, timeout: timedelta) -> None:
        self._require_open()
        self.connection.set_timeout(timeout)

    def shutdown(self) -> None:
        """Finish the pending calls and stop. A group that has failed is aborted instead."""
        if self.stopped:
            return
        if self.error is not None:
            self.abort()
        else:
            self.mark_stopped()
            self.connection.bind_own_thread()
            self.connection.shutdown()

    def abort(self) -> None:
        self.mark_stopped()
        self.wake_peers()

    def mark_stopped(self) -> None:
        """Make further calls raise. Nothing more is needed if torch has shut the group down."""
        self.stopped = True
        self.fast_path.clear()
        self.error = self.error or ClosedError(
            f"The communicator of {self.label} is closed. Make a new mesh, and take the "
            "communicator from that."
        )

    def close(self) -> None:
        """Free the group's threads and sockets, and its entries in torch's tables."""
        if not self.stopped:
            self.abort()
        while self.on_close:
            self.on_close.pop()()
        self.connection.bind_own_thread()
        self.unawaited.clear()
        self._process_group = None
        self.connection.close()
