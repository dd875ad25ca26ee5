"""What each way of making a 1 KiB call costs on 2 ranks of shm, in units of `comm().all_reduce`.

The floor is the cost of the same call on a Python group that does nothing.
"""

import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from timing import medians

import meshcore
from meshcore.cli.bench.cases import Case
from meshcore_mpi import MpiBackend

OTHERS = ("broadcast", "all_gather", "reduce_scatter", "reduce", "gather", "scatter", "all_to_all")

Calls = dict[str, Callable[[], object]]


class Finished(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class Idle(dist.ProcessGroup):
    def nothing(self, *arguments: Any) -> Finished:
        return Finished()

    allreduce = all_gather_single = reduce_scatter_single = nothing  # type: ignore[assignment]
    _allgather_base = _reduce_scatter_base = nothing  # type: ignore[assignment]

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupName(self) -> str:  # noqa: N802
        return self._name


def through_torch(group: Any) -> Calls:
    t, half, name = torch.zeros(256), torch.zeros(128), group.group_name
    operators = torch.ops._c10d_functional
    return {
        "dist.all_reduce": partial(dist.all_reduce, t, group=group),
        "dist.all_gather_into_tensor": partial(dist.all_gather_into_tensor, t, half, group),
        "dist.reduce_scatter_tensor": partial(dist.reduce_scatter_tensor, half, t, group=group),
        "functional all_reduce": lambda: functional.wait_tensor(
            operators.all_reduce(t, "sum", name)
        ),
    }


def through_comm(comm: meshcore.Communicator) -> Calls:
    calls = {}
    for operation in ("all_reduce", *OTHERS, "barrier", "send"):
        case = Case.make(operation, 1024, comm.rank, comm.size, torch.device("cpu"))
        calls[f"comm().{operation}".replace("send", "send and recv")] = case.through(comm)
    t = torch.zeros(256)
    calls["comm().all_reduce, asynchronous"] = lambda: comm.all_reduce(t, async_op=True).wait()  # type: ignore[union-attr]
    return calls


def main() -> None:
    from mpi4py import MPI

    # The names that all releases have are deprecated.
    warnings.simplefilter("ignore", FutureWarning)
    mesh = meshcore.init_device_mesh("cpu", (2,), backend="shm")
    idle: Any = Idle
    dist.Backend.register_backend("idle", lambda _, rank, size, t: idle(rank, size), devices="cpu")
    floors = {
        f"floor of {k}": call for k, call in through_torch(dist.new_group(backend="idle")).items()
    }
    t, bare = torch.zeros(256), partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE)
    calls: Calls = {
        **through_comm(mesh.comm()),
        "Open MPI, on an array": partial(bare, t.numpy()),
        "Open MPI, on a tensor's array": lambda: bare(t.numpy()),
        **through_torch(mesh.get_group()),
    }
    # The barrier realigns the ranks after a turn that does not communicate.
    found = medians(calls | floors, 61, 500, MPI.COMM_WORLD.Barrier)
    unit = found["comm().all_reduce"]
    if mesh.get_rank() != 0:
        return
    for name in calls:
        floor = found.get(f"floor of {name}")
        beside = f", floor {floor / unit:.1f}" if floor else ""
        print(f"{name:32}{1e6 * found[name]:6.1f} us {found[name] / unit:6.2f} units{beside}")


if __name__ == "__main__":
    if MpiBackend().unavailable_reason():
        launcher = MpiBackend().launcher_command(2)
        sys.exit(subprocess.call(["env", "OMP_NUM_THREADS=1", *launcher, sys.executable, __file__]))
    main()
