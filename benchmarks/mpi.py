"""float32 all_reduce through `comm()` on the MPI plugin, beside bare mpi4py, on 2 ranks."""

import subprocess
import sys

import torch
from timing import medians

import meshcore
from meshcore_mpi import MpiBackend


def compare(comm: meshcore.Communicator, nbytes: int) -> None:
    from mpi4py import MPI

    t = torch.zeros(nbytes // 4)
    array = t.numpy()
    contenders = {
        "ours": lambda: comm.all_reduce(t),
        "bare": lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array),
    }
    found = medians(contenders, 41, max(2**25 // max(nbytes, 2**16), 1))
    if comm.rank == 0:
        ratio = found["ours"] / found["bare"]
        print(f"{nbytes // 1024:7} KiB: {1e6 * found['ours']:.0f} us, {ratio:.2f}x bare mpi4py")


if __name__ == "__main__":
    if MpiBackend().unavailable_reason():
        sys.exit(subprocess.call([*MpiBackend().launcher_command(2), sys.executable, __file__]))
    mesh = meshcore.init_device_mesh("cpu", (2,), backend="mpi")
    for size in (2**10, 2**20, 2**24, 2**27):
        compare(mesh.comm(), size)
