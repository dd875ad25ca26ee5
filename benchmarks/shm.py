"""The shm plugin compared with torch's Gloo, Open MPI through mpi4py, and one in-place add.

By default it times all_reduce on 2 ranks, and draws a plot if --plot names a file. With --ranks it
prints the smallest speed-up over Gloo for each native operation, through comm() and through
torch.distributed.
"""

import argparse
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import meshcore
from meshcore._util.formatting import format_bytes
from meshcore.cli.bench import SIZES
from meshcore.cli.bench.cases import Case
from meshcore.cli.bench.timing import measure
from meshcore_mpi import MpiBackend

OTHERS = (
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "broadcast",
    "all_to_all",
    "barrier",
    "send",
)


def through_torch(case: Case, group: Any) -> Callable[[], object]:
    t, out = case.t, case.out
    calls: dict[str, Any] = {
        "all_reduce": partial(dist.all_reduce, t),
        "reduce_scatter": partial(dist.reduce_scatter_tensor, out, t),
        "all_gather": partial(dist.all_gather_into_tensor, out, t),
        "broadcast": partial(dist.broadcast, t, 0),
        "all_to_all": partial(dist.all_to_all_single, out, t),
        "barrier": dist.barrier,
    }
    if case.operation == "send":
        return case.ping_pong(partial(dist.send, group=group), partial(dist.recv, group=group))
    return partial(calls[case.operation], group=group)


def contenders(case: Case, shm: meshcore.DeviceMesh) -> dict[str, Callable[[], object]]:
    return {
        "shm": case.through(shm.comm()),
        "shm through torch": through_torch(case, shm.get_group()),
        "Gloo": through_torch(case, dist.group.WORLD),
    }


def against_peers(shm: meshcore.DeviceMesh, plot: Path | None) -> None:
    from mpi4py import MPI

    comm, all_rows = shm.comm(), []
    for nbytes in SIZES:
        case = Case.make("all_reduce", nbytes, comm.rank, comm.size, shm.device)
        calls = contenders(case, shm)
        calls["Open MPI"] = partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, case.t.numpy())
        calls["add"] = partial(case.t.add_, torch.zeros_like(case.t).fill_(0))
        *rows, add = measure(case, calls, comm, 21)
        assert not any(row.wrong for row in rows)
        all_rows += rows
        ours = rows[0].microseconds
        cells = [
            f"{r.backend} {r.microseconds:,.1f} ({r.microseconds / ours:.2f}x)"
            for r in (*rows, add)
        ]
        if comm.rank == 0:
            print(f"{format_bytes(nbytes):>8}, in us: {'; '.join(cells)}", flush=True)
    if plot and comm.rank == 0:
        from meshcore.cli.bench.plot import draw

        draw(all_rows, "float32 on 2 ranks", plot)


def against_gloo(shm: meshcore.DeviceMesh) -> None:
    comm = shm.comm()
    for operation in OTHERS:
        margins: list[list[tuple[float, str]]] = [[], []]
        for nbytes in [0] if operation == "barrier" else [2**n for n in (10, 16, 20, 23, 26)]:
            case = Case.make(operation, nbytes, comm.rank, comm.size, shm.device)
            *ours, gloo = rows = measure(case, contenders(case, shm), comm, 5)
            assert not any(row.wrong for row in rows)
            for found, row in zip(margins, ours, strict=True):
                found.append((gloo.microseconds / row.microseconds, format_bytes(nbytes)))
        if comm.rank == 0:
            least = ["{:.2f}x at {}".format(*min(found)) for found in margins]
            print(
                f"{comm.size} ranks, {operation}: comm() {least[0]}; torch {least[1]}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if meshcore.detect_launch().world_size == 1:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        launcher = [*MpiBackend().launcher_command(2), sys.executable]
        if options.ranks:
            launcher = [*torchrun, f"--nproc-per-node={options.ranks}"]
        sys.exit(subprocess.call(["env", "OMP_NUM_THREADS=1", *launcher, *sys.argv]))
    # The names that all releases have are deprecated.
    warnings.simplefilter("ignore", FutureWarning)
    shm = meshcore.init_device_mesh("cpu", (-1,), backend="shm")
    assert dist.get_backend() == "gloo"
    if options.ranks:
        against_gloo(shm)
    else:
        against_peers(shm, options.plot)


if __name__ == "__main__":
    main()
