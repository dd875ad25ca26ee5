"""Runs the checks on real processes, and survives a backend that crashes or hangs them."""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import meshcore
from meshcore._plugins import catalog
from meshcore._util.formatting import format_quoted
from meshcore._util.processes import ForkedRanks, LaunchedRanks, plain_environments
from meshcore.testing._checks import CHECKS, OPERATION_TIMEOUT, Check, run_on_rank

PRELOADED = ("torch._dynamo", "meshcore.testing", "psutil")

_MAX_RANKS = 4  # The checks' batches and exact sums are made for up to this many.
_START_UP_TIMEOUT = 60.0
#: Seconds after which a check has hung, on top of its `compute_seconds`.
_HANG = OPERATION_TIMEOUT + 10
#: The same for the destructive checks, which set short timeouts.
_FAULT_HANG = 15.0
_AT_START_UP = "at start-up"


@dataclass
class Result:
    """One check's outcome, over all the rank counts that it ran with."""

    name: str
    #: How many cases were "native", "derived" or "unsupported", or simply "passed".
    cases: Counter[str] = field(default_factory=Counter)
    failure: str | None = None

    @property
    def status(self) -> str:
        """The first that applies of failed, native, derived, passed, unsupported and skipped."""
        kinds = ("native", "derived", "passed", "unsupported")
        return "failed" if self.failure else next((k for k in kinds if self.cases[k]), "skipped")


def check_backend(
    backend: str,
    ranks: int | None = None,
    *,
    device_type: str | None = None,
    only: Collection[str] | None = None,
    plugins: Sequence[str] = (),
    progress: Callable[[str, int, str | None], None] = lambda check, size, failure: None,
) -> list[Result]:
    """Run the contract on 1 to `ranks` processes, by default 4 or as many as there are devices.

    `only` names the checks to run. `plugins` names modules to register, for a backend that is not
    installed. `progress(check, ranks, failure)` is called after each check at each rank count.
    """
    for plugin in plugins:
        meshcore.register_plugin(import_module(plugin))
    subject = catalog.startable_backend(backend)
    device_type = device_type or (catalog.automatic_types(subject) or subject.device_types)[0]
    most = _rank_count(catalog.driver_of(subject, device_type), device_type, ranks)
    names = [check.name for check in CHECKS]
    if unknown := set(only or ()) - set(names):
        raise meshcore.MeshError(
            f"There is no check {format_quoted(unknown)}. Choose from {names}."
        )
    chosen = [check for check in CHECKS if only is None or check.name in only]
    results = {check.name: Result(check.name) for check in chosen}
    for size in range(1, most + 1):
        due = [
            check
            for check in chosen
            if size >= check.min_ranks
            and (check.every_size or size == most)
            and not results[check.name].failure
        ]
        while due:
            ends = (index + 1 for index, check in enumerate(due) if check.destructive)
            batch = due[: next(ends, len(due))]
            main = partial(run_on_rank, subject.name, device_type, plugins, [c.name for c in batch])
            for check, outcome in _run_batch(subject, device_type, main, size, batch):
                due.remove(check)
                result = results[check.name]
                result.cases += outcome.cases
                result.failure = outcome.failure and f"With {size} rank(s), {outcome.failure}"
                progress(check.name, size, result.failure)
                if str(outcome.failure).startswith(_AT_START_UP):
                    return list(results.values())  # All other checks would fail the same way.
    return list(results.values())


def _rank_count(backend: meshcore.Backend, device_type: str, asked: int | None) -> int:
    if asked is not None and not 1 <= asked <= _MAX_RANKS:
        raise meshcore.MeshError(f"The checks run on 1 to {_MAX_RANKS} ranks, got {asked}.")
    if device_type == "cpu" or backend.shares_devices:
        return asked or _MAX_RANKS
    devices = len(backend.device_ids(device_type))
    if asked and asked > devices and backend.device_sharing_variables(0) is None:
        raise meshcore.MeshError(f"{asked} ranks need a {device_type} device each, of {devices}.")
    return asked or min(devices, _MAX_RANKS)


def rank_environments(
    backend: meshcore.Backend, device_type: str, size: int
) -> list[dict[str, str]]:
    environments, backend = plain_environments(size), catalog.driver_of(backend, device_type)
    if backend.device_sharing_variables(0) and size > len(backend.device_ids(device_type)):
        for rank, environment in enumerate(environments):
            environment.update(backend.device_sharing_variables(rank) or {})
    return environments


def _run_batch(
    backend: meshcore.Backend, device_type: str, main: Any, size: int, batch: Sequence[Check]
) -> Iterator[tuple[Check, Result]]:
    """Yield each check with its outcome. The first failure ends the processes, and the batch."""
    with tempfile.TemporaryDirectory(prefix="meshcore-check-") as name:
        folder = Path(name)
        ranks: ForkedRanks | LaunchedRanks
        if command := backend.launcher_command(size):
            ranks = LaunchedRanks(partial(main, folder), command, folder)
        else:
            environments = rank_environments(backend, device_type, size)
            ranks = ForkedRanks(partial(main, folder), environments, folder, PRELOADED)
        try:
            _await_start(ranks, folder, size)
            for check in batch:
                timeout = (_FAULT_HANG if check.destructive else _HANG) + check.compute_seconds
                may_end = check.kills and getattr(backend, "has_watchdog", False)
                outcome = _await_outcome(ranks, folder, check, size, timeout, may_end=may_end)
                yield check, outcome
                if outcome.failure:
                    return
            deadline = time.monotonic() + (0 if batch[-1].destructive else _HANG)
            while None in ranks.exit_codes() and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            ranks.end()


def _await_start(ranks: ForkedRanks | LaunchedRanks, folder: Path, size: int) -> None:
    deadline = time.monotonic() + _START_UP_TIMEOUT
    while len(list(folder.glob("*.notes"))) < size and time.monotonic() < deadline:
        if any(code is not None for code in ranks.exit_codes()):
            return
        time.sleep(0.02)


def _notes(folder: Path, check: Check) -> list[dict[str, Any]]:
    lines = (line for path in folder.glob("*.notes") for line in path.read_text().splitlines(True))
    notes = (json.loads(line) for line in lines if line.endswith("\n"))
    return [note for note in notes if note["check"] == check.name]


def _explain(failures: list[dict[str, Any]]) -> str:
    """The first rank's own failure or, if all failures are secondary, all of them."""
    ordered = sorted(failures, key=lambda note: (note["secondary"], note["rank"] or 0))
    shown = ordered if ordered[0]["secondary"] else ordered[:1]
    places = (_AT_START_UP if n["rank"] is None else f"on rank {n['rank']}" for n in shown)
    return "\n".join(f"{place}: {n['failure']}" for place, n in zip(places, shown, strict=True))


def _await_outcome(
    ranks: ForkedRanks | LaunchedRanks,
    folder: Path,
    check: Check,
    size: int,
    timeout: float,
    *,
    may_end: bool,
) -> Result:
    """With `may_end`, the check also passes if the backend's watchdog ends the ranks."""
    deadline = time.monotonic() + timeout
    while True:
        codes = ranks.exit_codes()
        notes = _notes(folder, check)
        failures = [note for note in notes if "failure" in note]
        only_secondary = all(note["secondary"] for note in failures)
        # The last rank of a check that kills it neither reports nor counts as crashed.
        survivors = size - 1 if check.kills else size
        survivor_codes = codes[:-1] if check.kills else codes
        # A rank that raises exits with 1. One that crashed is the cause of the others' errors.
        crashed = set(survivor_codes) - {None, 0, 1}
        if failures and (may_end or not crashed or not only_secondary):
            if only_secondary and time.monotonic() < deadline:
                deadline = min(deadline, time.monotonic() + 1)  # The cause may yet be reported.
            else:
                return Result(check.name, failure=_explain(failures))
        elif len(notes) >= survivors and not failures:
            return Result(check.name, Counter(min(notes, key=lambda note: note["rank"])["tally"]))
        elif may_end and None not in codes:
            return Result(check.name, Counter(passed=1))
        elif (any(survivor_codes) and not may_end) or None not in codes:
            log = "".join(path.read_text(errors="replace")[-600:] for path in ranks.logs)
            return Result(check.name, failure=f"a process ended, with the codes {codes}.\n{log}")
        elif time.monotonic() > deadline:
            return Result(
                check.name,
                failure=f"it hung for {timeout:g} s. A blocked call must raise TimeoutError at "
                "its timeout, and must raise when close() is called from another thread. "
                "On a stream, abort() must end it.",
            )
        time.sleep(0.02)
