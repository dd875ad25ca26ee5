"""In a job that can go on without a rank, `abort_after` ends that rank and not the job."""

from collections.abc import Callable

from meshcore._watchdog.report import ReportEntry

#: Set while this process runs an elastic function. It is called on the ranks that go on.
handler: Callable[[ReportEntry], None] | None = None
