"""Ends the job if a blocking MPI call outlasts its timeout, since nothing can interrupt it."""

import logging
import threading
import time
from typing import Protocol

from mpi4py import MPI


class Watched(Protocol):
    current_call: object
    timeout: float


class Monitor:
    """Checks the deadlines on a thread, which runs while any communicator is open."""

    def __init__(self) -> None:
        self._gates: set[Watched] = set()
        self._changing = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, gate: Watched) -> None:
        with self._changing:
            self._gates.add(gate)
            if self._thread is None:
                self._stopping.clear()
                self._thread = threading.Thread(target=self._run, name="mpi-deadlines", daemon=True)
                self._thread.start()

    def remove(self, gate: Watched) -> None:
        with self._changing:
            self._gates.discard(gate)
            if self._thread is not None and not self._gates:
                self._stopping.set()
                self._thread.join()
                self._thread = None

    def _run(self) -> None:
        """A call's timeout starts when this thread first sees it, so the call reads no clock."""
        seen: dict[Watched, tuple[object, float]] = {}
        while not self._stopping.wait(0.5):
            before, seen, now = seen, {}, time.monotonic()
            for gate in list(self._gates):
                call = gate.current_call
                if call is not None:
                    same = gate in before and before[gate][0] is call
                    seen[gate] = before[gate] if same else (call, now + gate.timeout)
            if any(due < now for _, due in seen.values()):
                logging.getLogger("meshcore").error(
                    "MPI rank %d: a collective that all members had entered outlasted its timeout, "
                    "so a member froze in it or the network failed. MPI cannot cancel the call, "
                    "so the job is aborted.",
                    MPI.COMM_WORLD.rank,
                )
                MPI.COMM_WORLD.Abort(1)


monitor = Monitor()
