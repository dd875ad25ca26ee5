"""One round of agreement among threads on a real TCPStore, against a bare store barrier."""

import resource
import statistics
import threading
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from meshcore._store.agreement import Wait, first_offer, run_round
from meshcore._store.identity import Process
from meshcore._store.proposals import Proposal
from meshcore._store.torch_store import TorchStore

TIMEOUT = timedelta(minutes=2)


def compare(size: int) -> None:
    server: Any = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    marks: list[float] = []
    gate = threading.Barrier(size, action=lambda: marks.append(time.perf_counter()))

    def client(rank: int, store: Any) -> None:
        own = Proposal(Process.current(rank), {"mesh": "(dp=8, tp=8)"}, 0)
        for turn in range(3):
            gate.wait()
            wait = Wait("making a mesh", range(size), f"agree/{turn}")
            run_round(TorchStore(store), wait, own, first_offer, TIMEOUT.total_seconds())
            gate.wait()
            if store.add(f"count/{turn}", 1) == size:
                store.set(f"open/{turn}", "1")
            store.wait([f"open/{turn}"], TIMEOUT)
        gate.wait()

    clients = [threading.Thread(target=client, args=(r, server.clone())) for r in range(size)]
    for thread in clients:
        thread.start()
    for thread in clients:
        thread.join()
    spans = [1e3 * (marks[i + 1] - marks[i]) for i in range(len(marks) - 1)]
    agreement, barrier = statistics.median(spans[::2]), statistics.median(spans[1::2])
    print(f"{size:5} clients: {agreement:.0f} ms, {agreement / barrier:.1f}x a bare barrier")


if __name__ == "__main__":
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    compare(64)
    compare(1024)
