"""`Background`: a thread for work that the caller will often do first."""

import queue
import threading
import time
from collections.abc import Callable

from meshcore._util.threads import NAME_PREFIX, join_threads

#: The longest delay before work begins while the thread polls. The GIL can delay it as much.
_POLL_INTERVAL = 0.005
_POLLS = 4
#: A poll may fall between a call and its wait, so the caller gets this long to take the work.
_GRACE = 0.0005


class Background:
    """Calls `run` while `is_due`. Its thread starts with the first request.

    Many calls are awaited as soon as they are made, and waking a thread would cost more than they
    do. So their caller does the work, and sets `caller_ran`. The thread then only polls.
    """

    def __init__(self, name: str, is_due: Callable[[], object], run: Callable[[], None]) -> None:
        self.caller_ran = False
        self._is_due, self._run = is_due, run
        self._calls: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=NAME_PREFIX + name, daemon=True)
        self._starting = threading.Lock()
        #: While this is above 0, the thread needs no waking.
        self._polls_left = 0

    def request(self) -> None:
        """Announce work, which the caller may still do itself."""
        if not self._polls_left:
            self.wake()

    def wake(self) -> None:
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        self._calls.put(True)

    def is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def stop(self) -> None:
        """End the thread, after one more `run`."""
        self._calls.put(False)

    def join(self, seconds: float) -> None:
        join_threads([self._thread], seconds)

    def _caller_takes_over(self) -> bool:
        self.caller_ran = False
        time.sleep(_GRACE)
        return self.caller_ran

    def _serve(self) -> None:
        is_running = True
        while is_running:
            try:
                is_running = self._calls.get(timeout=_POLL_INTERVAL if self._polls_left else None)
            except queue.Empty:
                if self._is_due() and self._caller_takes_over():
                    continue
            self._polls_left = _POLLS if self.caller_ran else max(self._polls_left - 1, 0)
            self.caller_ran = False
            if self._is_due() or not is_running:
                self._polls_left = 0
                self._run()
