"""Building, flattening and slicing a large simulated mesh, compared with torch's fake backend."""

import statistics
import time
import tracemalloc
from typing import Any

import torch.distributed as dist
from timing import medians
from torch.distributed.device_mesh import init_device_mesh as torch_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshcore

NAMES = ("pp", "dp", "cp", "tp")


def build_ours(size: int) -> Any:
    world = meshcore.World.simulated(size)
    mesh = meshcore.init_device_mesh("cpu", (16, -1, 2, 8), mesh_dim_names=NAMES, world=world)
    mesh["dp", "cp"].flatten()
    return mesh


def compare(size: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in ("theirs", "ours", "read")}
    for _ in range(3):
        began = time.perf_counter()
        ours = build_ours(size)
        times["ours"].append(time.perf_counter() - began)
        with ours.world:
            ours.world.install()
            began = time.perf_counter()
            hash(ours.to_torch())  # DTensor's first use. This lists all ranks.
            times["read"].append(time.perf_counter() - began)

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        began = time.perf_counter()
        theirs = torch_mesh("cpu", (16, size // 256, 2, 8), mesh_dim_names=NAMES)
        theirs["dp", "cp"]._flatten()
        times["theirs"].append(time.perf_counter() - began)
        slices = time_slices(ours, theirs)
        dist.destroy_process_group()

    tracemalloc.start()
    build_ours(size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ms = {name: 1e3 * statistics.median(found) for name, found in times.items()}
    print(
        f"{size:7} ranks: build {ms['ours']:.2f} ms against {ms['theirs']:.0f} "
        f"({ms['theirs'] / ms['ours']:.0f}x); slice {1e6 * slices['ours']:.1f} us against "
        f"{1e6 * slices['theirs']:.0f} ({slices['theirs'] / slices['ours']:.0f}x); "
        f"peak {peak / 1024:.0f} KiB; torch's first read {ms['read']:.1f} ms"
    )


def time_slices(ours: Any, theirs: Any) -> dict[str, float]:
    return medians({"ours": lambda: ours["dp", "tp"], "theirs": lambda: theirs["dp", "tp"]}, 5, 20)


if __name__ == "__main__":
    build_ours(256)
    for ranks in (1024, 16_384, 131_072):
        compare(ranks)
