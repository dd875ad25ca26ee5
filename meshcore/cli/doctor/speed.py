"""Finds hosts that compute or send much more slowly than the rest."""

import statistics
import time
from collections.abc import Mapping

import torch

from meshcore._comm.communicator import Communicator

_MUCH_SLOWER = 2.5
_COMPUTING = 0.5  # Seconds.
_MESSAGE_BYTES = 4 * 2**20


def gigaflops(device: torch.device) -> float:
    """Averaged over half a second, so that a rank that shares its core or device looks slow."""
    side = 256 if device.type == "cpu" else 4096
    torch.set_num_threads(1)
    matrix = torch.ones(side, side, device=device)
    torch.mm(matrix, matrix)[0, 0].item()
    began, products = time.perf_counter(), 0
    while (took := time.perf_counter() - began) < _COMPUTING:
        torch.mm(matrix, matrix)[0, 0].item()
        products += 1
    return 2 * side**3 * products / took / 1e9


def best_link(ring: Communicator, device: torch.device) -> float:
    """GB/s to the faster of two neighbours, so that only a slow host gets a low figure."""
    t, speeds = torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8, device=device), []
    links = [(ring.rank - 1) % ring.size, ring.rank]  # Link i joins members i and i + 1.
    for link in sorted(links, key=lambda link: (link % 2, link)):
        peer = (link + 1) % ring.size if link == ring.rank else link
        calls = (ring.send, ring.recv) if link == ring.rank else (ring.recv, ring.send)
        for _ in range(5):
            began = time.perf_counter()
            for call in calls:
                call(t, peer)
            t[0].item()
            speeds.append(2 * _MESSAGE_BYTES / (time.perf_counter() - began) / 1e9)
    return max(speeds)


def stragglers(speeds: Mapping[str, float]) -> dict[str, float]:
    """The slow hosts, each with its slowdown relative to the median host."""
    typical = statistics.median_high(speeds.values())
    return {host: typical / own for host, own in speeds.items() if own * _MUCH_SLOWER < typical}
