"""A verdict, and `meshcore status`, for many ranks on a real TCPStore.

Each rank is a thread with the watchdog's own code and connection. Only what it observes is made up.
"""

import argparse
import contextlib
import json
import multiprocessing
import socket
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from meshcore._control.file_limit import raise_own_limit
from meshcore._control.identity import Process, RankSet
from meshcore._diagnosis.status import GroupStatus, Status
from meshcore._diagnosis.stragglers import Series
from meshcore._watchdog.channel import Channel, connect
from meshcore._watchdog.hangs import HangJudge
from meshcore._watchdog.member import Job, Member
from meshcore._watchdog.settings import Settings
from meshcore.cli import status

CULPRIT, WARN_AFTER, RANKS_ON_A_HOST, PROCESSES = 37, 5, 8, 8


@dataclass
class MadeUpObserver:
    process: Process
    size: int
    hang_began: float
    serial: int = 0

    @property
    def idle(self) -> float:
        return max(time.time() - self.hang_began, 0)

    def sample(self) -> None:
        pass

    def status(self, settled: float) -> Status:
        waits = self.process.rank != CULPRIT and self.idle >= settled
        count = 1203 + waits
        recent = dict.fromkeys(range(count - 7, count + 1), ("all_reduce", "4,096 x float"))
        call = ("all_reduce", count, None, None) if waits else None
        group = GroupStatus(
            "mesh_dp", RankSet.of(range(self.size)), count, call=call, recent=recent
        )
        where = "train.py:40 in step" if waits else "data.py:88 in next_batch"
        waits_in = "dp" if waits else None
        return Status(
            self.process, groups={"dp": group}, waits_in=waits_in, where=where, waited=self.idle
        )

    def series(self, count: int) -> list[Series]:
        late, numbers = 100_000 * (self.process.rank == CULPRIT), list(range(count))
        return [Series("dp", False, numbers, [500_000 * number + late for number in numbers])]


def be_rank(job: Job, observer: Any, settings: Settings) -> None:
    member = Member(job, observer, settings)
    judge = HangJudge(member, member.listen)
    while True:
        try:
            judge.tick()
            member.listen(0.25)
        except OSError as error:
            member.note_failure(error)


def be_ranks(ranks: range, size: int, port: int, hang_began: float, report: Path) -> None:
    job = Job(size, partial(connect, ("127.0.0.1", port)))
    for rank in ranks:
        host = f"node-{rank // RANKS_ON_A_HOST}"
        process = Process(rank, host, Process.current(rank).pid, host)
        arguments = (
            job,
            MadeUpObserver(process, size, hang_began),
            Settings(WARN_AFTER, report=report),
        )
        threading.Thread(target=be_rank, args=arguments).start()


def measure(size: int, report: Path) -> None:
    raise_own_limit(size)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    hang_began, share = time.time() + 10 + size / 200, size // PROCESSES
    with contextlib.ExitStack() as stack:
        for first in range(0, size, share):
            arguments = range(first, first + share), size, port, hang_began, report
            process = multiprocessing.get_context("spawn").Process(target=be_ranks, args=arguments)
            process.start()
            stack.callback(process.kill)
        time.sleep(hang_began - time.time())
        began, channel = time.time(), Channel(connect(("127.0.0.1", port)))
        channel.survey(range(size), time.sleep, grace=60)
        bare = time.time() - began
        while not (report.exists() and report.read_text()):
            time.sleep(0.01)
        took, entry = time.time() - hang_began - WARN_AFTER, json.loads(report.read_text())
        assert entry["ranks"] == [CULPRIT], entry
        began = time.time()
        snapshot = status.take_snapshot(("127.0.0.1", port))
        assert snapshot.at_fault == [late.rank for late in snapshot.stragglers] == [CULPRIT], (
            status.show(snapshot)
        )
        print(
            f"{size:,} ranks: a verdict of {len(entry['message'].splitlines())} lines {took:.1f} s "
            f"after warn_after, {took / bare:.1f}x one bare survey. status: "
            f"{len(status.show(snapshot).splitlines())} lines in {time.time() - began:.1f} s."
        )
    del store


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024, help=f"a multiple of {PROCESSES}")
    with tempfile.TemporaryDirectory() as folder:
        measure(parser.parse_args().ranks, Path(folder, "report"))
