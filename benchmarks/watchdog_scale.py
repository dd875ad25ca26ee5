"""A verdict, its evidence, and `meshcore status`, for many ranks on a real TCPStore.

The judging host runs the monitor's own code. Every other host is a connection that waits and
answers as a monitor does. Its answer is encoded in advance, since real hosts would work in
parallel.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import random
import selectors
import socket
import tempfile
import time
from dataclasses import replace
from multiprocessing.synchronize import Event

import msgspec
import torch.distributed as dist

from meshcore._diagnosis.status import Collective, GroupStatus, Status
from meshcore._diagnosis.stragglers import Arrivals, Series
from meshcore._store.file_limit import raise_own_limit
from meshcore._store.identity import Process, RankSet
from meshcore._watchdog import evidence_file, report
from meshcore._watchdog.bus import Answer, Bus, Collect, Survey
from meshcore._watchdog.evidence_file import Call, Channel, EvidenceFile, RankCalls, Stack
from meshcore._watchdog.messages import StoreAddress
from meshcore._watchdog.monitor.fault_tracker import FaultTracker
from meshcore._watchdog.report import ReportEntry
from meshcore._watchdog.settings import Settings
from meshcore.cli import main
from meshcore.cli.status import snapshot as status

CULPRIT, RANKS_ON_A_HOST, CALLS = 37, 8, 1204
KEPT_CALLS, FRAMES, THREADS = 16, 60, 3


def status_of(rank: int, size: int) -> Status:
    """In a job with TP inside each host, and one data-parallel group for each place on a host."""
    host, place = divmod(rank, RANKS_ON_A_HOST)
    on_host = range(rank - place, rank - place + RANKS_ON_A_HOST)
    tp, dp, late = f"tp/{host}", f"dp/{place}", CULPRIT in on_host
    made = Collective("all_reduce", "4,096 x float32", 16384, "train.py:40 in step")
    waits_in = None if rank == CULPRIT else tp if late else dp
    groups = {"world": GroupStatus("default_pg", RankSet.of(range(size)), 3)}
    for name, members in ((tp, on_host), (dp, range(place, size, RANKS_ON_A_HOST))):
        count = CALLS - (rank == CULPRIT or (late and name == dp))
        call = ("all_reduce", count, None, None) if name == waits_in else None
        recent = dict.fromkeys(range(count - 3, count + 1), made)
        groups[name] = GroupStatus(name[:2], RankSet.of(members), count, call=call, recent=recent)
    where = made.where if waits_in else "data.py:88 in next_batch"
    process = Process(rank, f"node-{host}", 4711, f"node-{host}")
    return Status(process, groups=groups, waits_in=waits_in, where=where, waited=30)


def arrivals_of(process: Process) -> Arrivals:
    late, numbers = 100_000 * (process.rank == CULPRIT), list(range(24))
    return Arrivals(process, [Series("all", False, numbers, [500_000 * n + late for n in numbers])])


def evidence_of(found: Status, size: int) -> EvidenceFile:
    """The worst case for merging: no two ranks have the same main stack."""
    draw, now = random.Random(found.rank), time.time_ns() // 1000
    channels = {name: Channel(g.label, [g.members.spaced]) for name, g in found.groups.items()}
    counts = {name: group.collectives for name, group in found.groups.items()}
    calls = []
    for back in reversed(range(KEPT_CALLS // 2)):
        for name in list(counts)[1:]:
            began, is_open = now - draw.randrange(10**7), back == 0 and name == found.waits_in
            what = "all_reduce", "4,096 x float32", "all_reduce/16384", "train.py:40 in step"
            state: evidence_file.CallState = "unfinished" if is_open else "finished"
            ended = 0 if is_open else began + draw.randrange(10**5)
            calls.append(Call(name, counts[name] - back, *what, state, began, ended))
    stacks = []
    for thread in range(THREADS):
        lines = (depth + 1 if thread else draw.randrange(1, 2000) for depth in range(FRAMES))
        frames = tuple((f"/env/site-packages/m/layer{n % 40}.py", n, f"f{thread}") for n in lines)
        stacks.append(Stack([found.rank], f"thread {thread}", thread == 0, False, frames))
    own = RankCalls(found.rank, found.process.host, found.process.pid, 600, counts, calls)
    return EvidenceFile(evidence_file.FORMAT, now, size, channels, [own], stacks)


def simulate_hosts(size: int, port: int, ready: Event) -> None:
    selector = selectors.DefaultSelector()
    for first in range(0, size, RANKS_ON_A_HOST):
        statuses = [status_of(rank, size) for rank in range(first, first + RANKS_ON_A_HOST)]
        evidence = evidence_file.merge(evidence_of(found, size) for found in statuses)
        answers = (
            Answer(statuses),
            Answer(statuses, [arrivals_of(found.process) for found in statuses]),
            Answer(evidence=evidence_file.encode(evidence), ranks=len(statuses)),
        )
        bus = Bus("127.0.0.1", port)
        bus.subscribe()
        bus.receive(0, None)
        encoded = [msgspec.Raw(msgspec.json.encode(answer)) for answer in answers]
        selector.register(bus._store.connection.socket, selectors.EVENT_READ, (bus, encoded))
    ready.set()
    while True:
        for key, _ in selector.select():
            bus, encoded = key.data
            while received := bus.receive(0, None):
                if isinstance(survey := received[1], Survey):
                    bus.answer(received[0], encoded[bool(survey.arrivals)])
                elif isinstance(received[1], Collect):
                    bus.answer(received[0], encoded[2])


def measure_evidence(bus: Bus, entry: ReportEntry, size: int, surveyed: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, lines, began = f"{folder}/evidence", f"{folder}/report", time.monotonic()
        number = bus.post(Collect("the judge", (), ending=False))
        assert number is not None
        answers = bus.gather(number, size, grace=8)
        evidence = evidence_file.merge(evidence_file.decode(a.evidence) for a in answers)
        evidence_file.write(evidence_file.encode(evidence), path)
        took = time.monotonic() - began
        assert len(evidence.ranks) == size
        del evidence
        report.append(replace(entry, evidence=path), lines)
        began = time.monotonic()
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            assert main(["explain", lines]) == 0
        print(
            f"The evidence: {os.path.getsize(path) / 1e6:.1f} MB in {took:.1f} s, "
            f"{took / surveyed:.1f}x the survey. explain: {len(shown.getvalue().splitlines())} "
            f"lines in {time.monotonic() - began:.1f} s."
        )


def measure(size: int) -> None:
    raise_own_limit(size)
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    context = multiprocessing.get_context("spawn")
    ready = context.Event()
    hosts = context.Process(target=simulate_hosts, args=(size, port, ready), daemon=True)
    hosts.start()
    ready.wait()
    bus, entries = Bus("127.0.0.1", port), list[ReportEntry]()
    bus.subscribe()
    bus.announce_job(size, StoreAddress("127.0.0.1", port), has_rank_zero=True)

    began = time.monotonic()
    number = bus.post(Survey("the judge"))
    assert number is not None
    statuses, _ = bus.collect(number, size, {})
    surveyed = time.monotonic() - began
    FaultTracker(entries.append).examine_hang(statuses, Settings(), 0)
    took = time.monotonic() - began
    assert [entry.ranks for entry in entries] == [(CULPRIT,)], entries

    began = time.monotonic()
    snapshot = status.take_snapshot(("127.0.0.1", port))
    assert snapshot.at_fault == [late.rank for late in snapshot.stragglers] == [CULPRIT]
    print(
        f"{size:,} ranks: a verdict in {took:.1f} s, "
        f"{took / surveyed:.1f}x the survey alone. status: "
        f"{len(status.show(snapshot).splitlines())} lines in {time.monotonic() - began:.1f} s."
    )
    measure_evidence(bus, entries[0], size, surveyed)
    hosts.kill()
    del store


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16384, help=f"a multiple of {RANKS_ON_A_HOST}")
    measure(parser.parse_args().ranks)
