"""Runs a test's function on real processes."""

import contextlib
import os
import pickle
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from meshcore._util.processes import ForkedRanks, plain_environments
from meshcore.testing._runner import PRELOADED

#: Every rank's timeout, unless its test gives one. A rank that waits it out counts as hung.
TIMEOUT = 600


@dataclass
class Outcome:
    value: Any = None
    error: BaseException | None = None
    #: Seconds that the function took, and then the process's exit.
    took: float = 0.0
    took_to_exit: float = 0.0
    log: str = ""
    code: int | None = None


def _main(packed, folder):
    index = int(os.environ["TEST_PROCESS"])
    if host := os.environ.get("TEST_HOST"):
        from support.hosts import enter

        enter(int(host))
    function, outcome, began = pickle.loads(packed), Outcome(), time.monotonic()
    on_threads = []
    threading.excepthook = lambda raised: on_threads.append(raised.exc_value)
    try:
        outcome.value = function(index)
        if on_threads:
            raise on_threads[0]
    except BaseException as error:
        outcome.error = error
        raise
    finally:
        outcome.took, outcome.took_to_exit = time.monotonic() - began, -time.monotonic()
        (folder / f"{index}.outcome").write_bytes(cloudpickle.dumps(outcome))


def outcomes(
    size, function, *, env=lambda index: {}, started=None, unawaited=(), deadline=90, any_code=False
):
    """Run `function(index)` in processes whose environments say rank `index` of `size`.

    `env(index)` changes a process's environment, where None unsets. `started` is how many there
    are, if not `size`. Those in `unawaited` are killed once the others have ended. With
    `any_code`, a process may end otherwise than by returning or raising.
    """
    count = started or size
    base = plain_environments(size)[0]
    environments = [
        {
            **base,
            "RANK": i,
            "LOCAL_RANK": i,
            "MESHCORE_TIMEOUT": TIMEOUT,
            "TEST_PROCESS": i,
            **env(i),
        }
        for i in range(count)
    ]
    environments = [{k: str(v) for k, v in e.items() if v is not None} for e in environments]
    with tempfile.TemporaryDirectory() as name:
        folder, ended = Path(name), {}
        main = partial(_main, cloudpickle.dumps(function), folder)
        ranks = ForkedRanks(main, environments, folder, ["support.preload", *PRELOADED])
        try:
            limit = time.monotonic() + deadline
            while set(range(count)) - set(unawaited) - set(ended) and time.monotonic() < limit:
                time.sleep(0.01)
                for index, code in enumerate(ranks.exit_codes()):
                    if code is not None:
                        ended.setdefault(index, time.monotonic())
        finally:
            ranks.end()
        found = []
        for index in range(count):
            path = folder / f"{index}.outcome"
            outcome = pickle.loads(path.read_bytes()) if path.exists() else Outcome()
            outcome.took_to_exit += ended.get(index, 0)
            outcome.log = ranks.logs[index].read_text(errors="replace")
            print(f"--- process {index}\n{outcome.log[-1500:]}" * bool(outcome.log), end="")
            found.append(outcome)
            if index not in unawaited:
                assert index in ended, f"process {index} hung"
                outcome.code = code = ranks.exit_codes()[index]
                usual = code == (1 if outcome.error else 0)
                assert usual or any_code, f"process {index} ended with {code}"
        return found


def run(size, function, **how):
    """The values that the ranks return. Any rank's exception fails the test."""
    found = outcomes(size, function, **how)
    errors = [outcome.error for outcome in found if outcome.error]
    if errors:
        raise min(errors, key=lambda error: hasattr(error, "ranks"))
    return [outcome.value for outcome in found]


def on_ranks(size, **how):
    """Make a test of a function that each of `size` ranks runs, with its rank as the argument."""

    def decorate(function):
        def test():
            run(size, function, **how)

        test.__name__ = function.__name__
        return test

    return decorate


def await_exit(pid):
    """Wait until another rank's process has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(pid).wait(60)
