"""`Callbacks`: runs the user's `on_fault`, so that one that raises or hangs harms nothing."""

import threading
from collections.abc import Callable

from meshcore._diagnosis import stack
from meshcore._util.formatting import printable
from meshcore._util.threads import join_threads
from meshcore._watchdog import report
from meshcore._watchdog.report import ReportEntry
from meshcore._watchdog.timeouts import TIMEOUTS

OnFault = Callable[[ReportEntry], object]


class Callbacks:
    """Each call has a thread of its own, and starts once the call before it has ended or hangs."""

    def __init__(self) -> None:
        self.on_fault: OnFault | None = None
        self._threads: list[threading.Thread] = []

    @property
    def running(self) -> list[threading.Thread]:
        return [thread for thread in self._threads if thread.is_alive()]

    def call(self, entry: ReportEntry) -> None:
        if (on_fault := self.on_fault) is not None:
            earlier = self.running
            arguments = on_fault, entry, earlier[-1:]
            thread = threading.Thread(target=_run, args=arguments, name="on_fault", daemon=True)
            thread.start()
            self._threads = [*earlier, thread]

    def wait(self, seconds: float) -> None:
        join_threads(self.running, seconds)


def _run(on_fault: OnFault, entry: ReportEntry, earlier: list[threading.Thread]) -> None:
    join_threads(earlier, TIMEOUTS.earlier_callback)
    try:
        on_fault(entry)
    except BaseException as error:
        raised = stack.describe_exception(error, stack.script_folder())
        report.print_message(printable(f"on_fault has failed, which changes nothing: {raised}."))
