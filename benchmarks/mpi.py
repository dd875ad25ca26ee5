"""float32 collectives through `comm()` on the MPI plugin, against plain mpi4py, on 2 ranks."""

import subprocess
import sys
from collections.abc import Callable, Iterator

import torch
from timing import medians

import meshcore
from meshcore._util.formatting import format_bytes
from meshcore_mpi import MpiBackend

SIZES = [2**power for power in (10, 20, 22, 24, 26)]

Contest = tuple[str, Callable[[], object], Callable[[], object]]


def contests(comm: meshcore.Communicator, nbytes: int) -> Iterator[Contest]:
    """Each operation, ours and bare, on the same memory. `nbytes` is the larger tensor's size."""
    from mpi4py import MPI

    world, peer = MPI.COMM_WORLD, 1 - comm.rank
    t, out, half = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4), torch.zeros(nbytes // 8)
    array, out_array, half_array = t.numpy(), out.numpy(), half.numpy()
    yield "all_reduce", lambda: comm.all_reduce(t), lambda: world.Allreduce(MPI.IN_PLACE, array)
    yield (
        "reduce_scatter",
        lambda: comm.reduce_scatter(half, t),
        lambda: world.Reduce_scatter_block(array, half_array),
    )
    yield (
        "all_gather",
        lambda: comm.all_gather(out, half),
        lambda: world.Allgather(half_array, out_array),
    )
    yield "broadcast", lambda: comm.broadcast(t, 0), lambda: world.Bcast(array, 0)
    yield "all_to_all", lambda: comm.all_to_all(out, t), lambda: world.Alltoall(array, out_array)
    ours, bare = (comm.recv, world.Recv) if comm.rank else (comm.send, world.Send)
    yield "send, recv", lambda: ours(t, peer), lambda: bare(array, peer)


def main() -> None:
    comm = meshcore.init_device_mesh("cpu", (2,), backend="mpi").comm()
    for nbytes in SIZES:
        label = format_bytes(nbytes)
        for name, ours, bare in contests(comm, nbytes):
            calls = max(2**25 // max(nbytes, 2**16), 1)
            found = medians({"ours": ours, "bare": bare}, 201 if nbytes <= 2**22 else 41, calls)
            if comm.rank == 0:
                ratio = found["ours"] / found["bare"]
                print(f"{name:15}{label:>7}: {1e6 * found['ours']:7.0f} us, {ratio:.2f}x as long")


if __name__ == "__main__":
    if MpiBackend().unavailable_reason():
        sys.exit(subprocess.call([*MpiBackend().launcher_command(2), sys.executable, __file__]))
    main()
