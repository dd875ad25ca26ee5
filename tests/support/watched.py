"""Runs jobs under the watchdog on real processes, and reads their report and output."""

import contextlib
import itertools
import json
import os
import pickle
import runpy
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cloudpickle
import psutil
import torch
import torch.distributed as dist

import meshcore
from meshcore._store.liveness import Liveness
from meshcore._util.processes import ForkedRanks, plain_environments
from meshcore._watchdog import evidence_file
from meshcore._watchdog.bus import Bus, Survey
from meshcore.testing._runner import PRELOADED
from meshcore_autoload import autoload
from support.hosts import dealt, enter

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


def begin(backend="gloo", **how):
    meshcore.watch()
    dist.init_process_group(backend, **how)
    dist.barrier()


def summed(count=1, group=None):
    t = torch.ones(count)
    dist.all_reduce(t, group=group)
    return t[0].item()


class StuckSamples:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        set_flag(f"sample {index}")
        if index == 1:
            time.sleep(600)
        return index


def read_report(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def eventually(condition, seconds=60, context=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"the condition never became true\n{context()}"
        time.sleep(0.05)
    return found


def _job_folder():
    return Path(os.environ["MESHCORE_REPORT"]).parent


def set_flag(name):
    """For a rank. Flags are files, so waiting for one is not a wait that the watchdog sees."""
    (_job_folder() / name).touch()


def wait_for_flag(name):
    eventually((_job_folder() / name).exists)


def wait_for_report(lines=1):
    """For a rank: stay busy until the report has this many lines."""
    report = Path(os.environ["MESHCORE_REPORT"])
    eventually(lambda: report.exists() and report.read_text().count("\n") >= lines)


def monitors_answer(port, size, seconds):
    """Whether the monitors of ranks 0 to `size` - 1 answer a query like `meshcore status`'s."""
    with contextlib.closing(Bus("127.0.0.1", port)) as bus:
        bus.subscribe()
        number = bus.post(Survey("a test", arrivals=1))
        statuses, _ = bus.collect(number, size, {}, seconds)
    return all(status.silence != Liveness.NO_ANSWER for status in statuses.values())


def wait_for_monitors():
    """For all ranks: wait until every host's monitor has started and reached the store."""
    if dist.get_rank() == 0:
        port, size = int(os.environ["MASTER_PORT"]), dist.get_world_size()
        timeouts = (0.2 * attempt for attempt in itertools.count(1))
        eventually(lambda: monitors_answer(port, size, next(timeouts)))
        set_flag("monitors answer")
    wait_for_flag("monitors answer")


def monitors_with(variable, value):
    """The process that forks a monitor has its command line too, but leads the session."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            is_monitor = any("_watchdog.monitor.main" in word for word in process.cmdline())
            is_monitor = is_monitor and os.getsid(process.pid) != process.pid
            if is_monitor and process.environ().get(variable) == str(value):
                found.append(process)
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

    def evidence(self):
        files = evidence_file.parts_of(self.entries()[-1]["evidence"])
        return evidence_file.merge(map(evidence_file.read, files))

    def until(self, condition):
        return eventually(condition, context=self.log)

    def verdict(self, then=1.5):
        """The job's only verdict. A second one gets `then` seconds to come, while it still can."""
        self.until(self.entries)
        self.until(lambda: "meshcore: " in self.log())
        deadline = time.monotonic() + then
        while time.monotonic() < deadline and not self.has_ended():
            time.sleep(0.1)
        assert len(self.entries()) == 1, self.log()
        assert self.log().count("meshcore: ") == 1, self.log()
        return self.entries()[0]

    def has_ended(self):
        return None not in self.ranks.exit_codes() and not self.monitors()

    def has_flag(self, name):
        return self.report.with_name(name).exists()

    def set_flag(self, name):
        self.report.with_name(name).touch()

    def exit_codes(self):
        self.until(lambda: None not in self.ranks.exit_codes())
        return self.ranks.exit_codes()

    def monitors(self):
        """This job's monitors, recognized by the report's name in their environment."""
        return monitors_with("MESHCORE_REPORT", self.report)

    def signal(self, number, ranks=None):
        for rank, process in enumerate(self.ranks.processes):
            if ranks is None or rank in ranks:
                os.kill(process.pid, number)


def _call(packed):
    pickle.loads(packed)(int(os.environ["RANK"]))


@contextlib.contextmanager
def watched(size, main, env=lambda rank: {}, **settings):
    """Start `main(rank)`. Settings such as `abort_after` go into the environment."""
    # A monitor outlives its ranks, and may still write into the folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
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


def on_hosts(hosts, main, pattern="aabb", **settings):
    def on_host(rank):
        enter(int(os.environ["TEST_HOST"]))
        main(rank)

    places = dealt(hosts, pattern, GLOO_SOCKET_IFNAME="eth0")

    def env(rank):
        return {name: str(value) for name, value in places(rank).items() if value is not None}

    return watched(len(pattern), on_host, env, **{"warn_after": 3, **settings})


def plain_job(job, fault, size=4, env=lambda rank: {}, settings=None, **flags):
    """`plain_job.py`, watched as by `MESHCORE_WATCH=1`."""

    def main(rank):
        meshcore.register_with_torch()
        autoload()  # The fork server has imported torch already.
        sys.argv = [str(PLAIN_JOB), job, fault, *(f"--{k}={v}" for k, v in flags.items())]
        sys.modules["__main__"].__file__ = str(PLAIN_JOB)
        runpy.run_path(str(PLAIN_JOB))

    return watched(size, main, env, **{"watch": 1, **(settings or {})})
