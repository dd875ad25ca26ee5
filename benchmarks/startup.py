"""Real start-up of a mixture-of-experts job on 8 Gloo ranks, beside torch's mesh."""

import json
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh as torch_mesh

import meshcore
from meshcore._util.processes import ForkedRanks, plain_environments

VIEWS = [((2, 2, 2), (outer, "cp", "tp")) for outer in ("batch", "dp_shard", "dp")]
VIEWS += [((2, 4), ("efsdp", "ep"))]  # type: ignore[list-item]


def start(library: str, go: float, folder: Path) -> None:
    meshcore.list_backends()  # Imports are left out on both sides.
    # Rank 0 leads a little: a rank that finds no store yet would measure torch's retry delay.
    time.sleep(max(go - time.monotonic() + 0.02 * (os.environ["RANK"] != "0"), 0))
    make: Any = partial(meshcore.init_device_mesh, backend="gloo")
    make = torch_mesh if library == "torch" else make
    private = "_" * (library == "torch")
    world = make("cpu", (8,), mesh_dim_names=("world",))
    views = [getattr(world, f"{private}unflatten")(0, *view) for view in VIEWS]
    getattr(views[0]["batch", "cp"], f"{private}flatten")()
    took, process = time.monotonic() - go, psutil.Process()
    groups = len(dist.distributed_c10d._world.pg_map)
    facts = [took, groups, process.num_threads(), len(process.net_connections())]
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(facts))
    dist.barrier()
    dist.destroy_process_group()


def measure(library: str) -> list[float]:
    """The slowest rank's seconds, and the median rank's groups, threads and sockets."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        main = partial(start, library, time.monotonic() + 1.2, folder)
        ranks = ForkedRanks(main, plain_environments(8), folder, ["torch._dynamo", "psutil"])
        for process in ranks.processes:
            process.join(60)
        ranks.end()
        rows = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(8)]
    took, *counts = zip(*rows, strict=True)
    return [max(took), *map(statistics.median, counts)]


if __name__ == "__main__":
    measure("meshcore")  # Starts the fork server.
    runs = [{library: measure(library) for library in ("torch", "meshcore")} for _ in range(15)]
    for library in runs[0]:
        columns = zip(*(run[library] for run in runs), strict=True)
        took, groups, threads, sockets = map(statistics.median, columns)
        print(
            f"{library:9} {took:.3f} s, {groups:g} groups, {threads:g} threads, {sockets:g} sockets"
        )
