"""Jobs under the watchdog, on real processes, with their report and their output."""

import contextlib
import json
import os
import pickle
import tempfile
import time
from functools import partial
from pathlib import Path

import cloudpickle

from meshcore._util.processes import ForkedRanks, plain_environments
from meshcore.testing._runner import PRELOADED

PLAIN_JOB = Path(__file__).with_name("plain_job.py")
WARN_AFTER = 2
#: The kind that the report must give each of `plain_job`'s faults.
KINDS = {
    "stall": "absent",
    "kill": "died",
    "crash": "ended",
    "freeze": "unresponsive",
    "lock": "unresponsive",
    "skip backward": "mismatch",
}


def read_report(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def eventually(condition, seconds=60, context=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"it did not happen\n{context()}"
        time.sleep(0.05)
    return found


class Job:
    def __init__(self, ranks, report, port):
        self.ranks, self.report, self.address = ranks, report, f"127.0.0.1:{port}"

    def log(self):
        return "".join(log.read_text(errors="replace") for log in self.ranks.logs)

    def entries(self):
        return read_report(self.report)

    def faults(self):
        return [(entry["kind"], entry["ranks"]) for entry in self.entries()]

    def until(self, condition):
        return eventually(condition, context=self.log)

    def verdict(self, then=1.5):
        """The only one, after time for a second to come."""
        self.until(self.entries)
        time.sleep(then)
        assert len(self.entries()) == 1, self.log()
        assert self.log().count("meshcore: ") == 1, self.log()
        return self.entries()[0]

    def exit_codes(self):
        self.until(lambda: None not in self.ranks.exit_codes())
        return self.ranks.exit_codes()

    def signal(self, number, ranks=None):
        for rank, process in enumerate(self.ranks.processes):
            if ranks is None or rank in ranks:
                os.kill(process.pid, number)


def _call(packed):
    pickle.loads(packed)(int(os.environ["RANK"]))


@contextlib.contextmanager
def watched(size, main, env=lambda rank: {}, **settings):
    """Start `main(rank)`. Settings such as `abort_after` go into the environment."""
    with tempfile.TemporaryDirectory() as name:
        report = Path(name, "report.jsonl")
        settings = {"warn_after": WARN_AFTER, "report": report, **settings}
        variables = {f"MESHCORE_{key.upper()}": str(value) for key, value in settings.items()}
        environments = [
            {**e, **variables, **env(r)} for r, e in enumerate(plain_environments(size))
        ]
        start = partial(_call, cloudpickle.dumps(main))
        ranks = ForkedRanks(start, environments, Path(name), ["support.preload", *PRELOADED])
        try:
            yield Job(ranks, report, environments[0]["MASTER_PORT"])
        finally:
            ranks.end()


def plain_job(job, fault, size=4, env=lambda rank: {}, settings=None, **flags):
    """`plain_job.py` under `meshcore run`."""
    from meshcore.cli import main

    words = ["run", str(PLAIN_JOB), job, fault, *(f"--{k}={v}" for k, v in flags.items())]
    return watched(size, lambda rank: main(words), env, **settings or {})
