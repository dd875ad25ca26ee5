"""`comm()` against plain `torch.distributed`, on the same NCCL group. Ranks may share a GPU."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch.distributed as dist

import meshcore
from meshcore._util.formatting import format_bytes
from meshcore._util.processes import ForkedRanks
from meshcore.cli.bench.cases import Case
from meshcore.cli.bench.timing import measure
from meshcore.testing._runner import rank_environments

SIZES = (2**10, 2**20, 2**24)


def through_torch(case: Case) -> Callable[[], object]:
    if case.operation == "all_reduce":
        return partial(dist.all_reduce, case.t)
    gathers = case.operation == "all_gather"
    call = dist.all_gather_into_tensor if gathers else dist.reduce_scatter_tensor
    return partial(call, case.out, case.t)


def compare(backend: str, rounds: int) -> None:
    device_type = meshcore.get_backend(backend).device_types[0]
    mesh = meshcore.init_device_mesh(device_type, (-1,), backend=backend)
    assert mesh.get_group() is dist.group.WORLD
    comm = mesh.comm()
    for operation in ("all_reduce", "all_gather", "reduce_scatter"):
        for nbytes in SIZES:
            case = Case.make(operation, nbytes, comm.rank, comm.size, mesh.device)
            bare = through_torch(case)
            calls = {"torch": bare, "comm": case.through(comm), "torch again": bare}
            theirs, ours, again = measure(case, calls, comm, rounds)
            assert not ours.wrong
            print(
                f"{operation:15}{format_bytes(nbytes):>7}: torch {theirs.microseconds:8.1f} us, "
                f"comm() {ours.microseconds / theirs.microseconds:.3f}x, "
                f"torch against itself {again.microseconds / theirs.microseconds:.3f}x",
                flush=True,
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--backend", default="nccl")
    options = parser.parse_args()
    backend = meshcore.get_backend(options.backend)
    environments = rank_environments(backend, backend.device_types[0], options.ranks)
    with tempfile.TemporaryDirectory() as folder:
        ranks = ForkedRanks(
            partial(compare, backend.name, options.rounds), environments, Path(folder), []
        )
        for process in ranks.processes:
            process.join()
        print(ranks.logs[0].read_text(), end="")
    return any(ranks.exit_codes())


if __name__ == "__main__":
    sys.exit(main())
